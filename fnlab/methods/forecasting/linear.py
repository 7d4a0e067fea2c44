"""A linear forecaster. It is a baseline by itself, and a starting point for a larger model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fnlab.methods.forecasting.history import FLOOR, History, accrued, centred, history
from fnlab.methods.forecasting.student_t import StudentT

PHASES = 3  # A future step's first features are the phases of the day, the week and the year.


@dataclass(frozen=True, kw_only=True)
class WindowShape:
    """The layout of the windows that a forecaster reads.

    A batch has `past`, `[batch, context, 1 + past_covariates + future_covariates]`, and `future`,
    `[batch, horizon, 3 + future_covariates]`, as `fnlab.data.series.Windows` makes them.

    Attributes:
        context: The number of past steps that the model reads.
        horizon: The number of future steps that it predicts.
        season: The number of steps after which the series may repeat, at most `context`.
        past_covariates: The number of covariates that are known only for the past.
        future_covariates: The number that are known ahead of time. They come last in both `past`
            and `future`.
        returns: Whether to read changes, and predict the change from the last value, as suits
            prices. The last future covariate is then the logarithm of a step's usual variance.
    """

    context: int
    horizon: int
    season: int = 1
    past_covariates: int = 0
    future_covariates: int = 0
    returns: bool = False


class Linear(nn.Module):
    """A linear forecaster: `mean = level + weight @ (context - level) + effect @ covariates`.

    The effect of the future covariates is subtracted from the context and added to the forecast. Of
    the past covariates, it reads as many steps as the horizon has. `fit_linear` sets the
    parameters.

    Args:
        shape: The layout of the windows.

    Example:
        >>> model = Linear(WindowShape(context=8, horizon=2))  # Untrained, it predicts the mean.
        >>> model(torch.ones(1, 8, 1), torch.zeros(1, 2, 3)).loc.tolist()
        [[1.0, 1.0]]

    References:
        Zeng et al., "Are Transformers Effective for Time Series Forecasting?", 2022,
        arXiv:2205.13504.
    """

    def __init__(self, shape: WindowShape) -> None:
        super().__init__()
        self.shape, self.lags = shape, min(shape.context, shape.horizon)
        inputs = shape.context + self.lags * shape.past_covariates + 1
        self.weight = nn.Parameter(torch.zeros(shape.horizon, inputs))
        self.effect = nn.Parameter(torch.zeros(max(1, shape.future_covariates)))
        self.log_spread = nn.Parameter(torch.zeros(shape.horizon))
        self.df = nn.Parameter(torch.tensor(5.0))
        self.shrinkage = 0, 1.0  # The simple forecast and the penalty that `fit_linear` chose.

    def forward(self, past: Tensor, future: Tensor) -> StudentT:
        """Predict a Student-t `[batch, horizon]`. `WindowShape` gives the shapes of the inputs."""
        return self.read(history(past, self.shape.returns), past, future)

    def read(self, seen: History, past: Tensor, future: Tensor) -> StudentT:
        """Like `forward`, for a caller that has already computed the `history` of `past`."""
        features, offset = self.design(seen, past, future)
        loc = offset + features @ self.weight.T
        return StudentT(
            loc, self.unit(seen, future) * self.log_spread.exp(), self.df.expand_as(loc)
        )

    def unit(self, seen: History, future: Tensor) -> Tensor:
        """The base of each step's scale, `[batch, horizon]`. A price's grows with the horizon."""
        size = (seen.size + FLOOR).expand(-1, self.shape.horizon)
        return size * (accrued(future) + seen.age).sqrt() if self.shape.returns else size

    def design(self, seen: History, past: Tensor, future: Tensor) -> tuple[Tensor, Tensor]:
        """The regression's features `[batch, inputs]`, and the offset to add to its result."""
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
        return torch.cat([*parts, seen.size], -1), offset  # The size serves as an intercept.
