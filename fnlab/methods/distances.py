"""Distances between a set of generated samples and a set of real ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import random

PATCH_SIDE, PATCHES_PER_PICTURE, MAX_PATCHES, DIRECTIONS = 7, 128, 16_384, 128
COARSEST_SIDE = 16
MIN_SPREAD = 0.01  # Keeps the distance finite where all real pictures are flat.


def kernel_distance(samples: Tensor, real: Tensor) -> float:
    """The unbiased squared maximum mean discrepancy, with the kernel `(x.y / size + 1)^3`.

    On an Inception network's features this is the KID. Two sets from one distribution score 0 on
    average, whatever their sizes, so the result may be slightly negative.

    Args:
        samples: Features, `[n, size]`.
        real: Features, `[m, size]`.

    Returns:
        The distance.

    Raises:
        ValueError: If a set has fewer than two members.

    Example:
        >>> kernel_distance(torch.zeros(5, 3), torch.ones(4, 3))
        7.0

    References:
        Bińkowski et al., "Demystifying MMD GANs", 2018, arXiv:1801.01401.
    """
    if min(len(samples), len(real)) < 2:
        raise ValueError("the kernel distance needs at least 2 samples and 2 real examples")
    x, y = samples.cpu().double(), real.cpu().double()

    def kernel(products: Tensor) -> Tensor:
        return (products / x.shape[1] + 1) ** 3

    def total(a: Tensor, b: Tensor) -> float:
        return sum(float(kernel(part @ b.T).sum()) for part in a.split(1024))

    def within(a: Tensor) -> float:
        return (total(a, a) - float(kernel(a.square().sum(1)).sum())) / (len(a) * (len(a) - 1))

    return within(x) + within(y) - 2 * total(x, y) / (len(x) * len(y))


def sliced_wasserstein(samples: Tensor, real: Tensor) -> float:
    """The sliced Wasserstein distance between the patches of two sets of pictures.

    At each level of a Laplacian pyramid, random 7x7 patches are projected on random directions,
    and the mean Wasserstein-1 distance of the projections is taken. The result is the mean over
    the levels. It needs no network. It is above 0 even for two sets from one distribution, by more
    for smaller sets.

    Unlike the paper, it scales both sets by the real one's spread, so that wrong colours and
    contrast count, and it does not multiply by 1,000.

    Args:
        samples: Pictures or latents with values of about -1 to 1, `[n, channels, height, width]`.
        real: `[m, channels, height, width]`.

    Returns:
        The distance. The random choices are the same in every call.

    Raises:
        ValueError: If the pictures of the two sets differ in shape.

    Example:
        >>> sliced_wasserstein(torch.ones(2, 3, 8, 8), torch.ones(5, 3, 8, 8))
        0.0

    References:
        Karras et al., "Progressive Growing of GANs for Improved Quality, Stability, and
        Variation", 2017, arXiv:1710.10196.
    """
    if samples.ndim != 4 or samples.shape[1:] != real.shape[1:]:
        shapes = f"{[*samples.shape]} and {[*real.shape]}"
        raise ValueError(
            f"give two sets of pictures [n, channels, height, width] alike, got {shapes}"
        )
    count = min(MAX_PATCHES, PATCHES_PER_PICTURE * max(len(samples), len(real)))
    patch_key, direction_key = random.split(random.key(0), 2)
    distances = []
    for levels in zip(_pyramid(samples.cpu().float()), _pyramid(real.cpu().float()), strict=True):
        spread = levels[1].std((0, 2, 3), correction=0, keepdim=True).clamp_min(MIN_SPREAD)
        patches = torch.stack([_patches(x / spread, count, patch_key) for x in levels])
        directions = F.normalize(random.normal(direction_key, (DIRECTIONS, patches.shape[-1])))
        first, second = (directions @ patches.mT).sort().values
        distances.append(float((first - second).abs().mean()))
    return sum(distances) / len(distances)


def _pyramid(x: Tensor) -> list[Tensor]:
    """The detail that each halving loses, and last the coarsest picture."""
    if min(x.shape[-2:]) < 2 * COARSEST_SIDE:
        return [x]
    coarse = F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True)
    return [x - F.interpolate(coarse, x.shape[-2:], mode="bilinear"), *_pyramid(coarse)]


def _patches(x: Tensor, count: int, key: Tensor) -> Tensor:
    """`[count, values]`: patches at random places, from each picture in turn."""
    side = min(PATCH_SIDE, *x.shape[-2:])
    windows = x.unfold(2, side, 1).unfold(3, side, 1)  # [n, channels, rows, columns, side, side]
    rows, columns = (random.uniform(key, (count, 2)) * torch.tensor(windows.shape[2:4])).long().T
    return windows[torch.arange(count) * len(x) // count, :, rows, columns].flatten(1)
