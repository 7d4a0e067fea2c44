"""How a run's forecasts become one distribution. `validation.py` chooses these numbers."""

from collections.abc import Callable, Mapping, Sequence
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
    df: float | None = None
    """The degrees of freedom, in place of MRPT's."""
    ratios: Ratios | None = None
    """The histograms of noisy amounts, if they beat the Student-t."""
    steadiness: float = 0.0
    """How far a noisy amount's mean moves towards the window's average."""

    @classmethod
    def restored(cls, values: Mapping[str, Any]) -> Calibration:
        """From JSON, which may lack some fields and have others."""
        given = {field.name: values[field.name] for field in fields(cls) if field.name in values}
        ratios = Ratios(**values["ratios"]) if values.get("ratios") else None
        return replace(cls(**given), ratios=ratios)

    def __call__(self, paths: Paths, batch: Batch) -> Predictive:
        t = self.student_t(paths)
        if self.ratios is None:
            return Predictive.of(t)
        return with_histograms(t, batch, self.ratios, self.steadiness)

    def stacked(self, paths: Paths) -> tuple[Tensor, Tensor]:
        """The means and the spreads of all paths, with MRPT's first."""
        linear, full = paths.linear, paths.full
        loc = linear.loc.lerp(full.loc, self.trust)
        scale = linear.scale * (full.scale / linear.scale) ** self.spread_trust
        means = torch.cat([loc[:, None], paths.means], 1)
        return means, torch.cat([scale[:, None], paths.spreads], 1)

    def student_t(self, paths: Paths) -> StudentT:
        means, spreads = self.stacked(paths)
        loc = torch.tensor(self.weights) @ means[:, : len(self.weights)]
        scale = torch.tensor(self.spread_weights) @ spreads[:, : len(self.spread_weights)]
        scale = scale * self.widening * torch.arange(1, loc.shape[1] + 1) ** self.growth
        df = paths.linear.df.lerp(paths.full.df, self.spread_trust)
        return StudentT(loc, scale.clamp_min(MIN_SCALE), df.fill_(self.df) if self.df else df)


def noisy_amounts(loc: Tensor, batch: Batch, steadiness: float) -> tuple[Tensor, Tensor, Tensor]:
    """Which steps are noisy amounts, each step's distance above 0, and its relative noise."""
    average = batch["classical"][:, METHODS.index("average")].mean(1, keepdim=True)
    least = MIN_AMOUNT * (average - batch["zero"])
    average = average * batch["gain"] + batch["offset"]
    amount = (loc.lerp(average, steadiness) - batch["zero"]).maximum(least)
    noise = batch["noise"] * batch["gain"] / amount
    # A trend's uncertainty grows large in time too, but only noise is large from the first step.
    first = batch["noise"][:, :1] * batch["gain"] / amount
    measured = batch["nonnegative"] & (amount > 1e-4) & (noise.minimum(first) > NOISY)
    return measured, amount, noise


def with_histograms(t: StudentT, batch: Batch, ratios: Ratios, steadiness: float) -> Predictive:
    """The forecast with a histogram, and that histogram's mean, for each noisy amount."""
    measured, amount, noise = noisy_amounts(t.loc, batch, steadiness)
    zero, count = (batch[name].expand_as(amount)[measured][:, None] for name in ("zero", "count"))
    points = amount[measured][:, None] * ratios(noise[measured])
    loc = t.loc.masked_scatter(measured, zero + points.mean(1, keepdim=True))
    points = torch.where(count.isnan(), points, (points / count).round() * count)
    return Predictive(t._replace(loc=loc), measured, zero + points)
