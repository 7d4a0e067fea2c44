"""Learning rates as functions of the number of updates made so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fnlab.core.ranges import require_at_least


@dataclass(frozen=True)
class Schedule:
    """A learning rate schedule whose numbers an optimizer keeps in its state.

    Any function of the count can serve as a schedule, but its numbers are compiled into the step.
    Those of a `Schedule` are tensors, so members of a sweep that differ in them share one step.

    Attributes:
        formula: `formula(count, **values)` returns the rate. All its arguments are tensors.
        values: The numbers that the formula reads.

    Example:
        >>> inverse = Schedule(lambda count, peak: peak / (1 + count), {"peak": 0.5})
        >>> inverse(4)
        tensor(0.1000)
    """

    formula: Callable[..., Tensor]
    values: dict[str, float | Tensor]

    def __call__(self, count: int | Tensor) -> Tensor:
        """Return the rate of the update that follows `count` earlier ones, elementwise."""
        values = {name: torch.as_tensor(value) for name, value in self.values.items()}
        return self.formula(torch.as_tensor(count), **values)


# A learning rate: a number, a `Schedule`, or any function of the update count.
Rate = float | Tensor | Callable[[Tensor], Tensor | float]


def as_schedule(rate: Rate) -> Schedule:
    """Convert any kind of learning rate to a `Schedule`."""
    if isinstance(rate, Schedule):
        return rate
    if callable(rate):
        return Schedule(lambda count: torch.as_tensor(rate(count), device=count.device), {})
    require_at_least(0, lr=rate)
    return Schedule(lambda count, peak: peak, {"peak": rate})


def warmup_cosine(peak: float, warmup_steps: int, total_steps: int, floor: float = 0.0) -> Schedule:
    """A linear warm-up to `peak`, and then half a cosine down to `floor`.

    ```text
    lr(t) = peak * (t + 1) / warmup_steps                          while t < warmup_steps
    lr(t) = floor + (peak - floor) * (1 + cos(pi * done)) / 2      afterwards
    ```

    `done` goes from 0 at `warmup_steps` to 1 at `total_steps`. The first update has the rate
    `peak / warmup_steps`, whereas a warm-up from 0 in optax gives it a rate of 0.

    Args:
        peak: The highest rate.
        warmup_steps: The number of updates over which the rate rises.
        total_steps: The count at which the rate reaches `floor`, the warm-up included.
        floor: The final rate.

    Returns:
        A schedule, to pass as an optimizer's `lr`.

    Example:
        >>> warmup_cosine(1.0, 2, 6, floor=0.2)(torch.arange(7))
        tensor([0.5000, 1.0000, 1.0000, 0.8828, 0.6000, 0.3172, 0.2000])

    References:
        Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.
    """

    def formula(
        count: Tensor, peak: Tensor, warmup: Tensor, total: Tensor, floor: Tensor
    ) -> Tensor:
        done = ((count - warmup) / (total - warmup).clamp_min(1)).clamp(0, 1)
        decayed = floor + (peak - floor) * (1 + (math.pi * done).cos()) / 2
        return torch.where(count < warmup, peak * _warmup_fraction(count, warmup), decayed)

    return Schedule(formula, _checked_values(peak, warmup_steps, total_steps, floor))


def warmup_constant_decay(
    peak: float, warmup_steps: int, total_steps: int, decay_steps: int, floor: float = 0.0
) -> Schedule:
    """A linear warm-up to `peak`, a constant rate, and then a linear decay to `floor`.

    This is also known as the warmup-stable-decay or trapezoidal schedule. Where the warm-up and
    the decay overlap, the lower of the two rates applies.

    Args:
        peak: The highest rate.
        warmup_steps: The number of updates over which the rate rises.
        total_steps: The count at which the rate reaches `floor`, the warm-up included.
        decay_steps: The number of updates, at the end, over which the rate falls.
        floor: The final rate.

    Returns:
        A schedule, to pass as an optimizer's `lr`.

    Example:
        >>> warmup_constant_decay(1.0, 2, 6, 2)(torch.arange(7))
        tensor([0.5000, 1.0000, 1.0000, 1.0000, 1.0000, 0.5000, 0.0000])

    References:
        Hägele et al., "Scaling Laws and Compute-Optimal Training Beyond Fixed Training
        Durations", 2024.
    """

    def formula(
        count: Tensor, peak: Tensor, warmup: Tensor, total: Tensor, floor: Tensor, decay: Tensor
    ) -> Tensor:
        left = ((total - count) / decay.clamp_min(1)).clamp(0, 1)
        return torch.minimum(peak * _warmup_fraction(count, warmup), floor + (peak - floor) * left)

    require_at_least(0, decay_steps=decay_steps)
    values = _checked_values(peak, warmup_steps, total_steps, floor)
    return Schedule(formula, values | {"decay": decay_steps})


def _warmup_fraction(count: Tensor, warmup: Tensor) -> Tensor:
    return (count + 1) / warmup.clamp_min(1)


def _checked_values(
    peak: float, warmup: int, total: int, floor: float
) -> dict[str, float | Tensor]:
    require_at_least(0, peak=peak, floor=floor, warmup_steps=warmup)
    require_at_least(1, total_steps=total)
    return {"peak": peak, "warmup": warmup, "total": total, "floor": floor}
