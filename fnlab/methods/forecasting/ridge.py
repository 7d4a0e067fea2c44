"""Fit the linear forecaster in closed form, and the spread of any forecast."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fnlab.methods.forecasting.history import History, history
from fnlab.methods.forecasting.linear import Linear, WindowShape
from fnlab.methods.forecasting.student_t import StudentT

Batches = Sequence[Mapping[str, Tensor]]

PENALTIES = [10 ** (k / 2) for k in range(-10, 7)]  # In units of a feature's sum of squares.
DEGREES = (2.5, 3.0, 4.0, 6.0, 10.0, 30.0)


@torch.no_grad()
def fit_linear(shape: WindowShape, train: Batches, validation: Batches) -> Linear:
    """Ridge regression on `train`. `validation` helps choose the penalty, and which of a few simple
    forecasts it shrinks towards."""
    model = Linear(shape)
    parts = [[(history(b["past"], shape.returns), b) for b in part] for part in (train, validation)]
    optimism = _fit_weight(model, parts)
    if shape.future_covariates and not shape.returns:
        for _ in range(2):  # Each of the two is a least-squares fit once the other is fixed.
            _fit_effect(model, parts[0])
            optimism = _fit_weight(model, parts)
    units = torch.cat([model.unit(seen, b["future"]) for seen, b in parts[0]])
    spread, df = fit_spread(_errors(model, parts[0]) / units)
    model.log_spread.copy_((optimism * spread).log())
    model.df.fill_(df)
    return model


def fit_spread(errors: Tensor) -> tuple[Tensor, float]:
    """The scale for each step and the degrees of freedom of the likeliest Student-t, given errors
    `[windows, horizon]` with NaN where there is none."""
    errors = errors[:: max(1, errors.numel() // 200_000) | 1]

    def likeliest(df: float) -> tuple[float, Tensor, float]:
        scale = errors.abs().nanmean(0).clamp_min(1e-3)
        least = 0.1 * scale  # Where most errors are equal, the likeliest scale would be 0.
        for _ in range(12):
            weights = (df + 1) / (df + (errors / scale).square())
            scale = (weights * errors.square()).nanmean(0).sqrt().maximum(least)
        fit = StudentT(errors.new_zeros(()), scale, errors.new_tensor(df)).log_prob(errors)
        return float(fit.nanmean()), scale.where(~scale.isnan(), scale.nan_to_num().max()), df

    return max(map(likeliest, DEGREES), key=lambda found: found[0])[1:]


def simple_weights(context: int, horizon: int, season: int) -> Tensor:
    """`[horizon, context]`, which repeat the last `season` steps."""
    return torch.eye(context)[context - season + torch.arange(horizon) % season]


Prepared = Sequence[tuple[History, Mapping[str, Tensor]]]


def _errors(model: Linear, part: Prepared) -> Tensor:
    return torch.cat(
        [b["target"] - model.read(seen, b["past"], b["future"]).loc for seen, b in part]
    )


def _fit_weight(model: Linear, parts: Sequence[Prepared]) -> float:
    """Gives the factor by which new errors should exceed those of training, as generalised
    cross-validation has it."""

    def problem(part: Prepared) -> tuple[Tensor, Tensor]:
        designs = [(*model.design(seen, b["past"], b["future"]), b["target"]) for seen, b in part]
        return torch.cat([x for x, _, _ in designs]), torch.cat([y - at for _, at, y in designs])

    def product(a: Tensor, b: Tensor) -> Tensor:
        pairs = zip(a.split(2048), b.split(2048), strict=True)
        return sum((p.double().T @ q.double() for p, q in pairs), torch.zeros(()))

    (x, y), (x_val, y_val) = map(problem, parts)
    gram = product(x, x)
    values, vectors = torch.linalg.eigh(gram)
    usual = float(values.mean()) + 1e-12

    def solved(cross: Tensor, prior: Tensor, penalty: float) -> Tensor:
        turned = vectors.T @ (cross - gram @ prior) / (values[:, None] + penalty * usual)
        return (prior + vectors @ turned).float()

    priors = _priors(model)
    if (missing := y.isnan()).any():  # Expectation maximisation: a fit fills the gaps for the next.
        y = y.where(~missing, x @ priors[-1].float())
        for _ in range(2 + int(12 * missing.float().mean())):
            y = y.where(~missing, x @ solved(product(x, y), priors[-1], 0.01))
    cross = product(x, y)
    some = slice(None, None, 1 + len(x) // 2048)
    checks = [(x_val, y_val), (x[some].clone(), y.where(~missing, torch.nan)[some])]
    count = float((~missing).sum()) / y.shape[1]

    def judged(prior: Tensor, penalty: float) -> tuple[float, Tensor, float]:
        # A short validation split favours some fit by luck, so the training rows have a say too.
        freedom = float((values / (values + penalty * usual)).sum())
        weight, optimism = solved(cross, prior, penalty), 1 / max(1e-3, 1 - freedom / count)
        errors = (float((b - a @ weight).square().nanmean()) + 1e-10 for a, b in checks)
        caution = 6 if model.shape.returns else 2  # A price is presumed to be a random walk.
        return math.prod(errors) * optimism**caution, weight, optimism

    fits = (judged(prior, penalty) for prior in priors for penalty in PENALTIES)
    _, weight, optimism = min(fits, key=lambda fit: fit[0])
    model.weight.copy_(weight.T)
    return optimism


def _priors(model: Linear) -> list[Tensor]:
    """`[inputs, horizon]`: the level, the last season, that with its growth, the last value."""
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
    part, errors = train[:4], []
    for effect in torch.cat([torch.zeros(1, len(model.effect)), torch.eye(len(model.effect))]):
        model.effect.copy_(effect)
        errors.append(_errors(model, part).nan_to_num().flatten().double())
    x = errors[0][:, None] - torch.stack(errors[1:], 1)
    gram = x.T @ x + 1e-3 * len(x) * torch.eye(x.shape[1])
    model.effect.copy_(torch.linalg.solve(gram, x.T @ errors[0]))
