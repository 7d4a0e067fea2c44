"""A linear forecaster: a baseline by itself, and a path that a larger model can start from."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fnlab.methods.forecasting.history import FLOOR, History, accrued, centred, history
from fnlab.methods.forecasting.student_t import StudentT

PHASES = 3  # The first features of a step to come: the time of day, of the week and of the year.


@dataclass(frozen=True, kw_only=True)
class WindowShape:
    context: int
    horizon: int
    season: int = 1
    """Steps after which the series may repeat, at most the context."""
    past_covariates: int = 0
    future_covariates: int = 0
    """These come last in `past`, and after the phases in `future`."""
    returns: bool = False
    """Read changes, and forecast the change from the last value. The last known covariate is then
    the log of a step's usual variance."""


class Linear(nn.Module):
    """`mean = level + weight @ (context - level) + effect @ covariates`.

    Known covariates have their effect taken out of the context and added to the forecast. Past
    ones are read for as many steps as the horizon has. `fit_linear` sets the parameters.
    """

    def __init__(self, shape: WindowShape) -> None:
        super().__init__()
        self.shape, self.lags = shape, min(shape.context, shape.horizon)
        inputs = shape.context + self.lags * shape.past_covariates + 1
        self.weight = nn.Parameter(torch.zeros(shape.horizon, inputs))
        self.effect = nn.Parameter(torch.zeros(max(1, shape.future_covariates)))
        self.log_spread = nn.Parameter(torch.zeros(shape.horizon))
        self.df = nn.Parameter(torch.tensor(5.0))

    def forward(self, past: Tensor, future: Tensor) -> StudentT:
        return self.read(history(past, self.shape.returns), past, future)

    def read(self, seen: History, past: Tensor, future: Tensor) -> StudentT:
        features, offset = self.design(seen, past, future)
        loc = offset + features @ self.weight.T
        return StudentT(
            loc, self.unit(seen, future) * self.log_spread.exp(), self.df.expand_as(loc)
        )

    def unit(self, seen: History, future: Tensor) -> Tensor:
        """What each step's spread is a multiple of. A price's grows as a random walk's does."""
        size = (seen.size + FLOOR).expand(-1, self.shape.horizon)
        return size * (accrued(future) + seen.age).sqrt() if self.shape.returns else size

    def design(self, seen: History, past: Tensor, future: Tensor) -> tuple[Tensor, Tensor]:
        """The regression's features `[batch, inputs]`, and what is added to its result."""
        shape, offset = self.shape, seen.level
        context = seen.changes if shape.returns else seen.filled - seen.level
        if shape.future_covariates and not shape.returns:
            known = past[..., -shape.future_covariates :]
            context = context - (centred(known, known) * self.effect).sum(-1) * seen.seen
            offset = offset + (centred(future[..., PHASES:], known) * self.effect).sum(-1)
        parts = [context]
        if shape.past_covariates:
            others = past[..., 1 : 1 + shape.past_covariates]
            parts.append(centred(others[:, -self.lags :], others).flatten(1))
        return torch.cat([*parts, seen.size], -1), offset  # The size carries a steady drift.
