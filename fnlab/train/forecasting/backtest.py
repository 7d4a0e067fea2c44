"""Score forecasts from every origin of a split, a batch at a time."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fnlab.data.series import Batch, Windows
from fnlab.loop.console import say, table
from fnlab.train.forecasting.calibration import Forecast

BINS = 20  # Of the histogram of the forecast's CDF at the true value.
MODEL = "model"
SCORES = ("mse", "mae", "mase", "crps", "coverage_50", "coverage_80", "coverage_90")


@dataclass(frozen=True)
class ErrorSums:
    """One forecaster's summed errors for each series, in that series' z-scores."""

    totals: np.ndarray
    """`[series, 3]`: squared errors, absolute errors and CRPS."""
    ranks: np.ndarray
    """`[series, BINS]`: how many true values fell in each slice of the forecast."""
    naive_errors: np.ndarray

    def scores(self, series: slice = slice(None)) -> dict[str, float]:
        """Each score is a mean over all forecast steps, except MASE, a mean over series."""
        sums, ranks = self.totals[series], self.ranks[series]
        with warnings.catch_warnings(action="ignore"):  # A series may have no target.
            mse, mae, crps = sums.sum(0) / ranks.sum()
            mase = np.nanmean(sums[:, 1] / ranks.sum(1) / self.naive_errors[series])
            covered = [ranks[:, tail:-tail].sum() / ranks.sum() for tail in (5, 2, 1)]
        return dict(zip(SCORES, map(float, (mse, mae, mase, crps, *covered)), strict=True))


def backtest(
    windows: Windows,
    forecasts: Mapping[str, Forecast],
    chunks: Iterable[tuple[np.ndarray, Batch]],
    units: np.ndarray,
) -> dict[str, ErrorSums]:
    """`units` converts each series' errors from the batches' z-scores to those of `windows`."""
    count, naive = len(windows.panel.names), windows.scalers[:, 2]
    errors = {
        name: ErrorSums(np.zeros((count, 3)), np.zeros((count, BINS)), naive) for name in forecasts
    }
    for origins, batch in chunks:
        y = batch["actual"]
        real = ~y.isnan()
        series = np.repeat(windows.series(origins), real.sum(1).numpy())
        for name, forecast in forecasts.items():
            found = forecast(origins, batch)
            crps, cdf = (x[real].numpy() for x in found.scores(y))
            error = (y - found.t.loc)[real].numpy() * units[series]
            for i, losses in enumerate((error**2, abs(error), crps * units[series])):
                errors[name].totals[:, i] += np.bincount(series, losses, count)
            bins = (np.nan_to_num(cdf) * BINS).astype(int).clip(0, BINS - 1)
            ranks = errors[name].ranks
            ranks += np.bincount(series * BINS + bins, minlength=ranks.size).reshape(ranks.shape)
    return errors


def summarise(errors: Mapping[str, ErrorSums]) -> dict[str, float]:
    """The model's scores, and each baseline's errors."""
    own = errors[MODEL].scores()
    summary = {name if "coverage" in name else f"test_{name}": x for name, x in own.items()}
    for name, sums in errors.items():
        if name != MODEL:
            summary |= {f"{name}_{score}": sums.scores()[score] for score in ("mse", "mae", "crps")}
    return summary


def by_series(errors: Mapping[str, ErrorSums], names: Iterable[str]) -> pd.DataFrame:
    rows = (
        {"series": series, "forecaster": name} | sums.scores(slice(i, i + 1))
        for i, series in enumerate(names)
        for name, sums in errors.items()
    )
    return pd.DataFrame(rows)


def show(errors: Mapping[str, ErrorSums]) -> None:
    """Print a table of all forecasters, and say how the model compares with the best baseline."""
    scores = {name: sums.scores() for name, sums in errors.items()}
    table([{"forecaster": name} | row for name, row in scores.items()])
    least, best = min((row["crps"], name) for name, row in scores.items() if name != MODEL)
    gain = 1 - scores[MODEL]["crps"] / least if least else 0
    verdict = f"has a CRPS {gain:.1%} below" if gain > 0.001 else "adds nothing to"
    scored = errors[MODEL].ranks.any(1)
    among = f"On {scored.sum():,} of the {len(scored):,} series, the" if not scored.all() else "The"
    say(f"{among} model {verdict} the best baseline, {best}.")
