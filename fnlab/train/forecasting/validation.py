"""Choosing a calibration from forecasts of held-out windows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fnlab.data.series import Batch, Windows
from fnlab.methods.forecasting import StudentT
from fnlab.methods.forecasting.ratios import Predictive, Ratios
from fnlab.methods.forecasting.ridge import DEGREES_OF_FREEDOM
from fnlab.train.forecasting.blending import mean_weights, spread_weights
from fnlab.train.forecasting.calibration import (
    MIN_SCALE,
    Calibration,
    Chunks,
    Forecast,
    usual_count,
)
from fnlab.train.forecasting.paths import Paths, concatenated

# Validation is cut into this many periods. An effect on which they disagree is shrunk towards 0.
PERIODS = 4
# With this many non-overlapping validation windows, half of the measured gain is believed.
PRIOR_WINDOWS = 10
# Held-out windows have shorter histories than a forecast from the data's end, and so err more.
SHORT_HISTORY = 10.0
MIN_RATIOS, RATIOS_PER_GROUP = 30, 2000  # In windows.
HISTOGRAM_MARGIN = 1.002  # Histograms have the right support, so they win a near tie.


def targets(batch: Batch) -> Tensor:
    """The actual values of a batch's targets, without the outliers."""
    return batch["actual"].where(~batch["target"].isnan(), torch.nan)


