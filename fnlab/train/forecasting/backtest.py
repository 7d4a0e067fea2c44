"""Score forecasts from every origin of a split, a batch at a time."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fnlab.data.series import Batch, Windows
from fnlab.loop.console import say, table
from fnlab.methods.forecasting import StudentT
from fnlab.train.forecasting.calibration import Forecast

BINS = 20  # Of the forecast's distribution function at the true value.
MODEL = "model"
SCORES = ("mse", "mae", "mase", "crps", "coverage_50", "coverage_80", "coverage_90")


@dataclass(frozen=True)
class Tally:
    """One forecaster's sums for each series, in its z-scores."""

    sums: np.ndarray
    """`[series, 3]`: squared errors, absolute errors and CRPS."""
    ranks: np.ndarray
    """`[series, BINS]`: how many true values fell in each slice of the forecast."""
    naive_errors: np.ndarray

    def scores(self, series: slice = slice(None)) -> dict[str, float]:
        """Means over targets, but MASE is a mean over series."""
        sums, ranks = self.sums[series], self.ranks[series]
        with warnings.catch_warnings(action="ignore"):  # A series may have no target.
            mse, mae, crps = sums.sum(0) / ranks.sum()
            mase = np.nanmean(sums[:, 1] / ranks.sum(1) / self.naive_errors[series])
            covered = [ranks[:, tail:-tail].sum() / ranks.sum() for tail in (5, 2, 1)]
        return dict(zip(SCORES, map(float, (mse, mae, mase, crps, *covered)), strict=True))


def backtest(
    windows: Windows, forecasts: Mapping[str, Forecast], chunks: Iterable[tuple[np.ndarray, Batch]]
) -> dict[str, Tally]:
    count, naive = len(windows.panel.names), windows.scalers[:, 2]
    tallies = {
        name: Tally(np.zeros((count, 3)), np.zeros((count, BINS)), naive) for name in forecasts
    }
    for origins, batch in chunks:
        y = batch["target"]
        real = ~y.isnan()
        series = np.repeat(windows.series(origins), real.sum(1).numpy())
        for name, forecast in forecasts.items():
            t = forecast(origins, batch)
            t = StudentT(*(x[real] for x in t))
            error, cdf = (y[real] - t.loc).double(), t.cdf(y[real])
            for i, losses in enumerate((error.square(), error.abs(), t.crps(y[real], cdf))):
                tallies[name].sums[:, i] += np.bincount(series, losses.numpy(), count)
            bins = (cdf.nan_to_num() * BINS).long().clamp_max(BINS - 1).numpy()
            np.add.at(tallies[name].ranks, (series, bins), 1)
    return tallies


def summarise(tallies: Mapping[str, Tally]) -> dict[str, float]:
    """The model's scores, and each baseline's errors."""
    own = tallies[MODEL].scores()
    summary = {name if "coverage" in name else f"test_{name}": x for name, x in own.items()}
    for name, tally in tallies.items():
        if name != MODEL:
            summary |= {
                f"{name}_{score}": tally.scores()[score] for score in ("mse", "mae", "crps")
            }
    return summary


def by_series(tallies: Mapping[str, Tally], names: Iterable[str]) -> pd.DataFrame:
    rows = (
        {"series": series, "forecaster": name} | tally.scores(slice(i, i + 1))
        for i, series in enumerate(names)
        for name, tally in tallies.items()
    )
    return pd.DataFrame(rows)


def show(tallies: Mapping[str, Tally]) -> None:
    """A table of all forecasters, and a verdict."""
    scores = {name: tally.scores() for name, tally in tallies.items()}
    table([{"forecaster": name} | row for name, row in scores.items()])
    least, best = min((row["crps"], name) for name, row in scores.items() if name != MODEL)
    gain = 1 - scores[MODEL]["crps"] / least if least else 0
    verdict = f"has a CRPS {gain:.1%} below" if gain > 0.001 else "adds nothing to"
    say(f"The model {verdict} the best baseline, {best}.")
