"""Learning rates as functions of the number of updates made so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fnlab.optim.base import require


@dataclass(frozen=True)
class Schedule:
    """`formula(count, **values)`. An optimizer keeps `values` in its state, as tensors."""

    formula: Callable[..., Tensor]
    values: dict[str, float | Tensor]

    def __call__(self, count: int | Tensor) -> Tensor:
        values = {name: torch.as_tensor(value) for name, value in self.values.items()}
        return self.formula(torch.as_tensor(count), **values)


Rate = float | Tensor | Callable[[Tensor], Tensor | float]


def as_schedule(rate: Rate) -> Schedule:
    if isinstance(rate, Schedule):
        return rate
    if callable(rate):
        return Schedule(lambda count: torch.as_tensor(rate(count), device=count.device), {})
    _check_rate("the learning rate", rate)
    return Schedule(lambda count, peak: peak, {"peak": rate})


def warmup_cosine(peak: float, warmup_steps: int, total_steps: int, floor: float = 0.0) -> Schedule:
    """Up a line to `peak`, then down half a cosine to `floor` at `total_steps`.

    The first update has the rate `peak / warmup_steps`, where optax's has none.

    >>> warmup_cosine(1.0, 2, 6, floor=0.2)(torch.arange(7))
    tensor([0.5000, 1.0000, 1.0000, 0.8828, 0.6000, 0.3172, 0.2000])
    """

    def formula(
        count: Tensor, peak: Tensor, warmup: Tensor, total: Tensor, floor: Tensor
    ) -> Tensor:
        done = ((count - warmup) / (total - warmup).clamp_min(1)).clamp(0, 1)
        decayed = floor + (peak - floor) * (1 + (math.pi * done).cos()) / 2
        return torch.where(count < warmup, peak * _risen(count, warmup), decayed)

    return Schedule(formula, _values(peak, warmup_steps, total_steps, floor))


def warmup_constant_decay(
    peak: float, warmup_steps: int, total_steps: int, decay_steps: int, floor: float = 0.0
) -> Schedule:
    """Up a line to `peak`, level, then down a line to `floor` over the last `decay_steps`.

    >>> warmup_constant_decay(1.0, 2, 6, 2)(torch.arange(7))
    tensor([0.5000, 1.0000, 1.0000, 1.0000, 1.0000, 0.5000, 0.0000])
    """

    def formula(
        count: Tensor, peak: Tensor, warmup: Tensor, total: Tensor, floor: Tensor, decay: Tensor
    ) -> Tensor:
        left = ((total - count) / decay.clamp_min(1)).clamp(0, 1)
        return torch.minimum(peak * _risen(count, warmup), floor + (peak - floor) * left)

    require(decay_steps >= 0, "decay_steps", "at least 0", decay_steps)
    values = _values(peak, warmup_steps, total_steps, floor)
    return Schedule(formula, values | {"decay": decay_steps})


def _risen(count: Tensor, warmup: Tensor) -> Tensor:
    return (count + 1) / warmup.clamp_min(1)


def _values(peak: float, warmup: int, total: int, floor: float) -> dict[str, float | Tensor]:
    _check_rate("the peak rate", peak)
    _check_rate("the floor", floor)
    require(warmup >= 0, "warmup_steps", "at least 0", warmup)
    require(total >= 1, "total_steps", "at least 1", total)
    return {"peak": peak, "warmup": warmup, "total": total, "floor": floor}


def _check_rate(name: str, rate: float | Tensor) -> None:
    require((rate >= 0) & (rate < math.inf), name, "finite and at least 0", rate)
