"""A judge of photographs: a logistic regression on standardised ResNet-50 features at 64 pixels."""

import numpy as np
import timm
import torch
import torch.nn.functional as F

from fnlab.methods import kernel_distance

SIDE, PENALTY = 64, 0.01


class PhotoJudge:
    """Fitted to real training images. No generator has seen its network."""

    def __init__(self, pixels, labels):
        self.network = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
        features = self._raw_features(pixels)
        self.mean, std = features.mean(0), features.std(0)
        self.std = std.clamp_min(std.mean() / 10)  # Some features are almost always zero.
        features, labels = (features - self.mean) / self.std, torch.tensor(labels)
        self.head = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
        for parameter in self.head.parameters():
            torch.nn.init.zeros_(parameter)
        optimizer = torch.optim.LBFGS(
            self.head.parameters(), line_search_fn="strong_wolfe", max_iter=100
        )

        def loss():
            optimizer.zero_grad()
            value = F.cross_entropy(self.head(features), labels)
            value = value + PENALTY * self.head.weight.square().sum()
            value.backward()
            return value

        optimizer.step(loss)

    def features(self, pixels):
        return (self._raw_features(pixels) - self.mean) / self.std

    def accuracy(self, features, labels):
        return float(np.mean(self.head(features).argmax(1).numpy() == labels))

    def score(self, pixels, labels, real_features):
        """The share of pictures that show their label, and their kernel distance from real ones."""
        features = self.features(pixels)
        return self.accuracy(features, labels), kernel_distance(features, real_features)

    @torch.no_grad()
    def _raw_features(self, pixels):
        config = self.network.pretrained_cfg
        mean, std = (torch.tensor(config[name]).view(3, 1, 1) for name in ("mean", "std"))
        parts = (
            F.interpolate(x / 255, SIDE, mode="bilinear") for x in torch.tensor(pixels).split(100)
        )
        return torch.cat([self.network((x - mean) / std) for x in parts])
