import itertools

import pytest
import torch
from scipy import stats

from fnlab.methods import kernel_distance, sliced_wasserstein


def test_the_kernel_distance_follows_its_definition():
    x, y = torch.randn(6, 4), torch.randn(5, 4) + 1

    def mean(pairs):
        return torch.stack([(a @ b / 4 + 1) ** 3 for a, b in pairs]).mean().item()

    within = mean(itertools.permutations(x, 2)) + mean(itertools.permutations(y, 2))
    expected = within - 2 * mean(itertools.product(x, y))
    assert kernel_distance(x, y) == pytest.approx(expected, rel=1e-5)


def test_for_single_pixels_the_sliced_distance_is_scipys():
    x, y = torch.randn(64, 1, 1, 1), 2 * torch.rand(32, 1, 1, 1)
    expected = stats.wasserstein_distance(x.flatten(), y.flatten()) / y.std(correction=0).item()
    assert sliced_wasserstein(x, y) == pytest.approx(expected, rel=1e-4)


def test_the_sliced_distance_sees_blur_noise_and_colour():
    real, other = (0.3 * torch.randn(2, 16, 3, 32, 40)).unbind()
    blurred = (other + other.roll(1, -1)) / 2
    floor = sliced_wasserstein(other, real)
    for changed in (blurred, other + 0.3 * torch.randn_like(other), other + 0.2):
        assert sliced_wasserstein(changed, real) > 2 * floor
