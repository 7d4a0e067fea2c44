"""Losses for any model that turns a window into a Student-t for each step."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.methods.forecasting.student_t import StudentT

LEVELS = 10  # The quantile loss uses the levels 0.05, 0.15, ..., 0.95.


def _quantile(forecast: StudentT, y: Tensor) -> Tensor:
    """Twice the mean pinball loss, which tends to the CRPS as the levels grow in number."""
    levels = (torch.arange(LEVELS, device=y.device) + 0.5) / LEVELS
    error = y[..., None] - forecast.smooth_quantiles(levels)
    return 2 * (error * levels + (-error).relu()).mean(-1)


def _mse(forecast: StudentT, y: Tensor) -> Tensor:
    """The squared error. The likelihood adds a gradient but no value, to train the scale too."""
    spread = forecast._replace(loc=forecast.loc.detach()).log_prob(y)
    return (y - forecast.loc).square() + (spread.detach() - spread)


LOSSES: dict[str, Callable[[StudentT, Tensor], Tensor]] = {
    "student_t": lambda forecast, y: -forecast.log_prob(y),
    "quantile": _quantile,
    "mse": _mse,
}


def forecast_loss(apply: Callable[..., StudentT], kind: str = "student_t") -> Callable[..., Any]:
    """Make a loss for any model that predicts a `StudentT` for each future step.

    Args:
        apply: `(params, past, future, key=key) -> StudentT`, whose fields are `[batch, horizon]`.
        kind: `"student_t"` is the negative log-likelihood. `"quantile"` is the pinball loss at ten
            levels, which approximates the CRPS. `"mse"` is the squared error of the mean, and
            trains the scale by the likelihood.

    Returns:
        A `loss_fn` for batches with `past`, `future` and `target`. It skips targets that are NaN.

    Raises:
        ValueError: If `kind` is unknown.

    Example:
        >>> def apply(params, past, future, key):
        ...     return StudentT(torch.zeros(1, 2), torch.ones(1, 2), torch.full((1, 2), 4.0))
        >>> batch = {"past": None, "future": None, "target": torch.tensor([[3.0, torch.nan]])}
        >>> forecast_loss(apply, "mse")(None, batch)
        (tensor(9.), {'weight': tensor(1.)})

    References:
        Salinas et al., "DeepAR: Probabilistic Forecasting with Autoregressive Recurrent Networks",
        2017, arXiv:1704.04110, for training on a predicted distribution's likelihood.
    """
    if kind not in LOSSES:
        raise ValueError(f"the loss must be one of {', '.join(LOSSES)}, got {kind!r}")

    def loss_fn(params: Tree, batch: Mapping[str, Tensor], key: Tensor | None = None) -> Any:
        forecast = apply(params, batch["past"], batch["future"], key=key)
        real = ~batch["target"].isnan()
        losses = LOSSES[kind](forecast, batch["target"].where(real, 0))
        weight = real.sum().float()
        return losses.where(real, 0).sum() / weight.clamp_min(1), {"weight": weight}

    return loss_fn
