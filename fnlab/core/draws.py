"""torch's random operators as functions of a key.

Each takes the key, and then the arguments of torch's function of the same name. For an in-place
operator such as `normal_`, it returns the values that are to be written.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fnlab.core import random
from fnlab.core.private import modules

Draw = Callable[..., Tensor]


def _cast_like(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device, like.dtype)


def _open_uniform(key: Tensor, like: Tensor) -> Tensor:
    """Uniform draws that are neither 0 nor 1, so that their logarithm is finite and not 0."""
    return random.uniform(key, like.shape).clamp_min(2.0**-25).to(like.device)


def _uniform(key: Tensor, x: Tensor, low: float = 0.0, to: float = 1.0, **named: float) -> Tensor:
    low = named.get("from", low)
    if x.is_complex():
        return torch.view_as_complex(_uniform(key, torch.view_as_real(x), low, to))
    # Rounding to 16 bits must not reach the upper bound.
    unit = _cast_like(random.uniform(key, x.shape), x).clamp_max(1 - torch.finfo(x.dtype).eps / 2)
    return unit if (low, to) == (0, 1) else low + (to - low) * unit


def _fill_normal(key: Tensor, x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    if x.is_complex():
        return (
            mean + torch.view_as_complex(_fill_normal(key, torch.view_as_real(x), 0, std)) / 2**0.5
        )
    noise = random.normal(key, x.shape)
    return _cast_like(noise if (mean, std) == (0, 1) else mean + std * noise, x)


def _normal(key: Tensor, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Any:
    if size is not None:
        return _factory(torch.empty, partial(_fill_normal, mean=mean, std=std))(
            key, size, **options
        )
    # As in torch, no gradient reaches the mean or the standard deviation.
    return (mean + std * _fill_normal(key, mean + std)).detach()


def _log_normal(key: Tensor, x: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return _cast_like((mean + std * random.normal(key, x.shape)).exp(), x)


def _exponential(key: Tensor, x: Tensor, lambd: float = 1.0) -> Tensor:
    return _cast_like(-_open_uniform(key, x).log() / lambd, x).clamp_min(torch.finfo(x.dtype).tiny)


def _cauchy(key: Tensor, x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return _cast_like(median + sigma * (math.pi * (_open_uniform(key, x) - 0.5)).tan(), x)


def _geometric(key: Tensor, x: Tensor, p: float) -> Tensor:
    return _cast_like((_open_uniform(key, x).log() / math.log1p(-p)).ceil(), x)


def _fill_bernoulli(key: Tensor, x: Tensor, p: float | Tensor = 0.5) -> Tensor:
    return _cast_like(random.uniform(key, x.shape).to(x.device) < p, x)


def _bernoulli(key: Tensor, input: Tensor, p: float | Tensor | None = None) -> Tensor:
    return _fill_bernoulli(key, input, input if p is None else p)


def _bounds(given: tuple[Any, ...], named: dict[str, Any], low: str, high: str) -> tuple[Any, Any]:
    """Parse integer bounds. torch takes both or only the upper one, by position or by name."""
    bounds = [*given, *(named.pop(name) for name in (low, high) if name in named)]
    if len(bounds) == 2:
        return bounds[0], bounds[1]
    return 0, bounds[0] if bounds else None


def _integers(key: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    if high is None:  # As in torch, use the range in which the dtype holds every integer.
        if x.is_floating_point():
            high = round(2 / torch.finfo(x.dtype).eps) + 1
        else:
            high = 2 if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max + 1, 2**63 - 1)
    if not isinstance(high, Tensor) and high <= low:
        raise ValueError(f"a random integer needs low < high, got {low} and {high}")
    return _cast_like(random.randint(key, low, high, x.shape), x)


def _random(key: Tensor, x: Tensor, *bounds: int | None, **named: int | None) -> Tensor:
    return _integers(key, x, *_bounds(bounds, named, "from", "to"))


def _randint(key: Tensor, *args: Any, **options: Any) -> Tensor:
    *given, size = (*args, options.pop("size")) if "size" in options else args
    low, high = _bounds(tuple(given), options, "low", "high")
    options["dtype"] = options.get("dtype") or torch.int64
    return _factory(torch.empty, partial(_integers, low=low, high=high))(key, size, **options)


def _randint_like(key: Tensor, input: Tensor, *bounds: Any, **options: Any) -> Tensor:
    low, high = _bounds(bounds, options, "low", "high")
    return _factory(torch.empty_like, partial(_integers, low=low, high=high))(key, input, **options)


def _randperm(key: Tensor, n: int, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return _cast_like(
        random.permutation(key, n), torch.empty(n, dtype=dtype or torch.int64, **options)
    )


def _multinomial(key: Tensor, input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    weights = input.detach().to(torch.promote_types(input.dtype, torch.float32))
    if not replacement or num_samples == 1:
        return (weights / _exponential(key, weights)).topk(num_samples).indices
    totals = weights.cumsum(-1)
    points = (
        _cast_like(random.uniform(key, (*weights.shape[:-1], num_samples)), totals)
        * totals[..., -1:]
    )
    # A point that rounds up to the total belongs to the last category that has any weight.
    return torch.searchsorted(totals, points, right=True).minimum(totals.argmax(-1, keepdim=True))


def _rejection_sample(name: str, key: Tensor, *args: Tensor, **named: Tensor) -> Tensor:
    """Run torch's own sampler on a generator that is seeded from the key."""
    inputs = torch.broadcast_tensors(*args, *(named[x] for x in sorted(named)))
    sample = modules.SAMPLE(name, random.bits(key), [x.detach() for x in inputs])
    if name == "gamma" and inputs[0].requires_grad:
        concentration, constant = inputs[0], inputs[0].detach()
        return sample + (concentration - constant) * modules.gamma_slope(constant, sample)
    return sample


def _factory(empty: Callable[..., Tensor], fill: Draw) -> Draw:
    """Build a function such as `randn`, whose size and options are those of `empty`."""

    def draw(key: Tensor, *args: Any, requires_grad: bool = False, **options: Any) -> Tensor:
        values = fill(key, empty(*args, **options))
        return values.requires_grad_() if requires_grad else values

    return draw


_FILLS: dict[str, Draw] = {
    "uniform": _uniform,
    "log_normal": _log_normal,
    "exponential": _exponential,
    "cauchy": _cauchy,
    "geometric": _geometric,
    "random": _random,
}
DRAWS: dict[str, Draw] = {
    **_FILLS,
    **{f"{name}_": fill for name, fill in _FILLS.items()},
    **{
        operator: partial(_rejection_sample, name)
        for operator, name in modules.SAMPLER_NAMES.items()
    },
    "rand": _factory(torch.empty, _uniform),
    "rand_like": _factory(torch.empty_like, _uniform),
    "randn": _factory(torch.empty, _fill_normal),
    "randn_like": _factory(torch.empty_like, _fill_normal),
    "randint": _randint,
    "randint_like": _randint_like,
    "randperm": _randperm,
    "normal": _normal,
    "normal_": _fill_normal,
    "normal_functional": _fill_normal,
    "bernoulli": _bernoulli,
    "bernoulli_": _fill_bernoulli,
    "multinomial": _multinomial,
}
