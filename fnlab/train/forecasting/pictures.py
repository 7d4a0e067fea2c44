"""A fan chart of test forecasts, and a calibration plot."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fnlab.data.series import Windows
from fnlab.loop.plots import figure
from fnlab.train.forecasting.backtest import BINS, MODEL, ErrorSums
from fnlab.train.forecasting.calibration import Forecast

MOST_SERIES = 6
BANDS = {"90%": (0.05, 0.95), "80%": (0.1, 0.9), "50%": (0.25, 0.75)}


def plot_fans(path: Path, windows: Windows, forecast: Forecast, origins: np.ndarray) -> None:
    """The last test window of the first few series. The axis counts steps, so it skips nights."""
    series = windows.series(origins)
    origins = origins[np.diff(series, append=-1) != 0][:MOST_SERIES]
    series, batch = windows.series(origins), windows.batch(origins)
    t, framing = forecast(origins, batch), windows.framing
    shown = min(framing.context, max(3 * framing.horizon, 48))
    truth = np.hstack([batch["past"][:, -shown:, 0], batch["target"]])
    truth, mean = (windows.unscaled(series, np.asarray(x)) for x in (truth, t.loc))
    bands = {
        name: windows.delivered(series, t.quantiles(pair).numpy()) for name, pair in BANDS.items()
    }
    columns, steps = min(2, len(origins)), np.arange(1 - shown, framing.horizon + 1)
    rows = -(-len(origins) // columns)
    with figure(path, 4 + 3 * columns, 0.6 + 2.2 * rows) as drawn:
        for i, start in enumerate(windows.panel.times(windows.rows(origins))):
            axes = drawn.add_subplot(rows, columns, i + 1)
            for depth, (name, band) in enumerate(bands.items()):
                color = ("#d6e6f4", "#b3d1ea", "#84b5dc")[depth]
                axes.fill_between(steps[shown:], *band[i].T, color=color, label=name)
            axes.plot(steps[shown:], mean[i], color="#14568c", label="forecast")
            axes.plot(steps, truth[i], "k.-", linewidth=0.8, markersize=2, label="actual")
            name = textwrap.shorten(windows.panel.names[series[i]], 60, break_long_words=True)
            axes.set_title(f"{name}, from {start}", fontsize=9)
            axes.grid(alpha=0.3)
        drawn.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
        drawn.supxlabel(f"steps of {windows.panel.clock}", fontsize=10)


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
