"""A classifier, trained apart from the generator, and what it says of samples."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import linalg
from torch import nn


def train_classifier(pixels, labels):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 49, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    order = torch.cat([torch.randperm(len(pixels)) for _ in range(3)]).split(128)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, len(order))
    for rows in order:
        optimizer.zero_grad()
        F.cross_entropy(model(pixels[rows] / 255), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model.requires_grad_(False)


def accuracy(model, pixels, labels):
    return (model(pixels / 255).argmax(1) == labels).float().mean().item()


def frechet_distance(model, first, second):
    a, b = (model[:-1](x / 255).double().numpy() for x in (first, second))
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    cross = np.sqrt(linalg.eigvals(cov_a @ cov_b).real.clip(0)).sum()
    return float(((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(cov_a + cov_b) - 2 * cross)


def spread_ratios(samples, prompted, real, labels):
    """For each class, the pixels' mean standard deviation over the real one."""
    return [
        (
            samples[prompted == c].float().std(0).mean() / real[labels == c].float().std(0).mean()
        ).item()
        for c in labels.unique()
    ]


def nearest_distances(pixels, training):
    """The root mean square distance, in grey levels, to the nearest training image."""
    distances = torch.cdist(pixels.flatten(1).float(), training.flatten(1).float())
    return distances.min(1).values / pixels[0].numel() ** 0.5
