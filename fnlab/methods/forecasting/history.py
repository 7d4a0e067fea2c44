"""Preprocessing of a window's context: filling its gaps, and measuring its level and scale."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FLOOR = 1e-3  # Added to a window's scale, in z-scores, so that it is never 0.
HALF_LIVES = (4, 16, 64, 256)  # In steps, of the exponentially weighted means in `recent`.


class History(NamedTuple):
    """A window's context, as the forecasters read it.

    Attributes:
        filled: `[batch, context]`. A missing value is replaced by the one before it, or by the
            mean if there is none.
        seen: `[batch, context]`, 1 where there is a value and 0 where it is missing.
        changes: `[batch, context]`, the difference from the previous value, and 0 at a missing
            one. Returns are divided by their usual standard deviation.
        level: `[batch, 1]`, the mean. For returns it is the last value.
        size: `[batch, 1]`, the standard deviation. For returns it is the mean size of the recent
            changes.
        age: `[batch, 1]`, the number of steps since the last value. For returns it is the usual
            variance over those steps.
    """

    filled: Tensor
    seen: Tensor
    changes: Tensor
    level: Tensor
    size: Tensor
    age: Tensor


def history(past: Tensor, returns: bool) -> History:
    """Summarise `[batch, context, channels]`, whose first channel is the series with NaN in gaps.

    With `returns`, the last channel is the logarithm of each step's usual variance.
    """
    real = ~past[..., 0].isnan()
    seen, values = real.float(), past[..., 0].where(real, 0)
    count = seen.sum(-1, keepdim=True).clamp_min(1)
    positions = torch.arange(values.shape[-1], device=values.device)
    latest = torch.where(real, positions, -1).cummax(-1).values
    forward_filled = values.gather(-1, latest.clamp_min(0))
    last = forward_filled[..., -1:]
    # Summing differences from the last value keeps a constant exactly constant.
    mean = last + ((values - last) * seen).sum(-1, keepdim=True) / count
    filled = forward_filled.where(latest >= 0, mean)
    changes = F.pad(
        (forward_filled[..., 1:] - forward_filled[..., :-1]) * (latest[..., :-1] >= 0), (1, 0)
    )
    if not returns:
        size = (((values - mean).square() * seen).sum(-1, keepdim=True) / count).sqrt()
        return History(
            filled, seen, changes, mean, size, (positions[-1] - latest[..., -1:]).float()
        )
    total = accrued(past)
    at_latest = total.gather(-1, latest.clamp_min(0))
    changes = (
        changes * F.pad(at_latest[..., 1:] - at_latest[..., :-1], (1, 0)).clamp_min(1e-6).rsqrt()
    )
    size = recent(changes.abs()).sum(-1, keepdim=True) / (recent(seen).sum(-1, keepdim=True) + 1e-6)
    return History(filled, seen, changes, last, size, total[..., -1:] - at_latest[..., -1:])


def accrued(steps: Tensor) -> Tensor:
    """The cumulative sum of each step's usual variance, whose logarithm is the last channel."""
    return steps[..., -1].where(~steps[..., -1].isnan(), 0).exp().cumsum(-1)


def recent(values: Tensor) -> Tensor:
    """Exponentially weighted means of `[batch, context]`, one for each of `HALF_LIVES`."""
    ages = torch.arange(values.shape[-1] - 1, -1, -1, device=values.device)
    weights = torch.stack([-ages * math.log(2) / life for life in HALF_LIVES]).softmax(-1)
    return (values[:, None] * weights).sum(-1)


def centred(covariates: Tensor, past: Tensor) -> Tensor:
    """Subtract the means over `past` from covariates `[batch, steps, count]`. NaN becomes 0."""
    real = ~past.isnan()
    mean = past.where(real, 0).sum(-2, keepdim=True) / real.sum(-2, keepdim=True).clamp_min(1)
    return (covariates - mean).where(~covariates.isnan(), 0)
