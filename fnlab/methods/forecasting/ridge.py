"""Fitting the linear forecaster by ridge regression, and a Student-t to any forecast's errors."""

import copy
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fnlab.methods.forecasting.history import History, history
from fnlab.methods.forecasting.linear import Linear, WindowShape
from fnlab.methods.forecasting.student_t import StudentT

type Batches = Sequence[Mapping[str, Tensor]]
type Prepared = Sequence[tuple[History, Mapping[str, Tensor]]]  # Batches with their histories.

PENALTIES = [10 ** (k / 2) for k in range(-10, 7)]  # In units of a feature's sum of squares.
USUAL_SWING = 3.0  # In z-scores.
DEGREES_OF_FREEDOM = (2.5, 3.0, 4.0, 6.0, 10.0, 30.0)


@torch.no_grad()
def fit_linear(shape: WindowShape, train: Batches, validation: Batches) -> Linear:
    """Fit a `Linear` forecaster in closed form, by ridge regression.

    The weights are shrunk towards a simple forecast: the window's mean, its last value, or its last
    season with or without growth. That forecast and the penalty are chosen by the validation error
    together with generalised cross-validation on the training windows.

    Args:
        shape: The layout of the windows.
        train: Batches with `past`, `future` and `target`, in which missing values are NaN.
        validation: Later batches of the same form.

    Returns:
        The fitted model, including the scale and the degrees of freedom of its errors.

    Example:
        >>> wave = torch.arange(200.0).sin().unfold(0, 9, 1)  # Windows of 8 steps and 1 target.
        >>> past, future = wave[:, :8, None], torch.zeros(len(wave), 1, 3)
        >>> batch = {"past": past, "future": future, "target": wave[:, 8:]}
        >>> model = fit_linear(WindowShape(context=8, horizon=1), [batch], [batch])
        >>> torch.allclose(model(past, future).loc, batch["target"], atol=0.01)
        True

    References:
        Golub, Heath and Wahba, "Generalized Cross-Validation as a Method for Choosing a Good Ridge
        Parameter", Technometrics, 1979.
    """
    model = Linear(shape)
    parts = [_prepared(shape, part) for part in (train, validation)]
    inflation = _fit_mean(model, parts)
    units = torch.cat([model.unit(seen, b["future"]) for seen, b in parts[0]])
    spread, df = fit_spread(_errors(model, parts[0]) / units)
    model.log_spread.copy_((inflation * spread).log())
    model.df.fill_(df)
    return model


@torch.no_grad()
def refit_linear(model: Linear, batches: Batches) -> Linear:
    """A copy of a result of `fit_linear`, whose mean is fitted again with the same shrinkage."""
    model = copy.deepcopy(model)
    _fit_mean(model, [_prepared(model.shape, batches)])
    return model


