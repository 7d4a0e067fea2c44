"""Comparing a run's samples with held-out pictures that have the same captions."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core.devices import device_of
from fnlab.core.functional import Params
from fnlab.data.images.codecs import Codec
from fnlab.data.images.examples import Examples
from fnlab.data.images.judge import Judge
from fnlab.methods.distances import kernel_distance, sliced_wasserstein
from fnlab.train.iris.pipeline import IrisPipeline

PIXEL_SAMPLES, VAE_SAMPLES = 256, 32  # An autoencoder decodes slowly.
MIN_EXAMPLES_PER_CLASS = 5  # With fewer on average, the captions are not taken for classes.
RIDGE = 0.3  # The classifier's penalty, as a fraction of a feature vector's mean squared length.


def compare_samples(
    pipeline: IrisPipeline, params: Params, examples: Examples, num: int | None, judge: str | None
) -> dict[str, float]:
    """Draw a sample for each of the first `num` examples, and measure the sets' distances."""
    if num is None:
        num = PIXEL_SAMPLES if pipeline.encoders.vae == "pixels" else VAE_SAMPLES
    if judge and examples.squares is None:
        raise ValueError("a judge needs pictures, and this data is precomputed latents")
    if judge and min(num, len(examples)) < 2:
        raise ValueError("a judge needs at least 2 samples, and as many examples")
    if not num:
        return {}
    network = Judge(judge, device_of(params)) if judge else None
    groups = examples.groups(num)
    rows = examples.rows[np.concatenate(groups)]
    batches = list[Tensor]()
    for seed, group in enumerate(groups):
        batch = examples.batch(group)
        batches += pipeline.latents(
            params, batch["condition"], shape=batch["x"].shape[1:], seed=seed
        )
    if examples.squares is None:
        distance = sliced_wasserstein(torch.cat(batches), examples.batch(groups[0])["x"])
        return {"samples": len(rows), "sliced_wasserstein": distance}

    real = examples.squares[rows]
    drawn = np.concatenate([_like(pipeline.encoders.pictures(x), real) for x in batches])
    distance = sliced_wasserstein(*(Codec().encode(torch.tensor(x)) for x in (drawn, real)))
    scores = {"samples": len(rows), "sliced_wasserstein": distance}
    if network:
        features = network.features(drawn), network.features(real)
        scores |= judge_features(*features, examples.caption_ids[rows])
    return scores


def judge_features(drawn: Tensor, real: Tensor, caption_ids: np.ndarray) -> dict[str, float]:
    """The kernel distance, and if the captions are classes, how often they are recognised.

    A ridge classifier is fitted to the real pictures. `real_accuracy` is its leave-one-out score.
    """
    mean = real.double().mean(0)
    spread = (real - mean).square().mean().sqrt().clamp_min(1e-12)
    drawn, real = (drawn - mean) / spread, (real - mean) / spread
    scores = {"kernel_distance": kernel_distance(drawn, real)}
    classes, labels = torch.tensor(caption_ids).unique(return_inverse=True)
    if not 1 < len(classes) <= len(real) / MIN_EXAMPLES_PER_CLASS:
        return scores
    drawn, real = (F.pad(x, (0, 1), value=x.shape[1] ** 0.5) for x in (drawn, real))  # The bias.
    targets, size = F.one_hot(labels).double(), real.shape[1]
    solved = torch.linalg.solve(real.T @ real + RIDGE * size * torch.eye(size), real.T)
    weights, leverage = solved @ targets, (real * solved.T).sum(1, keepdim=True)
    outputs = {"prompt": drawn @ weights, "real": real @ weights - leverage * targets}
    for name, output in outputs.items():
        scores[f"{name}_accuracy"] = float((output.argmax(1) == labels).double().mean())
    return scores


def _like(pictures: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The centre squares of pictures, in grey if the real ones are grey."""
    _, channels, side, _ = squares.shape
    top, left = ((length - side) // 2 for length in pictures.shape[2:])
    centres = pictures[..., top : top + side, left : left + side]
    if channels == centres.shape[1]:
        return centres
    return centres.mean(1, keepdims=True).round().astype(np.uint8)
