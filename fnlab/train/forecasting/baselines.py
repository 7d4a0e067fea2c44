"""Simple forecasts with fitted intervals, which show when the model adds nothing."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fnlab.data.series import Batch, Windows
from fnlab.data.series.framing import rows_until
from fnlab.data.series.profile import day_bins, fit_profile
from fnlab.methods.forecasting import Linear, StudentT
from fnlab.methods.forecasting.classical import METHODS
from fnlab.methods.forecasting.history import FLOOR, history
from fnlab.methods.forecasting.ratios import Predictive
from fnlab.methods.forecasting.ridge import fit_spread
from fnlab.train.forecasting.calibration import Chunks, Forecast
from fnlab.train.forecasting.paths import with_effects
from fnlab.train.forecasting.validation import Validation, targets

# From windows' origins and their batch to a mean, and the unit that its spread is a multiple of.
PointForecast = Callable[[np.ndarray, Batch], tuple[Tensor, Tensor]]
StudentForecast = Callable[[np.ndarray, Batch], StudentT]

HALF_LIVES = (6, 24, 100, 400)  # In steps, of the volatility baseline's moving averages.


def baselines(
    windows: Windows, linear: Linear, fitting: Chunks, validation: Validation
) -> dict[str, Forecast]:
    """The baselines by name. Their intervals are fitted to `fitting`, and then calibrated."""
    framing = windows.framing

    def repeating(season: int) -> PointForecast:
        def point_forecast(origins: np.ndarray, batch: Batch) -> tuple[Tensor, Tensor]:
            seen = history(
                torch.dstack([batch["actual_past"], batch["past"][..., 1:]]), framing.returns
            )
            steps = torch.arange(framing.horizon) % season - season
            return seen.filled[:, steps], linear.unit(seen, batch["future"])

        return point_forecast

    def classical(name: str) -> PointForecast:
        def point_forecast(origins: np.ndarray, batch: Batch) -> tuple[Tensor, Tensor]:
            mean, gain = batch["classical"][:, METHODS.index(name)], batch["gain"]
            return mean * gain + batch["offset"], (batch["noise"] + FLOOR) * gain

        return point_forecast

    def crps(forecast: StudentForecast) -> float:
        forecasts = [Predictive.of(forecast(*chunk)) for chunk in validation.chunks]
        return float(validation.crps(forecasts).nanmean())

    found = {
        "naive": _with_intervals(repeating(1), fitting),
        "seasonal_naive": _with_intervals(repeating(framing.season), fitting),
        "linear": lambda _, batch: with_effects(linear(batch["past"], batch["future"]), batch),
    }
    if framing.returns:
        variants = (
            _with_intervals(point_forecast, fitting) for point_forecast in _volatilities(windows)
        )
        found["volatility"] = min(variants, key=crps)
    else:
        found |= {name: _with_intervals(classical(name), fitting) for name in ("ets", "theta")}
    return {name: validation.calibrated(forecast) for name, forecast in found.items()}


def _with_intervals(point_forecast: PointForecast, chunks: Chunks) -> StudentForecast:
    predictions = [(targets(batch), *point_forecast(origins, batch)) for origins, batch in chunks]
    spread, df = fit_spread(torch.cat([(y - mean) / unit for y, mean, unit in predictions]))

    def forecast(origins: np.ndarray, batch: Batch) -> StudentT:
        mean, unit = point_forecast(origins, batch)
        return StudentT(mean, unit * spread, torch.full_like(mean, df))

    return forecast


def _volatilities(windows: Windows) -> Iterator[PointForecast]:
    """Forecasts of no change in price, with a spread from the time of day and recent returns.

    There is one for each half-life, and one for the mean of each pair of half-lives.
    """
    panel, values = windows.panel, windows.values[:, 0]
    total, latest = np.zeros(len(values)), np.zeros(len(values), int)
    recent = np.ones((len(HALF_LIVES), len(values)), np.float32)
    training = rows_until(panel, windows.cuts[:, 0])
    for i, start in enumerate(windows.starts):
        rows = panel.rows(i)
        places = np.arange(start, start + rows.stop - rows.start)
        seen = np.flatnonzero(np.isfinite(values[places]))
        sizes = abs(np.diff(values[places[seen]]))
        total[places] = fit_profile(panel, [training[i]])[day_bins(panel, rows)].cumsum()
        latest[places] = places[seen[np.searchsorted(seen, places - start, "right") - 1]]
        standard = pd.Series(sizes / np.diff(total[places[seen]]) ** 0.5, seen[1:])
        for row, life in zip(recent, HALF_LIVES, strict=True):
            row[places] = standard.ewm(halflife=life).mean().reindex(places - start).ffill()

    def with_half_lives(short: int, long: int) -> PointForecast:
        def point_forecast(origins: np.ndarray, batch: Batch) -> tuple[Tensor, Tensor]:
            last = latest[origins[:, :1] - 1]
            ahead = origins[:, :1] + np.minimum(
                np.arange(windows.framing.horizon), origins[:, 1:] - 1
            )
            level = (recent[short][last] + recent[long][last]) / 2 + FLOOR
            unit = torch.tensor(level * np.sqrt(total[ahead] - total[last]), dtype=torch.float32)
            return torch.tensor(values[last]).expand_as(unit), unit

        return point_forecast

    return (with_half_lives(a, b) for b in range(len(HALF_LIVES)) for a in range(b + 1))
