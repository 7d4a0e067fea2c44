"""Weights for a blend of forecasts, from their errors on held-out windows."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

# The weights of `paths.NAMES` before any evidence, by the length of the context, which follows that
# of the series. The combiner needs some history to beat the classical methods, and MRPT needs much.
MEAN_PRIORS = {
    10: (0.03, 0.45, 0.2, 0.12, 0.2, 0.0),
    24: (0.04, 0.72, 0.07, 0.08, 0.09, 0.0),
    128: (0.1, 0.66, 0.07, 0.08, 0.09, 0.0),
    512: (0.78, 0.1, 0.1, 0.02, 0.0, 0.0),
}
SPREAD_PRIOR = (0.25, 0.5, 0.25)
# Moving the weights by a distance of 1 must lower the error by this fraction, plus a larger
# fraction that is divided by the number of independent windows.
PENALTY, SMALL_SAMPLE_PENALTY = 0.25, 1.0


def mean_weights(errors: Tensor, context: int, independent_windows: float) -> list[float]:
    """The weights with the least root mean squared error in a typical window.

    `errors` is `[windows, paths, horizon]`, with NaN for a missing target. Each window's error is
    divided by that of its paths, so a few hard windows do not decide for all.
    """
    errors = errors.nan_to_num().double()
    products = errors @ errors.mT
    sizes = products.diagonal(0, 1, 2).median(1).values
    products /= (sizes + 0.3 * sizes.median() + 1e-12)[:, None, None]

    def loss(weights: Tensor) -> Tensor:
        return ((products @ weights @ weights).relu() + 1e-8).sqrt().mean().log()

    columns = zip(*MEAN_PRIORS.values(), strict=True)
    prior = [float(np.interp(context, list(MEAN_PRIORS), column)) for column in columns]
    return _minimise(loss, prior, independent_windows)


def spread_weights(errors: Tensor, spreads: Tensor, independent_windows: float) -> list[float]:
    """The weights of spreads `[windows, paths, horizon]`, by the likelihood of a Student-t."""
    real = ~errors.isnan()
    stride = max(1, int(real.sum()) // 50_000) | 1
    errors, spreads = errors[real][::stride].double(), spreads.mT[real][::stride].double()

    def loss(weights: Tensor) -> Tensor:
        scale = spreads @ weights + 1e-9
        return (scale.log() + 3 * ((errors / scale).square() / 5).log1p()).mean()

    return _minimise(loss, SPREAD_PRIOR, independent_windows)


def _minimise(
    loss: Callable[[Tensor], Tensor], prior: Sequence[float], independent_windows: float
) -> list[float]:
    """Minimise over weights that are at least 0 and sum to 1, with a pull towards `prior`."""
    penalty = PENALTY + SMALL_SAMPLE_PENALTY / max(1, independent_windows)
    centre = torch.tensor(prior, dtype=torch.float64)

    @torch.enable_grad()
    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(weights, requires_grad=True)
        value = loss(point) + penalty * (point - centre).square().sum()
        return value.item(), torch.autograd.grad(value, point)[0].numpy()

    found = optimize.minimize(
        objective,
        prior,
        jac=True,
        tol=1e-5,
        method="SLSQP",
        bounds=[(0, 1)] * len(prior),
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
    )
    # If one path is exact, the loss has a cusp there, which a gradient only comes near.
    best = np.where(found.x > 1e-6, found.x, 0)
    candidates = [np.array(prior), best / best.sum(), *np.eye(len(prior))]
    return min(candidates, key=lambda weights: objective(weights)[0]).tolist()
