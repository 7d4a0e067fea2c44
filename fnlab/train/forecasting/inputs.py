"""Everything that the forecasters read about a window."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fnlab.data.series import Batch, Framing, Panel, Windows
from fnlab.data.series.clock import DAY
from fnlab.data.series.framing import rows_until
from fnlab.data.series.windows import END
from fnlab.methods.forecasting.classical import classical_forecasts
from fnlab.methods.forecasting.linear import PHASES
from fnlab.train.forecasting.adjustments import EffectPrior, adjust, traits
from fnlab.train.forecasting.preparation import Preparation

HISTORY = 512  # The classical methods read this many steps, or the context if it is longer.
WINDOWS_PER_CHUNK, STEPS_PER_CHUNK = 1024, 2**17


class Inputs:
    """A panel's windows, with their long histories and their classical forecasts.

    Args:
        panel: The result of `preparation.apply`.
        framing: The lengths and the scaling of a window.
        preparation: How the series are adjusted.
        cuts: The result of `preparation.cuts`. Without it, every row counts as a training row.
        spreads: As for `Windows`.
        prior: The prior of the covariates' effects. By default it is fitted.

    Attributes:
        windows: The adjusted series. Forecasts are in its z-scores, with the effects put back.
        nonnegative: Whether each series has no training value below 0.
        whole: Whether each has only whole numbers among them.
    """

    def __init__(
        self,
        panel: Panel,
        framing: Framing,
        preparation: Preparation,
        cuts: np.ndarray | None = None,
        spreads: Mapping[str, float] | None = None,
        prior: EffectPrior | None = None,
    ) -> None:
        self.panel, self.framing = panel, framing
        periods = [rows_until(panel, end) for end in ([END] if cuts is None else cuts.T[:2])]
        self.adjusted, training = adjust(panel, framing, preparation, periods, prior), periods[0]
        self.windows = Windows(self.adjusted.panel, framing, cuts, spreads)
        self.traits = traits(panel, framing, preparation)
        self.nonnegative = np.array([not (panel.values[rows, 0] < 0).any() for rows in training])
        self.whole = np.array([not (panel.values[rows, 0] % 1 > 0).any() for rows in training])
        self.whole &= not framing.returns
        self.steps = max(framing.context, min(HISTORY, int(np.diff(panel.starts).max())))
        week = 7 * DAY // panel.clock.step  # Data within a day also repeats by the week.
        is_weekly = framing.cycles[1] and not framing.sessions and week <= HISTORY
        self.repeat = week if is_weekly else framing.season
        self.steps = max(self.steps, self.repeat)

    @property
    def num_extras(self) -> int:
        """The width of a batch's `extras`."""
        return self.traits.shape[1] + 2 * PHASES

    def chunks(self, origins: np.ndarray) -> Iterator[tuple[np.ndarray, Batch]]:
        """The origins and their batches, a part at a time."""
        size = min(WINDOWS_PER_CHUNK, STEPS_PER_CHUNK // self.framing.horizon)
        for start in range(0, len(origins), size):
            yield origins[start : start + size], self.batch(origins[start : start + size])

    def batch(self, origins: np.ndarray) -> Batch:
        """What `Windows.batch` gives, and more, all in the z-scores of the adjusted series.

        - `history`: a longer `past` of the series alone.
        - `classical` and `noise`: the result of `classical_forecasts`, unless these are prices.
        - `gain` and `offset`: these put the covariates' effects back into a forecast.
        - `actual_past` and `actual`: the context and the targets with no adjustment.
        - `zero` and `count`: where 0 lies, and the size of 1 if the values are whole, or else NaN.
        - `nonnegative`: as the attribute.
        - `extras`: the static covariates, and the calendar at the origin.
        """
        windows, framing = self.windows, self.framing
        batch, series, rows = windows.batch(origins), windows.series(origins), windows.rows(origins)
        mean, spread, _ = windows.scalers[series].T[..., None]
        history = self._history(origins, series, rows)
        batch["past"][..., 0] = history[:, -framing.context :]

        steps = np.arange(-framing.context, framing.horizon)
        around = (rows[:, None] + steps).clip(0, len(self.panel.utc) - 1)
        inside = (steps >= (self.panel.starts[series] - rows)[:, None]) & (steps < origins[:, 1:])
        actual = np.where(inside, self.panel.values[around, 0], np.nan)
        actual = _tensor(((np.log(actual) if framing.returns else actual) - mean) / spread)
        effect, ahead = self.adjusted.effect, around[:, framing.context :]
        gain, offset = np.ones(ahead.shape), np.zeros(ahead.shape)
        if effect is not None:
            gain, offset = effect[ahead, 0], effect[ahead, 1]
        angles = 2 * torch.pi * batch["future"][:, 0, :PHASES]
        batch |= {
            "history": history,
            "gain": _tensor(gain),
            "offset": _tensor(((gain - 1) * mean + offset) / spread),
            "actual_past": actual[:, : framing.context],
            "actual": actual[:, framing.context :],
            "zero": _tensor(-mean / spread),
            "count": _tensor(np.where(self.whole[series, None], 1 / spread, np.nan)),
            "nonnegative": torch.from_numpy(self.nonnegative[series, None]),
            "extras": torch.cat([_tensor(self.traits[series]), angles.sin(), angles.cos()], 1),
        }
        if not framing.returns:
            batch["classical"], batch["noise"] = classical_forecasts(
                history, batch["zero"], framing.season, framing.horizon, self.repeat
            )
        return batch

    def delivered(self, series: np.ndarray, means: Tensor, quantiles: Tensor) -> np.ndarray:
        """Join means `[n, ...]` and quantiles `[n, ..., levels]`, in the data's units.

        A series with no negative value gets no negative forecast, and one of whole numbers gets
        whole quantiles.
        """
        values = self.windows.unscaled(series, torch.cat([means[..., None], quantiles], -1).numpy())
        values[self.whole[series], ..., 1:] = values[self.whole[series], ..., 1:].round()
        values[self.nonnegative[series]] = values[self.nonnegative[series]].clip(0)
        return values + 0.0  # This turns -0.0 into 0.0.

    def _history(self, origins: np.ndarray, series: np.ndarray, rows: np.ndarray) -> Tensor:
        """The steps before each origin, without the outliers that are not yet confirmed there."""
        places = origins[:, :1] + np.arange(-self.steps, 0)
        inside = places >= self.windows.starts[series, None]
        history = np.where(inside, self.windows.values[places.clip(0), 0], np.nan)
        doubtful, confirmed = self.adjusted.doubtful.T
        firsts, ends = np.searchsorted(doubtful, [rows - self.steps, rows])
        for i in np.flatnonzero(ends > firsts).tolist():
            near = slice(firsts[i], ends[i])
            history[i, doubtful[near][confirmed[near] >= rows[i]] - rows[i]] = np.nan
        return _tensor(history)


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
