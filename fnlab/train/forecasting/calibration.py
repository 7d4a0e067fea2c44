"""What validation chooses after training: how far to trust the model, and how wide to be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fnlab.data.series import Batch, Windows
from fnlab.methods.forecasting import StudentT

Forecast = Callable[[np.ndarray, Batch], StudentT]  # Of some origins, and their batch.
Chunks = Sequence[tuple[np.ndarray, Batch]]

PERIODS = 4  # Of validation. What they disagree on is unlikely to last, and counts for less.
DOUBT = 10  # Windows that do not overlap, at which the model is trusted half as far as it earns.


@dataclass(frozen=True, kw_only=True)
class Calibration:
    trust: float = 1.0
    """How far the mean goes from the linear path's to the model's."""
    spread_trust: float = 1.0
    """Likewise for the spread and the tails."""
    widening: float = 1.0
    """A factor on the spread."""

    def __call__(self, start: StudentT, end: StudentT) -> StudentT:
        scale = start.scale * (end.scale / start.scale) ** self.spread_trust
        df = start.df.lerp(end.df, self.spread_trust)
        return StudentT(start.loc.lerp(end.loc, self.trust), self.widening * scale, df)


class Validation:
    """A sample of the validation split, which has `count` windows in all."""

    def __init__(self, windows: Windows, chunks: Chunks, count: int) -> None:
        self.chunks, self.y = chunks, torch.cat([batch["target"] for _, batch in chunks])
        times = windows.panel.utc[windows.rows(np.concatenate([origins for origins, _ in chunks]))]
        self.periods = np.array_split(np.argsort(times, stable=True), min(PERIODS, len(times)))
        self.independent = count / windows.framing.horizon

    def forecasts(self, forecast: Forecast) -> StudentT:
        parts = (forecast(origins, batch) for origins, batch in self.chunks)
        return StudentT(*map(torch.cat, zip(*parts, strict=True)))

    def crps(self, t: StudentT) -> float:
        return float(t.crps(self.y).nanmean())

    def calibration(self, start: StudentT, end: StudentT) -> Calibration:
        """The trust of least squared error, then the trust in the spread of least CRPS."""
        move = (end.loc - start.loc).where(~self.y.isnan(), torch.nan).double()
        along, length = (self.y - start.loc) * move, float(move.square().nanmean()) + 1e-30
        earned = self.independent / (self.independent + DOUBT)
        trust = earned * self._lasting(lambda rows: float(along[rows].nanmean()) / length)
        trust = float(np.clip(trust, 0, 1))
        tried = [Calibration(trust=trust, spread_trust=earned * share) for share in (0, 0.5, 1)]
        tried = [replace(each, widening=self.widening(each(start, end))) for each in tried]
        return min(tried, key=lambda each: self.crps(each(start, end)))

    def widening(self, t: StudentT) -> float:
        """The factor on the spread at which the 80% interval holds 80%."""
        reach = t._replace(loc=torch.zeros(())).smooth_quantiles(torch.tensor([0.9]))[..., 0]
        ratios = ((self.y - t.loc).abs() / reach).numpy()
        needed = self._lasting(lambda rows: np.log(np.nanquantile(ratios[rows], 0.8).clip(0.1, 10)))
        return float(np.exp(needed * self.independent / (self.independent + 2)))

    def calibrated(self, forecast: Forecast) -> Forecast:
        """A baseline, widened as the model is."""
        widen = Calibration(widening=self.widening(self.forecasts(forecast)))
        return lambda origins, batch: widen(t := forecast(origins, batch), t)

    def _lasting(self, estimate: Callable[[np.ndarray], float]) -> float:
        """An estimate, shrunk towards 0 by its standard error over the periods."""
        whole = estimate(np.concatenate(self.periods))
        variance = np.var([estimate(rows) for rows in self.periods]) / max(1, len(self.periods) - 1)
        return float(whole**3 / (whole**2 + variance + 1e-30))
