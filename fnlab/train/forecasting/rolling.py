"""A rolling-origin backtest as a table of forecasts."""

import numpy as np
import pandas as pd
import torch

from fnlab.train.forecasting.backtest import MODEL
from fnlab.train.forecasting.calibration import Forecast
from fnlab.train.forecasting.task import Task


@torch.no_grad()
def rolling_backtest(
    task: Task, model: Forecast, levels: list[float], most: int | None, step: int
) -> pd.DataFrame:
    """Forecast from at most `most` origins of each series, which lie `step` steps apart."""
    inputs, panel, origins = task.inputs, task.panel, task.origins["test"]
    series = task.windows.series(origins)
    # A window that is shorter than the horizon is the test period's first, which is the longest.
    is_anchor = (origins[:, 1] == task.framing.horizon) | (np.diff(series, prepend=-1) > 0)
    anchors = pd.Series(np.where(is_anchor, origins[:, 0], 0)).groupby(series).transform("max")
    turns, offsets = np.divmod(anchors.to_numpy() - origins[:, 0], step)
    origins = origins[(offsets == 0) & (turns >= 0) & (turns < (most or np.inf))]

    forecasts, tables = task.with_baselines(model), []
    for chosen, batch in inputs.chunks(origins):
        series, firsts = task.windows.series(chosen), task.windows.rows(chosen)
        window, ahead = np.nonzero(np.arange(task.framing.horizon) < chosen[:, 1:])
        rows = firsts[window] + ahead
        columns = {
            "series": np.array(panel.names, object)[series[window]],
            "time": panel.times(rows),
            "cutoff": panel.times(firsts[window] - 1),
            "actual": panel.values[rows, 0],
        }
        for name, forecast in forecasts.items():
            found, wanted = forecast(chosen, batch), levels if name == MODEL else []
            values = inputs.delivered(series, found.t.loc, found.quantiles(wanted))[window, ahead]
            names = ["mean" if name == MODEL else name, *(f"q{level}" for level in wanted)]
            columns |= dict(zip(names, values.T, strict=True))
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
