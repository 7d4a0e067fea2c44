"""A fan chart of test forecasts, and a calibration plot."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fnlab.loop.plots import figure
from fnlab.train.forecasting.backtest import BINS, MODEL, ErrorSums
from fnlab.train.forecasting.calibration import Forecast
from fnlab.train.forecasting.inputs import Inputs

LEVELS = [0.05, 0.1, 0.25, 0.75, 0.9, 0.95]
BANDS = {"90%": "#d6e6f4", "80%": "#b3d1ea", "50%": "#84b5dc"}
MAX_DATES = 6  # Labels on an axis.


def plot_fans(
    path: Path,
    inputs: Inputs,
    forecast: Forecast,
    origins: np.ndarray,
    errors: Mapping[str, ErrorSums],
) -> None:
    """The last test window of the best, the median and the worst series, by their MASE."""
    windows, panel = inputs.windows, inputs.panel
    origins = origins[np.diff(windows.series(origins), append=-1) != 0]
    mase = np.array(
        [errors[MODEL].scores(slice(i, i + 1))["mase"] for i in windows.series(origins)]
    )
    order = np.argsort(mase)[: max(1, np.isfinite(mase).sum())]  # A constant series has no MASE.
    ranks = {order[len(order) // 2]: "Typical", order[0]: "Best", order[-1]: "Worst"}
    chosen = [i for i in order if i in ranks]
    origins = origins[chosen]
    series, found = windows.series(origins), forecast(origins, inputs.batch(origins))
    values = inputs.delivered(series, found.t.loc, found.quantiles(LEVELS))
    with figure(path, 9, 0.6 + 2.3 * len(origins)) as drawn:
        for i, (row, length) in enumerate(zip(windows.rows(origins), origins[:, 1], strict=True)):
            axes = drawn.add_subplot(len(origins), 1, i + 1)
            first = max(panel.starts[series[i]], row - max(3 * inputs.framing.horizon, 48))
            steps, (mean, *quantiles) = np.arange(first, row + length), values[i, :length].T
            for depth, (name, color) in enumerate(BANDS.items()):
                band = quantiles[depth], quantiles[-1 - depth]
                axes.fill_between(steps[-length:], *band, color=color, label=name)
            axes.plot(steps[-length:], mean, ".-", color="#14568c", markersize=2, label="forecast")
            axes.plot(steps, panel.values[steps, 0], "k.-", lw=0.8, markersize=2, label="actual")
            name = textwrap.shorten(panel.names[series[i]], 60, break_long_words=True)
            rank = f"{ranks[chosen[i]]}: " if len(order) > 1 else ""
            axes.set_title(f"{rank}{name}, MASE {mase[chosen[i]]:.2f}", fontsize=10)
            _label_times(axes, steps, panel.times(steps))
            axes.grid(alpha=0.3)
        drawn.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)


def _label_times(axes: Any, steps: np.ndarray, times: pd.Index) -> None:
    """The axis counts steps, so that it skips nights and weekends, and its labels are times."""
    stride = -(-len(steps) // MAX_DATES)
    if isinstance(times, pd.DatetimeIndex):
        times = times.tz_localize(None)
        if (times == times.floor("min")).all() and (times != times.normalize()).any():
            times = times.strftime("%Y-%m-%d %H:%M")
    axes.set_xticks(steps[::stride], times.astype(str)[::stride], fontsize=8)


def plot_calibration(path: Path, errors: Mapping[str, ErrorSums]) -> None:
    with figure(path, 4.6, 4.4) as drawn:
        axes = drawn.subplots()
        axes.plot([0, 1], [0, 1], "k:", linewidth=1)
        for name, sums in errors.items():
            below = sums.ranks.sum(0).cumsum()[:-1] / sums.ranks.sum()
            style = (
                {"marker": "o", "markersize": 3, "zorder": 3} if name == MODEL else {"alpha": 0.6}
            )
            axes.plot(np.arange(1, BINS) / BINS, below, label=name.replace("_", " "), **style)
        axes.set(xlabel="quantile of the forecast", ylabel="share of test values below it")
        axes.legend()
        axes.grid(alpha=0.3)