def fit_spread(errors: Tensor) -> tuple[Tensor, float]:
    """Fit a Student-t by maximum likelihood to errors `[windows, horizon]`, which may have NaN.

    The result is a scale for each step, `[horizon]`, and the degrees of freedom.
    """
    errors = errors[:: max(1, errors.numel() // 200_000) | 1]

    def fit_scale(df: float) -> tuple[float, Tensor, float]:
        scale = errors.abs().nanmean(0).clamp_min(1e-3)
        min_scale = 0.1 * scale  # Where most errors are equal, the likeliest scale would be 0.
        for _ in range(12):
            weights = (df + 1) / (df + (errors / scale).square())
            scale = (weights * errors.square()).nanmean(0).sqrt().maximum(min_scale)
        fit = StudentT(errors.new_zeros(()), scale, errors.new_tensor(df)).log_prob(errors)
        return float(fit.nanmean()), scale.where(~scale.isnan(), scale.nan_to_num().max()), df

    return max(map(fit_scale, DEGREES_OF_FREEDOM), key=lambda found: found[0])[1:]


def simple_weights(context: int, horizon: int, season: int) -> Tensor:
    """The weights `[horizon, context]` of a forecast that repeats the last `season` steps."""
    return torch.eye(context)[context - season + torch.arange(horizon) % season]


def _prepared(shape: WindowShape, batches: Batches) -> Prepared:
    return [(history(batch["past"], shape.returns), batch) for batch in batches]


def _fit_mean(model: Linear, parts: Sequence[Prepared]) -> float:
    inflation = _fit_weight(model, parts)
    if model.shape.future_covariates and not model.shape.returns:
        for _ in range(2):  # Each of the two is a least-squares fit once the other is fixed.
            _fit_effect(model, parts[0])
            inflation = _fit_weight(model, parts)
    return inflation


def _errors(model: Linear, part: Prepared) -> Tensor:
    return torch.cat(
        [b["target"] - model.read(seen, b["past"], b["future"]).loc for seen, b in part]
    )


def _fit_weight(model: Linear, parts: Sequence[Prepared]) -> float:
    """Set `model.weight`, and return the factor by which new errors should exceed training errors.

    Generalised cross-validation gives that factor. `parts` are the training and the validation
    windows. Without the second, `model.shrinkage` stays as it is.
    """

    def problem(part: Prepared) -> tuple[Tensor, Tensor]:
        rows = []
        for seen, batch in part:
            x, offset = model.design(seen, batch["past"], batch["future"])
            y = batch["target"] - offset
            weight = 1 if model.shape.returns else _window_weights(seen, y)
            rows.append((x * weight, y * weight))
        return torch.cat([x for x, _ in rows]), torch.cat([y for _, y in rows])

    def product(a: Tensor, b: Tensor) -> Tensor:
        pairs = zip(a.split(2048), b.split(2048), strict=True)
        return sum((p.double().T @ q.double() for p, q in pairs), torch.zeros(()))

    (x, y), *validation = map(problem, parts)
    gram = product(x, x)
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    mean_eigenvalue = float(eigenvalues.mean()) + 1e-12

    def solve(cross: Tensor, prior: Tensor, penalty: float) -> Tensor:
        rotated = (
            eigenvectors.T
            @ (cross - gram @ prior)
            / (eigenvalues[:, None] + penalty * mean_eigenvalue)
        )
        return (prior + eigenvectors @ rotated).float()

    priors = _priors(model)
    if (missing := y.isnan()).any():  # Expectation maximisation: a fit fills the gaps for the next.
        y = y.where(~missing, x @ priors[-1].float())
        for _ in range(2 + int(12 * missing.float().mean())):
            y = y.where(~missing, x @ solve(product(x, y), priors[-1], 0.01))
    cross = product(x, y)
    if not validation:
        model.weight.copy_(solve(cross, priors[model.shrinkage[0]], model.shrinkage[1]).T)
        return 1.0
    subsample = slice(None, None, 1 + len(x) // 2048)
    checks = [*validation, (x[subsample].clone(), y.where(~missing, torch.nan)[subsample])]
    count = float((~missing).sum()) / y.shape[1]

    def candidate(prior: int, penalty: float) -> tuple[float, float, int, float]:
        # A short validation split favours some fit by luck, so the training error counts too.
        effective_params = float((eigenvalues / (eigenvalues + penalty * mean_eigenvalue)).sum())
        weight, inflation = (
            solve(cross, priors[prior], penalty),
            1 / max(1e-3, 1 - effective_params / count),
        )
        errors = (float((b - a @ weight).square().nanmean()) + 1e-10 for a, b in checks)
        # The higher power favours stronger shrinkage, as a price is presumed to be a random walk.
        power = 6 if model.shape.returns else 2
        return math.prod(errors) * inflation**power, inflation, prior, penalty

    fits = (candidate(prior, penalty) for prior in range(len(priors)) for penalty in PENALTIES)
    _, inflation, prior, penalty = min(fits, key=lambda fit: fit[0])
    model.shrinkage = prior, penalty
    model.weight.copy_(solve(cross, priors[prior], penalty).T)
    return inflation


def _window_weights(seen: History, y: Tensor) -> Tensor:
    """Less than 1 for a window that swings far more than usual, or that begins before its series.

    Such windows would otherwise decide the weights that all series share.
    """
    swing = y.square().nanmean(1, keepdim=True).nan_to_num().sqrt().maximum(seen.size)
    begun = (seen.seen.cumsum(1) > 0).float().mean(1, keepdim=True)
    return (USUAL_SWING / swing).clamp_max(1) * torch.where(begun < 0.95, begun**2 / 2, 1)


def _priors(model: Linear) -> list[Tensor]:
    """The weights `[inputs, horizon]` of the simple forecasts that the ridge shrinks towards.

    They predict the level, the last season with or without its growth, and the last value.
    """
    context, horizon, season = model.shape.context, model.shape.horizon, model.shape.season
    priors = [torch.zeros(horizon, context)]
    if 1 < season < context and not model.shape.returns:
        repeated, growth = simple_weights(context, horizon, season), torch.zeros(context)
        growth[-1], growth[-1 - season] = 1, -1
        priors += [repeated, repeated + (torch.arange(horizon)[:, None] // season + 1) * growth]
    if not model.shape.returns:
        priors.append(simple_weights(context, horizon, 1))
    extra = model.weight.shape[1] - context
    return [torch.nn.functional.pad(prior, (0, extra)).T.double() for prior in priors]


def _fit_effect(model: Linear, train: Prepared) -> None:
    """Set `model.effect` by least squares. The errors are linear in the effect."""
    part, errors = train[:4], []
    for effect in torch.cat([torch.zeros(1, len(model.effect)), torch.eye(len(model.effect))]):
        model.effect.copy_(effect)
        errors.append(_errors(model, part).nan_to_num().flatten().double())
    x = errors[0][:, None] - torch.stack(errors[1:], 1)
    gram = x.T @ x + 1e-3 * len(x) * torch.eye(x.shape[1])
    model.effect.copy_(torch.linalg.solve(gram, x.T @ errors[0]))
