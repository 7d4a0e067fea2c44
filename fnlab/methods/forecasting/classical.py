"""Classical forecasts of many windows at once: ETS, Theta and three simpler ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from fnlab.methods.forecasting.seasons import fit_seasons
from fnlab.methods.forecasting.smoothing import ALPHAS, GRID, fit_line, initial_state, smooth

METHODS = ("ets", "theta", "drift", "average", "last_season")
SMOOTHED_STEPS = 144  # Only the seasonal pattern and the average read further back.
EVIDENCE_PER_STEP = 0.35  # A likelihood's would be 0.5. Less keeps more settings in the average.
TREND_PENALTY = 2.0  # In log-likelihood, for the parameters that a trend adds.
DRIFT_MEMORY = 0.9  # The weight of a season in the drift, relative to the next season.
NOISE_MEMORY = 0.94  # The weight of a step's squared error, relative to the next step's.


class Classical(NamedTuple):
    """The result of `classical_forecasts`.

    Attributes:
        means: `[batch, len(METHODS), horizon]`.
        noise: `[batch, horizon]`, the standard deviation that the latest errors of ETS imply.
    """

    means: Tensor
    noise: Tensor


def classical_forecasts(
    past: Tensor, zero: Tensor, season: int, horizon: int, repeat: int | None = None
) -> Classical:
    """Forecast each window by each of `METHODS`, from that window alone.

    All methods work on the seasonally adjusted window. `ets` is exponential smoothing with or
    without a damped trend. Where AutoETS searches for one best setting, it averages a grid of
    settings by their likelihood. `theta` is simple exponential smoothing plus half of the window's
    slope, and `drift` is the same plus all of its recent slope. `average` is the window's mean.
    `last_season` repeats the last season as it was.

    Args:
        past: `[batch, context]` on the CPU, with NaN for a missing value.
        zero: `[batch, 1]`, the value in `past` that stands for 0 in the data.
        season: The number of steps in a season.
        horizon: The number of steps to forecast.
        repeat: The number of steps that `last_season` repeats. By default it is `season`.

    Example:
        >>> line = torch.arange(20.0)[None]
        >>> classical_forecasts(line, torch.zeros(1, 1), 1, 2).means[0, 2].round().tolist()
        [20.0, 21.0]

    References:
        Hyndman and Athanasopoulos, "Forecasting: Principles and Practice", 2021, chapter 8.

        Hyndman and Billah, "Unmasking the Theta method", 2003.
    """
    centre = past.nanmean(1, keepdim=True).nan_to_num()
    past, context = past - centre, past.shape[1]
    factor, shift = fit_seasons(past, zero - centre, season, horizon)
    adjusted = (past - shift[:, :context]) / factor[:, :context]
    means, noise = _smoothing_methods(adjusted[:, -SMOOTHED_STEPS:], season, horizon)
    means.append(adjusted.nanmean(1, keepdim=True).nan_to_num().expand(-1, horizon))
    means = [mean * factor[:, context:] + shift[:, context:] for mean in means]
    repeat = repeat or season
    repeated = past[:, torch.arange(horizon) % repeat - repeat]
    means.append(repeated.where(~repeated.isnan(), means[0]))
    return Classical(torch.stack(means, 1) + centre[..., None], noise * factor[:, context:])


def _smoothing_methods(past: Tensor, season: int, horizon: int) -> tuple[list[Tensor], Tensor]:
    """The forecasts of ETS, Theta and the drift method, and the standard deviation of ETS."""
    rates, simple, steps = torch.tensor(GRID), slice(len(ALPHAS)), torch.arange(horizon)
    alpha, beta, damping = rates.T[..., None]
    real, ages = ~past.isnan(), torch.arange(past.shape[1]).flip(0)
    fit, count = smooth(past, rates, *initial_state(past), NOISE_MEMORY), real.sum(1)
    evidence = -EVIDENCE_PER_STEP * count * (fit.squared_errors + 1e-30).log()

    weights = (evidence - TREND_PENALTY * (damping > 0)).softmax(0)
    reach = (damping ** (steps + 1)).cumsum(1)  # How far a unit of trend moves each step.
    ets = (weights * fit.level).sum(0)[:, None] + (weights * fit.trend).T @ reach
    carried = (alpha + beta * reach).square()
    variance = fit.latest_variance / (real * NOISE_MEMORY**ages).sum(1).clamp_min(1e-9)
    noise = ((weights * variance).T @ (1 + carried.cumsum(1) - carried)).sqrt()

    weights, alpha = evidence[simple].softmax(0), alpha[simple]
    level = (weights * fit.level[simple]).sum(0)[:, None]
    lag = (weights * (1 - (1 - alpha) ** count) / alpha).sum(0)[:, None]  # The level's age.
    theta = level + fit_line(past, torch.ones(()))[1][:, None] / 2 * (steps + lag)
    recency, changes = DRIFT_MEMORY ** (ages / season), past.diff()
    known = (recency[1:] * ~changes.isnan()).sum(1).clamp_min(1e-30)
    slope = (fit_line(past, recency)[1] + (recency[1:] * changes).nansum(1) / known) / 2
    return [ets, theta, level + slope[:, None] * (steps + lag.clamp_max(3))], noise
