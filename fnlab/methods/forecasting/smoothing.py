"""Exponential smoothing with a damped trend, for many windows and many settings at once."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

ALPHAS = (0.005, 0.04, 0.12, 0.22, 0.35, 0.5, 0.7, 0.85, 1.0)
BETAS = (0.0, 0.03, 0.1, 0.3)  # As fractions of alpha.
DAMPINGS = (0.85, 0.98)
# Rows of alpha, beta and the damping. The first `len(ALPHAS)` have no trend.
GRID = [(alpha, 0.0, 0.0) for alpha in ALPHAS] + [
    (alpha, alpha * beta, damping)
    for alpha, beta, damping in itertools.product(ALPHAS[1:], BETAS, DAMPINGS)
]
FIRST_STEPS = 10  # A line through this many values gives the initial level and trend.


class Smoothed(NamedTuple):
    """The state after a window's last step. Each field is `[settings, batch]`."""

    level: Tensor
    trend: Tensor
    squared_errors: Tensor
    latest_variance: Tensor
    """An exponentially weighted sum of the squared one-step errors."""


def smooth(past: Tensor, rates: Tensor, level: Tensor, trend: Tensor, memory: float) -> Smoothed:
    """Run the recursion of ETS(A, Ad, N). A missing value has an error of 0.

        error = y - (level + damping * trend)
        level, trend = level + damping * trend + alpha * error, damping * trend + beta * error

    Args:
        past: `[batch, steps]`, with NaN for a missing value.
        rates: `[settings, 3]`: alpha, beta and the damping.
        level: `[settings, batch]`, the level before each window's first value.
        trend: The same for the trend.
        memory: The factor by which each step discounts `latest_variance`.
    """
    alpha, beta, damping = rates.T[..., None]
    real = ~past.isnan()
    columns = (x.T.float().contiguous() for x in (past.nan_to_num(), real, real.cumsum(1) > 0))
    level, trend, decay = level.clone(), trend.clone(), damping - 1
    total, latest = torch.zeros_like(level), torch.zeros_like(level)
    for y, has_value, has_begun in zip(*columns, strict=True):
        trend.addcmul_(trend * has_begun, decay)
        level.addcmul_(trend, has_begun)
        error = (y - level).mul_(has_value)
        level.addcmul_(error, alpha)
        trend.addcmul_(error, beta)
        total.addcmul_(error, error)
        latest.mul_(memory).addcmul_(error, error)
    return Smoothed(level, trend, total, latest)


def initial_state(past: Tensor) -> tuple[Tensor, Tensor]:
    """The level and the trend before each window's first value, for each row of `GRID`.

    Without a trend, the level is what smoothing backwards in time would end with.
    """
    real = ~past.isnan()
    rank = real.cumsum(1)
    start, slope = fit_line(past, (rank <= FIRST_STEPS).float())
    decays = (1 - torch.tensor(ALPHAS)).clamp_min(0.1).log()[:, None, None]
    weights = (decays * (rank - 1).clamp_min(0)).clamp_min(-30).exp() * real
    first = (weights * past.nan_to_num()).sum(-1) / weights.sum(-1).clamp_min(1e-9)
    trended = len(GRID) - len(ALPHAS)
    level = torch.cat([first, start.expand(trended, -1)])
    return level, torch.cat([torch.zeros_like(first), slope.expand(trended, -1)])


def fit_line(past: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """A weighted least-squares line: its height a step before the first value, and its slope."""
    real, values = ~past.isnan(), past.nan_to_num()
    steps = (real.cumsum(1) > 0).cumsum(1)
    weights = weights * real
    weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-30)
    middle, mean = (weights * steps).sum(1), (weights * values).sum(1)
    offsets = steps - middle[:, None]
    covariance = (weights * offsets * (values - mean[:, None])).sum(1)
    slope = covariance / (weights * offsets.square()).sum(1).clamp_min(1e-9)
    return mean - slope * middle, slope
