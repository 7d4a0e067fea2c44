"""A window's past in the form that models read: gaps filled, and its own level and size known."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FLOOR = 1e-3  # The least size of a window, in z-scores.
HALF_LIVES = (4, 16, 64, 256)  # Of the means over recent steps.


class History(NamedTuple):
    filled: Tensor
    """`[batch, context]`. A missing value is the one before it, or the mean if there is none."""
    seen: Tensor
    """1 where there is a value, and else 0."""
    changes: Tensor
    """Since the value before, and 0 where either is missing. Returns are per usual step."""
    level: Tensor
    """`[batch, 1]`: the mean, or for returns the last value."""
    size: Tensor
    """`[batch, 1]`: the standard deviation, or for returns the recent size of a change."""
    age: Tensor
    """`[batch, 1]`: the steps since the last value, or for returns their variance."""


def history(past: Tensor, returns: bool) -> History:
    """Of `[batch, context, channels]`, whose first channel has NaN where a value is missing.

    For returns, the last channel is the log of each step's usual variance.
    """
    real = ~past[..., 0].isnan()
    seen, values = real.float(), past[..., 0].where(real, 0)
    count = seen.sum(-1, keepdim=True).clamp_min(1)
    places = torch.arange(values.shape[-1], device=values.device)
    latest = torch.where(real, places, -1).cummax(-1).values
    held = values.gather(-1, latest.clamp_min(0))
    last = held[..., -1:]
    # Summing differences from the last value keeps a constant exactly constant.
    mean = last + ((values - last) * seen).sum(-1, keepdim=True) / count
    filled = held.where(latest >= 0, mean)
    changes = F.pad((held[..., 1:] - held[..., :-1]) * (latest[..., :-1] >= 0), (1, 0))
    if not returns:
        size = (((values - mean).square() * seen).sum(-1, keepdim=True) / count).sqrt()
        return History(filled, seen, changes, mean, size, (places[-1] - latest[..., -1:]).float())
    total = accrued(past)
    then = total.gather(-1, latest.clamp_min(0))
    changes = changes * F.pad(then[..., 1:] - then[..., :-1], (1, 0)).clamp_min(1e-6).rsqrt()
    size = recent(changes.abs()).sum(-1, keepdim=True) / (recent(seen).sum(-1, keepdim=True) + 1e-6)
    return History(filled, seen, changes, last, size, total[..., -1:] - then[..., -1:])


def accrued(steps: Tensor) -> Tensor:
    """The usual variance of a price up to each step, from the last channel."""
    return steps[..., -1].where(~steps[..., -1].isnan(), 0).exp().cumsum(-1)


def recent(values: Tensor) -> Tensor:
    """`[batch, half-lives]`: exponentially weighted means of `[batch, context]`."""
    ages = torch.arange(values.shape[-1] - 1, -1, -1, device=values.device)
    weights = torch.stack([-ages * math.log(2) / life for life in HALF_LIVES]).softmax(-1)
    return (values[:, None] * weights).sum(-1)


def centred(covariates: Tensor, past: Tensor) -> Tensor:
    """`[batch, steps, count]` less their means over `past`, and 0 where missing."""
    real = ~past.isnan()
    mean = past.where(real, 0).sum(-2, keepdim=True) / real.sum(-2, keepdim=True).clamp_min(1)
    return (covariates - mean).where(~covariates.isnan(), 0)
