"""How a run's forecasts become one distribution. `validation.py` chooses these numbers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnlab.data.series import Batch
from fnlab.methods.forecasting import StudentT
from fnlab.methods.forecasting.classical import METHODS
from fnlab.methods.forecasting.ratios import Predictive, Ratios
from fnlab.train.forecasting.paths import Paths

Forecast = Callable[[np.ndarray, Batch], Predictive]  # From windows' origins and their batch.
Chunks = Sequence[tuple[np.ndarray, Batch]]

NOISY = 0.3  # An amount whose noise is over this fraction of its mean may get a histogram.
MIN_AMOUNT = 0.05  # As a fraction of the window's mean.
MIN_SCALE = 1e-6
MAX_POOLING = 2.0  # An average moves by at most this many of its standard errors.


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A blend of a run's forecasts. By default it is MRPT's own forecast."""

    trust: float = 1.0
    """The weight of the transformer in MRPT's mean. The rest goes to the linear path."""
    spread_trust: float = 1.0
    """The same weight for MRPT's spread and tails."""
    weights: Sequence[float] = (1.0,)
    """The weights of the means of `paths.NAMES`."""
    spread_weights: Sequence[float] = (1.0,)
    """The factors on the spreads of MRPT, of the combiner and of ETS, which are then added."""
    widening: float = 1.0
    """A factor on the resulting spread."""
    growth: float = 0.0
    """The spread of step `h` is also multiplied by `h ** growth`."""
    short_history: float = 0.0
    """The variance after `n` values is multiplied by `1 + short_history / n`."""
    df: float | None = None
    """The degrees of freedom, in place of MRPT's."""
    ratios: Ratios | None = None
    """The histograms of noisy amounts, if they beat the Student-t."""
    steadiness: float = 0.0
    """How far a noisy amount's mean moves towards the window's average."""
    pooled_count: float | None = None
    """The mean count of all series, if a series' average moves towards it."""

    @classmethod
    def restored(cls, values: Mapping[str, Any]) -> Calibration:
        """From JSON, which may lack some fields and have others."""
        given = {field.name: values[field.name] for field in fields(cls) if field.name in values}
        ratios = Ratios(**values["ratios"]) if values.get("ratios") else None
        return replace(cls(**given), ratios=ratios)

    def __call__(self, paths: Paths, batch: Batch) -> Predictive:
        """The Student-t, but a histogram and that histogram's mean for each noisy amount."""
        t = self.student_t(paths)
        if self.ratios is None:
            return Predictive.of(t)
        measured, amount, noise = self.noisy_amounts(t.loc, batch)
        zero, count = (batch[x].expand_as(amount)[measured][:, None] for x in ("zero", "count"))
        points = amount[measured][:, None] * self.ratios(noise[measured])
        loc = t.loc.masked_scatter(measured, zero + points.mean(1, keepdim=True))
        points = torch.where(count.isnan(), points, (points / count).round() * count)
        return Predictive(t._replace(loc=loc), measured, zero + points)

    def stacked(self, paths: Paths) -> tuple[Tensor, Tensor]:
        """The means and the spreads of all paths, with MRPT's first."""
        linear, full = paths.linear, paths.full
        loc = linear.loc.lerp(full.loc, self.trust)
        scale = linear.scale * (full.scale / linear.scale) ** self.spread_trust
        means = torch.cat([loc[:, None], paths.means], 1)
        doubt = (1 + self.short_history / paths.lengths.clamp_min(1)).sqrt()
        return means, torch.cat([scale[:, None], paths.spreads], 1) * doubt[..., None]

    def student_t(self, paths: Paths) -> StudentT:
        means, spreads = self.stacked(paths)
        loc = torch.tensor(self.weights) @ means[:, : len(self.weights)]
        scale = torch.tensor(self.spread_weights) @ spreads[:, : len(self.spread_weights)]
        scale = scale * self.widening * torch.arange(1, loc.shape[1] + 1) ** self.growth
        df = paths.linear.df.lerp(paths.full.df, self.spread_trust)
        return StudentT(loc, scale.clamp_min(MIN_SCALE), df.fill_(self.df) if self.df else df)

    def noisy_amounts(self, loc: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Which steps are noisy amounts, each step's distance above 0, and its relative noise."""
        average = batch["classical"][:, METHODS.index("average")].mean(1, keepdim=True)
        least = MIN_AMOUNT * (average - batch["zero"])
        if self.pooled_count is not None:
            squares = (batch["history"] - average).square()
            error = (squares.nanmean(1) / squares.isfinite().sum(1)).sqrt()[:, None]
            distance = batch["zero"] + self.pooled_count * batch["count"] - average
            reach = MAX_POOLING * error
            average = average + distance.clamp(-reach, reach).nan_to_num()
        average = average * batch["gain"] + batch["offset"]
        amount = (loc.lerp(average, self.steadiness) - batch["zero"]).maximum(least)
        noise = batch["noise"] * batch["gain"] / amount
        # A trend's uncertainty grows large too, but only noise is large from the first step.
        first = batch["noise"][:, :1] * batch["gain"] / amount
        measured = batch["nonnegative"] & (amount > 1e-4) & (noise.minimum(first) > NOISY)
        return measured, amount, noise


def usual_count(batches: Iterable[Batch]) -> float | None:
    """The mean of the series of counts in some batches, in the data's units, if there are any."""
    counts = [((b["history"] - b["zero"]) / b["count"]).nanmean(1) for b in batches]
    mean = torch.cat(counts).nanmean()
    return None if mean.isnan() else float(mean)