class Validation:
    """A sample of some held-out windows, of which there are `count` in all."""

    def __init__(self, windows: Windows, chunks: Chunks, count: int) -> None:
        self.chunks, self.y = chunks, torch.cat([targets(batch) for _, batch in chunks])
        times = windows.panel.utc[windows.rows(np.concatenate([origins for origins, _ in chunks]))]
        order = np.argsort(times, stable=True)
        order = order[self.y.isfinite().any(1).numpy()[order]]
        if not len(order):
            raise ValueError("the validation period has only outliers: give another --split")
        self.periods = np.array_split(order, min(PERIODS, len(order)))
        self.context = windows.framing.context
        self.independent_windows = count / windows.framing.horizon

    def crps(self, forecasts: Sequence[Predictive]) -> Tensor:
        """The CRPS of each step of each window, from a forecast for each chunk."""
        pairs = zip(forecasts, self.chunks, strict=True)
        return torch.cat([found.scores(targets(batch))[0] for found, (_, batch) in pairs])

    def calibration(
        self, forecast: Callable[[Batch], Paths], earlier: Chunks
    ) -> tuple[Calibration, float]:
        """Choose a calibration, and give its CRPS. Histograms also count the `earlier` windows."""
        parts = [forecast(batch) for _, batch in self.chunks]
        paths = concatenated(parts)
        found = self._trust(paths)
        if paths.means.shape[1]:
            found = self._blend(found, paths)

        def crps(calibration: Calibration) -> Tensor:
            pairs = zip(parts, self.chunks, strict=True)
            return self.crps([calibration(part, batch) for part, (_, batch) in pairs])

        tried, batches = [(found, crps(found))], [batch for _, batch in self.chunks]
        if "noise" in batches[0] and any(batch["nonnegative"].any() for batch in batches):
            pairs = [*zip(parts, batches, strict=True), *((forecast(b), b) for _, b in earlier)]
            means = [(found.student_t(part).loc, batch) for part, batch in pairs]
            variants = [replace(found, steadiness=share) for share in (0.0, 0.5, 1.0)]
            if (count := usual_count(batch for _, batch in pairs)) is not None:
                variants.append(replace(found, steadiness=1.0, pooled_count=count))
            for variant in variants:
                if ratios := _fit_ratios(means, variant):
                    measured = replace(variant, ratios=ratios)
                    tried.append((measured, crps(measured)))
        # Each window counts by its usual error, so that a few wild series do not decide for all.
        usual = tried[0][1].nanmean(1, keepdim=True)
        usual = usual + usual.nanmedian()
        losses = [float((scores / usual).nanmean()) for _, scores in tried]
        losses[0] *= HISTOGRAM_MARGIN
        found, scores = tried[int(np.argmin(losses))]
        return found, float(scores.nanmean())

    def calibrated(self, forecast: Callable[[np.ndarray, Batch], StudentT]) -> Forecast:
        """A baseline whose intervals are widened in the same way as the model's."""
        factor = self.widening(concatenated(forecast(*chunk) for chunk in self.chunks))

        def widened(origins: np.ndarray, batch: Batch) -> Predictive:
            t = forecast(origins, batch)
            return Predictive.of(t._replace(scale=factor * t.scale))

        return widened

    def widening(self, t: StudentT) -> float:
        """The factor on the spread at which the 80% interval holds 80% of the values."""
        ratios = self._misses(t)
        needed = self._shrunk(lambda rows: np.log(np.nanquantile(ratios[rows], 0.8).clip(0.1, 10)))
        return float(np.exp(needed * self.independent_windows / (self.independent_windows + 2)))

    def _trust(self, paths: Paths) -> Calibration:
        """Choose `trust` by squared error, and then `spread_trust` and `widening` by CRPS."""
        linear, full = paths.linear, paths.full
        move = (full.loc - linear.loc).where(~self.y.isnan(), torch.nan).double()
        along, length = (self.y - linear.loc) * move, float(move.square().nanmean()) + 1e-30
        shrinkage = self.independent_windows / (self.independent_windows + PRIOR_WINDOWS)
        trust = shrinkage * self._shrunk(lambda rows: float(along[rows].nanmean()) / length)
        trust = float(np.clip(trust, 0, 1))
        tried = [Calibration(trust=trust, spread_trust=shrinkage * share) for share in (0, 0.5, 1)]
        tried = [replace(each, widening=self.widening(each.student_t(paths))) for each in tried]
        return min(tried, key=lambda each: float(each.student_t(paths).crps(self.y).nanmean()))

    def _blend(self, found: Calibration, paths: Paths) -> Calibration:
        """Weight the means, then the spreads, and then set the tails and the intervals' width."""
        found = replace(found, short_history=SHORT_HISTORY)
        means, spreads = found.stacked(paths)
        weights = mean_weights(self.y[:, None] - means, self.context, self.independent_windows)
        found = replace(found, weights=weights, widening=1.0, df=5.0)
        t, spreads = found.student_t(paths), spreads.clamp_min(MIN_SCALE)
        sizes = torch.tensor([self.widening(t._replace(scale=x)) for x in spreads.unbind(1)])
        shares = spread_weights(self.y - t.loc, spreads * sizes[:, None], self.independent_windows)
        found = replace(found, spread_weights=(sizes * torch.tensor(shares)).tolist())
        growth = self._growth(found.student_t(paths))
        middle = float(torch.arange(1, self.y.shape[1] + 1).log().mean().mul(-growth).exp())
        tried = [replace(found, df=df, growth=growth, widening=middle) for df in DEGREES_OF_FREEDOM]
        tried = [replace(c, widening=middle * self.widening(c.student_t(paths))) for c in tried]
        return max(tried, key=lambda each: float(each.student_t(paths).log_prob(self.y).nanmean()))

    def _growth(self, t: StudentT) -> float:
        """The power of the step's number by which the 80% intervals are too narrow."""
        misses = self._misses(t)
        counts = np.isfinite(misses).sum(0)
        if len(steps := np.flatnonzero(counts)) < 2:
            return 0.0
        needed = np.log(np.nanquantile(misses[:, steps], 0.8, axis=0).clip(0.1, 10))
        slope = np.polyfit(np.log(steps + 1), needed, 1, w=counts[steps] ** 0.5)[0]
        shrinkage = self.independent_windows / (self.independent_windows + PRIOR_WINDOWS)
        return float(shrinkage * np.clip(slope, -0.5, 0.5))

    def _misses(self, t: StudentT) -> np.ndarray:
        """Each error as a multiple of the reach of the 80% interval."""
        reach = t._replace(loc=torch.zeros(())).smooth_quantiles(torch.tensor([0.9]))[..., 0]
        return ((self.y - t.loc).abs() / reach).numpy()

    def _shrunk(self, estimate: Callable[[np.ndarray], float]) -> float:
        """An estimate, shrunk towards 0 by its standard error over the periods."""
        whole = estimate(np.concatenate(self.periods))
        variance = np.var([estimate(rows) for rows in self.periods]) / max(1, len(self.periods) - 1)
        return float(whole**3 / (whole**2 + variance + 1e-30))


def _fit_ratios(
    forecasts: Sequence[tuple[Tensor, Batch]], calibration: Calibration
) -> Ratios | None:
    """The histograms of the noisy amounts among some means and their batches, if there are any."""
    found = []
    for loc, batch in forecasts:
        measured, amount, noise = calibration.noisy_amounts(loc, batch)
        values = (targets(batch) - batch["zero"]).clamp_min(0)
        found.append(torch.stack([values, amount, noise])[:, measured & ~values.isnan()])
    (values, means, noise), horizon = torch.cat(found, 1).numpy(), forecasts[0][0].shape[1]
    if len(values) < MIN_RATIOS * horizon:
        return None
    # Series that are alike enough to share a mean also share one histogram.
    least = RATIOS_PER_GROUP * horizon if calibration.pooled_count is None else len(values)
    return Ratios.fit(values, means, noise, least)
