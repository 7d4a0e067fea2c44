"""Calibration on the validation split: how far to trust the network, and the intervals' width."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fnlab.data.series import Batch, Windows
from fnlab.methods.forecasting import StudentT

Forecast = Callable[[np.ndarray, Batch], StudentT]  # From windows' origins and their batch.
Chunks = Sequence[tuple[np.ndarray, Batch]]

# Validation is cut into this many periods. An effect on which they disagree is shrunk towards 0.
PERIODS = 4
# With this many non-overlapping validation windows, half of the measured gain is believed.
PRIOR_WINDOWS = 10


def concatenated(parts: Iterable[StudentT]) -> StudentT:
    """The forecasts of several batches as one."""
    return StudentT(*map(torch.cat, zip(*parts, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A blend of the linear path's forecast and the whole model's."""

    trust: float = 1.0
    """The weight of the whole model's mean. The rest goes to the linear path's."""
    spread_trust: float = 1.0
    """The same weight for the spread and the tails."""
    widening: float = 1.0
    """A factor on the spread."""

    def __call__(self, linear: StudentT, full: StudentT) -> StudentT:
        scale = linear.scale * (full.scale / linear.scale) ** self.spread_trust
        df = linear.df.lerp(full.df, self.spread_trust)
        return StudentT(linear.loc.lerp(full.loc, self.trust), self.widening * scale, df)


class Validation:
    """A sample of the validation split, which has `count` windows in all."""

    def __init__(self, windows: Windows, chunks: Chunks, count: int) -> None:
        self.chunks, self.y = chunks, torch.cat([batch["target"] for _, batch in chunks])
        times = windows.panel.utc[windows.rows(np.concatenate([origins for origins, _ in chunks]))]
        self.periods = np.array_split(np.argsort(times, stable=True), min(PERIODS, len(times)))
        self.independent_windows = count / windows.framing.horizon

    def forecasts(self, forecast: Forecast) -> StudentT:
        """The forecasts of the whole sample."""
        return concatenated(forecast(origins, batch) for origins, batch in self.chunks)

    def crps(self, t: StudentT) -> float:
        return float(t.crps(self.y).nanmean())

    def calibration(self, linear: StudentT, full: StudentT) -> Calibration:
        """Choose `trust` by squared error, and then `spread_trust` and `widening` by CRPS."""
        move = (full.loc - linear.loc).where(~self.y.isnan(), torch.nan).double()
        along, length = (self.y - linear.loc) * move, float(move.square().nanmean()) + 1e-30
        shrinkage = self.independent_windows / (self.independent_windows + PRIOR_WINDOWS)
        trust = shrinkage * self._shrunk(lambda rows: float(along[rows].nanmean()) / length)
        trust = float(np.clip(trust, 0, 1))
        tried = [Calibration(trust=trust, spread_trust=shrinkage * share) for share in (0, 0.5, 1)]
        tried = [replace(each, widening=self.widening(each(linear, full))) for each in tried]
        return min(tried, key=lambda each: self.crps(each(linear, full)))

    def widening(self, t: StudentT) -> float:
        """The factor on the spread at which the 80% interval holds 80% of the values."""
        reach = t._replace(loc=torch.zeros(())).smooth_quantiles(torch.tensor([0.9]))[..., 0]
        ratios = ((self.y - t.loc).abs() / reach).numpy()
        needed = self._shrunk(lambda rows: np.log(np.nanquantile(ratios[rows], 0.8).clip(0.1, 10)))
        return float(np.exp(needed * self.independent_windows / (self.independent_windows + 2)))

    def calibrated(self, forecast: Forecast) -> Forecast:
        """A baseline whose intervals are widened in the same way as the model's."""
        widen = Calibration(widening=self.widening(self.forecasts(forecast)))
        return lambda origins, batch: widen(t := forecast(origins, batch), t)

    def _shrunk(self, estimate: Callable[[np.ndarray], float]) -> float:
        """An estimate, shrunk towards 0 by its standard error over the periods."""
        whole = estimate(np.concatenate(self.periods))
        variance = np.var([estimate(rows) for rows in self.periods]) / max(1, len(self.periods) - 1)
        return float(whole**3 / (whole**2 + variance + 1e-30))
