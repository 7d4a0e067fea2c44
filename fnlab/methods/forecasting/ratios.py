"""A distribution for counts and other noisy amounts, which is measured and not assumed.

A Student-t is symmetric, so it suits an amount only while its noise is small beside its mean.
Beyond that, the ratios of past values to their forecasts give the shape: zeros, skew and all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnlab.methods.forecasting.student_t import StudentT

POINTS = 200  # A histogram is kept as this many equally likely values.
MAX_GROUPS = 8


@dataclass(frozen=True)
class Ratios:
    """Histograms of `value / forecast`, for groups of forecasts with similar relative noise.

    Attributes:
        edges: The relative noise at which each group after the first begins.
        points: `[groups][POINTS]`, the mean ratio in each of equally likely slices.
    """

    edges: list[float]
    points: list[list[float]]

    @classmethod
    def fit(cls, values: np.ndarray, means: np.ndarray, noise: np.ndarray, least: int) -> Ratios:
        """Measure them, with at least `least` values in a group unless there is only one.

        A ratio counts in proportion to its forecast, so the forecasts' total comes out right.
        """
        count = int(np.clip(len(values) // least, 1, MAX_GROUPS))
        groups, points = np.array_split(noise.argsort(stable=True), count), []
        for group in groups:
            order = group[np.argsort(values[group] / means[group])]
            weights, totals = (np.append(0, x[order].cumsum(dtype=float)) for x in (means, values))
            ends = np.linspace(0, weights[-1], POINTS + 1)
            ratios = np.diff(np.interp(ends, weights, totals)) / np.diff(ends)
            points.append(np.sort(ratios).round(5).tolist())
        return cls([float(noise[group[0]]) for group in groups[1:]], points)

    def __call__(self, noise: Tensor) -> Tensor:
        """The points for each of some forecasts, `[len(noise), POINTS]`."""
        return torch.tensor(self.points)[torch.bucketize(noise, torch.tensor(self.edges))]


class Predictive(NamedTuple):
    """A forecast of `[batch, horizon]` steps: a Student-t, but a histogram where `measured`.

    Attributes:
        t: The Student-t. Its `loc` is the mean of every step, measured or not.
        measured: Which steps have a histogram.
        points: `[measured.sum(), POINTS]`, their equally likely values in rising order.
    """

    t: StudentT
    measured: Tensor
    points: Tensor

    @classmethod
    def of(cls, t: StudentT) -> Predictive:
        """A forecast that is a Student-t at every step."""
        return cls(t, torch.zeros(t.loc.shape, dtype=torch.bool), torch.zeros(0, POINTS))

    def quantiles(self, levels: list[float]) -> Tensor:
        """The quantiles, as float64 `[batch, horizon, len(levels)]`."""
        found = self.t.quantiles(levels)
        # Between two points, take the outer one, so that an interval holds at least its share.
        positions = np.round(np.array(levels) * POINTS, 6)
        places = np.where(positions > POINTS / 2, np.floor(positions), np.ceil(positions) - 1)
        found[self.measured] = self.points[:, places.astype(int).clip(0, POINTS - 1)].double()
        return found

    def scores(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The CRPS of each step, and the rank of `y` in its distribution, from 0 to 1.

        A value that ties with some points gets a rank drawn evenly among theirs, so the ranks of a
        correct forecast are uniform for counts too.
        """
        ranks = self.t.cdf(y)
        crps = self.t.crps(y, ranks)
        errors = self.points - y[self.measured][:, None]
        levels = (torch.arange(POINTS) + 0.5) / POINTS
        crps[self.measured] = 2 * (errors.relu() - errors * levels).mean(1).double()
        below, tied = (errors < -1e-5).sum(1), (errors.abs() <= 1e-5).sum(1)
        draws = torch.from_numpy(np.random.default_rng(0).random(len(errors)))
        ranks[self.measured] = (below + draws * tied) / POINTS
        return crps, ranks
