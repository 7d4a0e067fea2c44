"""Flow matching for any velocity model, on the straight path from data (t = 0) to noise (t = 1).

`velocity(params, x, t, condition, key=None)` predicts `noise - data` at
`x = (1 - t) * data + t * noise`. A condition is a tree of tensors with a leading batch axis, and
zeros mean no condition. It may be an `apply`. With a model state it is also given `state=`, and
returns `(velocity, new state)`.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fnlab.core import random, tree
from fnlab.core.knobs import knob
from fnlab.core.tree import Tree
from fnlab.methods.calling import call_model

Velocity = Callable[..., Any]

SAMPLERS = ("euler", "midpoint", "heun")


def flow_matching_loss(
    velocity: Velocity,
    *,
    times: str = "logit_normal",
    shift: float = 1.0,
    condition_dropout: float = 0.1,
) -> Callable[..., Any]:
    """A `loss_fn` for batches `{"x": data, "condition": tree}`: the velocity's mean squared error.

    It suits `make_step` with or without `model_state`.

    Args:
        times: `"logit_normal"` or `"uniform"`.
        shift: Above 1, more of the times are noisy ones, as larger pictures need.
        condition_dropout: The share of conditions set to zeros, which guidance relies on.
    """
    if times not in ("logit_normal", "uniform"):
        raise ValueError(f"times must be logit_normal or uniform, got {times!r}")
    if not (shift > 0 and 0 <= condition_dropout <= 1):
        raise ValueError("the time shift must be above 0, and the dropout between 0 and 1")

    def loss_fn(params: Tree, batch: Tree, key: Tensor, state: Tree = None) -> Any:
        data, count = batch["x"], len(batch["x"])
        time_key, noise_key, drop_key, model_key = random.split(key, 4)
        uniform = times == "uniform"
        t = random.uniform(time_key, (count,)) if uniform else random.normal(time_key, (count,))
        t = shift_times(t if uniform else t.sigmoid(), knob("time_shift", shift))
        target = random.normal(noise_key, data.shape) - data
        kept = ~random.bernoulli(drop_key, knob("condition_dropout", condition_dropout), (count,))
        condition = tree.map(lambda c: c * _spread(kept, c), batch.get("condition"))
        noisy = data + _spread(t, data) * target
        predicted, new = call_model(
            velocity, params, noisy, t, condition, key=model_key, state=state
        )
        loss = (predicted - target).square().mean()
        return (loss, {}) if state is None else (loss, {}, new)

    return loss_fn


def shift_times(t: Tensor, shift: float) -> Tensor:
    """`shift * t / (1 + (shift - 1) * t)`, which keeps 0 and 1."""
    return shift * t / (1 + (shift - 1) * t)


def flow_sample(
    velocity: Velocity,
    params: Tree,
    noise: Tensor,
    condition: Tree = None,
    *,
    steps: int = 20,
    sampler: str = "euler",
    guidance: float = 1.0,
    guide_below: float = 1.0,
    shift: float = 1.0,
    state: Tree = None,
) -> Tensor:
    """Follow the velocity from `noise` to data. Pass `jit(velocity)` to compile the loop's body.

    The guided velocity is `free + guidance * (conditional - free)`, so 1 is no guidance. It is used
    at times up to `guide_below`: guiding the noisiest ones costs more variety than it gains.
    Midpoint and Heun call the model twice a step. Their last step is Euler's, as diffusers' Heun's
    is, since that lands on the model's own clean estimate and leaves no speckle. `state` is the
    model state that training ended with, if there is one.
    """
    if sampler not in SAMPLERS:
        raise ValueError(f"the sampler must be one of {', '.join(SAMPLERS)}, got {sampler!r}")
    if steps < 1:
        raise ValueError(f"sampling needs at least 1 step, got {steps}")
    both = tree.map(lambda c: torch.cat([c, torch.zeros_like(c)]), condition)

    def predict(x: Tensor, t: float, condition: Tree) -> Tensor:
        return call_model(velocity, params, x, x.new_full((len(x),), t), condition, state=state)[0]

    def slope(x: Tensor, t: float) -> Tensor:
        if guidance == 1 or condition is None or t > guide_below:
            return predict(x, t, condition)
        given, free = predict(torch.cat([x, x]), t, both).chunk(2)
        return free + guidance * (given - free)

    x = noise
    grid = shift_times(torch.linspace(1, 0, steps + 1, dtype=torch.float64), shift)
    for t, end in pairwise(grid.tolist()):
        v, h = slope(x, t), end - t
        if sampler == "midpoint" and end > 0:
            v = slope(x + h / 2 * v, t + h / 2)
        elif sampler == "heun" and end > 0:
            v = (v + slope(x + h * v, end)) / 2
        x = x + h * v
    return x


def _spread(values: Tensor, like: Tensor) -> Tensor:
    """One value an example, shaped to broadcast over it."""
    return values.reshape(-1, *[1] * (like.ndim - 1))
