"""Classical seasonal adjustment of many windows at once."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MEMORIES = (0.95, 0.8, 0.6)  # The weight of a season, relative to its neighbour.
EVIDENCE_PER_STEP = 0.1  # A likelihood's would be 0.5. Less keeps several memories in the average.
MIN_TROUGH = 0.05  # A multiplicative window stays above this fraction of its mean.


class Seasons(NamedTuple):
    """A seasonal pattern over a window and its horizon: `value = adjusted * factor + shift`.

    Both fields are `[batch, context + horizon]`.
    """

    factor: Tensor
    shift: Tensor


def fit_seasons(past: Tensor, zero: Tensor, season: int, horizon: int) -> Seasons:
    """Measure each window's pattern around a centred moving average.

    The pattern is multiplicative if the window stays clear of zero, and otherwise additive. It is
    shrunk by its own noise, so a window with no seasonality is left almost as it is.

    Args:
        past: `[batch, context]`, with NaN for a missing value.
        zero: `[batch, 1]`, the value in `past` that stands for 0 in the data.
        season: The number of steps in a season.
        horizon: The number of steps to extend the pattern by.
    """
    batch, context = past.shape
    if not 1 < season < context:
        shift = past.new_zeros(batch, context + horizon)
        return Seasons(1 + shift, shift)
    trend = _moving_average(past, season)
    lowest = past.nan_to_num(torch.inf).amin(1, keepdim=True) - zero
    multiplies = lowest > MIN_TROUGH * (past.nanmean(1, keepdim=True) - zero).abs()
    deviations = (past - trend) / (trend - zero).maximum(lowest).where(multiplies, 1)
    padding = -context % season
    pattern = _smoothed(F.pad(deviations, (padding, 0), value=torch.nan).unflatten(1, (-1, season)))
    ahead = pattern[:, -1, torch.arange(horizon) % season]
    pattern = torch.cat([pattern.flatten(1)[:, padding:], ahead], 1)
    relative = pattern.where(multiplies, 0).clamp_min(-0.99)
    return Seasons(1 + relative, torch.where(multiplies, -zero * relative, pattern))


def _moving_average(past: Tensor, season: int) -> Tensor:
    """The centred mean of a season, or NaN where over a fifth of that season is missing.

    Over the last half season it continues in a line, so that the latest values count too.
    """
    half, real = season // 2, ~past.isnan()

    def sums(x: Tensor) -> Tensor:
        total = F.pad(x.double(), (half + 1, 0)).cumsum(1)
        spans = total[:, season:] - total[:, :-season]
        return (spans if season % 2 else (spans[:, 1:] + spans[:, :-1]) / 2).float()

    count = sums(real)
    trend = (sums(past.where(real, 0)) / count).where(count > 0.8 * season, torch.nan)
    recent = trend[:, -season - 1 :]
    slope = (recent[:, -1:] - recent[:, :1]).nan_to_num() / season
    return torch.cat([trend, trend[:, -1:] + slope * torch.arange(1, half + 1)], 1)


def _smoothed(deviations: Tensor) -> Tensor:
    """Each season's pattern, `[batch, seasons, season]`, as a mean of the seasons around it.

    Each of `MEMORIES` is weighted by how well it predicts a season from the other seasons.
    """
    real = (~deviations.isnan()).float()
    values, places = deviations.nan_to_num(), torch.arange(deviations.shape[1])
    count, patterns, errors = real.sum((1, 2)), [], []
    for memory in MEMORIES:
        kernel = (memory ** (places[:, None] - places).abs()).clamp_min(1e-9)
        total, weight = kernel @ values, kernel @ real
        others = (total - values) / (weight - real).clamp_min(1e-3)
        error = ((values - others).square() * real).sum((1, 2)) / count.clamp_min(1)
        pattern = total / weight.clamp_min(1e-6)
        pattern = pattern - pattern.mean(2, keepdim=True)
        # The variance of a weighted mean, as a fraction of one value's.
        fraction = (kernel.square() @ real) / weight.square().clamp_min(1e-6)
        noise = error[:, None] * (fraction / (1 + fraction)).mean(2)
        kept = (1 - noise / (pattern.square().mean(2) + 1e-30)).clamp_min(0)
        patterns.append(pattern * kept[..., None])
        errors.append(error)
    weights = (-EVIDENCE_PER_STEP * count * (torch.stack(errors) + 1e-30).log()).softmax(0)
    return (weights[..., None, None] * torch.stack(patterns)).sum(0)
