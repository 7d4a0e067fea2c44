"""Forecasts for the steps after the data's end, at real times and in the data's units."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fnlab.data.series import Panel, Windows
from fnlab.loop.console import warn
from fnlab.train.forecasting.calibration import Forecast
from fnlab.train.forecasting.inputs import Inputs

QUANTILES = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
MAX_WARNINGS = 5  # Series that get a warning of their own.


def checked_levels(quantiles: float | Sequence[float]) -> list[float]:
    levels = sorted(set(np.atleast_1d(quantiles).tolist()))
    if not all(0 < level < 1 for level in levels):
        raise ValueError(f"quantiles lie between 0 and 1, got {' '.join(map(str, levels))}")
    return levels


def predict(inputs: Inputs, forecast: Forecast, levels: list[float]) -> pd.DataFrame:
    """Forecast the panel's future rows. If `--future` listed some times, only those are returned.

    A forecast ends with its session, and the next session gets a forecast of its own, which reads
    the earlier one as its past. For a price it does not: the spread grows over the gap instead.
    """
    panel, windows = inputs.panel, inputs.windows
    rows = np.flatnonzero(panel.coming)
    series = np.searchsorted(panel.starts, rows, "right") - 1
    places = rows + windows.starts[series] - panel.starts[series]
    firsts = np.flatnonzero((np.diff(series, prepend=-1) > 0) | panel.opens[rows])
    origins = np.stack([places[firsts], np.diff(firsts, append=len(rows))], 1)
    turns = np.arange(len(firsts)) - np.searchsorted(series[firsts], series[firsts])
    _check_ends(panel, rows[firsts[turns == 0]])
    _check_history(windows, origins[turns == 0])
    listed = panel.listed[rows]
    for i, name in enumerate(panel.layout.future_covariates, 1 + len(panel.layout.past_covariates)):
        if (unknown := listed & np.isnan(panel.values[rows, i])).any():
            raise ValueError(f"--future has no {name} at {panel.times(rows[unknown])[0]}")

    scores = np.zeros((len(rows), 1 + len(levels)))
    for turn in range(turns.max() + 1):
        for chosen, batch in inputs.chunks(origins[turns == turn]):
            found, steps = forecast(chosen, batch), np.arange(windows.framing.horizon)
            reached = steps < chosen[:, 1:]
            written = (chosen[:, :1] + steps)[reached]
            values = inputs.delivered(windows.series(chosen), found.t.loc, found.quantiles(levels))
            scores[np.searchsorted(places, written)] = values[reached]
            if not windows.framing.returns:
                adjusted = (found.t.loc - batch["offset"]) / batch["gain"]
                windows.values[written, 0] = adjusted.numpy()[reached]

    table = pd.DataFrame(scores, columns=["mean", *(f"q{q}" for q in levels)])
    table.insert(0, "time", panel.times(rows))
    table.insert(0, "series", np.array(panel.names, object)[series])
    return table[listed].reset_index(drop=True) if listed.any() else table


def _check_ends(panel: Panel, firsts: np.ndarray) -> None:
    """Warn of series that are left out, or that end before the others do."""
    for reason in panel.skipped[:MAX_WARNINGS]:
        warn(f"Skipped {reason}")
    if len(panel.skipped) > MAX_WARNINGS:
        warn(f"Skipped {len(panel.skipped) - MAX_WARNINGS:,} more series.")
    early = np.flatnonzero(panel.utc[firsts] <= panel.utc[firsts - 1].max())
    for i in early[:MAX_WARNINGS]:
        end = panel.times(firsts[[i]] - 1)[0]
        warn(f"{panel.names[i]} ends early, at {end}, and is forecast from there")
    if len(early) > MAX_WARNINGS:
        warn(f"{len(early) - MAX_WARNINGS:,} more series end early.")


def _check_history(windows: Windows, origins: np.ndarray) -> None:
    context, names = windows.framing.context, windows.panel.names
    counts = np.array(
        [np.isfinite(windows.values[at - context : at, 0]).sum() for at in origins[:, 0]]
    )
    if counts.min() < 2:
        warn(f"{names[counts.argmin()]} has under 2 recent values, so its interval means nothing")
    elif (rows := origins[:, 0] - windows.starts).min() < context:
        name = names[rows.argmin()]
        warn(f"{name} has {rows.min():,} steps, and the model reads {context:,}: more would help")
