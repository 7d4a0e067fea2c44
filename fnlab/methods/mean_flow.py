"""MeanFlow: a velocity model also learns its average velocity over a span, to sample in few steps.

The model is `velocity(params, x, t, condition, span)`, where `span` is `[batch]`. It predicts the
average velocity on the path from `x` at time `t` back to time `t - span`, so one call takes a step
of that length with no error of integration. At a span of 0 it is an ordinary velocity model.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fnlab.core import random, tree
from fnlab.core.ranges import require_at_least, require_that
from fnlab.core.tree import Tree
from fnlab.methods.calling import call_model
from fnlab.methods.flow import Noising, Velocity, broadcastable, require_data_shape


def mean_flow_loss(
    velocity: Velocity,
    *,
    steps: int = 4,
    share: float = 0.125,
    times: str = "logit_normal",
    shift: float = 1.0,
    condition_dropout: float = 0.1,
) -> Callable[..., Any]:
    """Make a loss that teaches both the velocity `v` and its average `u` over a step.

    The whole batch has the flow-matching loss at a span of 0. A share of it is used again, at
    random times and spans, with a target that follows from differentiating `span * u`:

    ```text
    u = v - span * du/dt        # du/dt is along the path: one jvp, with the tangent (v, 1, 1)
    ```

    Unlike in the paper, `v` is the model's own velocity and not `noise - data`, so the target has
    no noise, and a few rows are enough. Sample with `flow_sample(..., sampler="mean", steps=4)`.

    Args:
        velocity: A model as for `flow_matching_loss`, which also takes `span=`. It must support
            `torch.func.jvp`.
        steps: The fewest steps that sampling will take. Longer spans are not learned, since they
            are much harder, and would cost a small model its quality.
        share: The fraction of each batch that also learns an average. Each such row costs about
            twice as much as an ordinary one.
        times: As for `flow_matching_loss`.
        shift: As for `flow_matching_loss`.
        condition_dropout: As for `flow_matching_loss`.

    Returns:
        A `loss_fn` that takes the batches of `flow_matching_loss`. Its metric `span_loss` is the
            mean squared error of the averages.

    Raises:
        ValueError: If an argument is out of range. The loss raises it if the velocity does not have
            the data's shape.

    Example:
        >>> loss_fn = mean_flow_loss(lambda params, x, t, condition, span: params["w"] * x)
        >>> loss, metrics = loss_fn({"w": torch.ones(2)}, {"x": torch.zeros(8, 2)}, random.key(0))
        >>> list(metrics)
        ['span_loss']

    References:
        Geng et al., "Mean Flows for One-step Generative Modeling", 2025, arXiv:2505.13447.
    """
    require_that(lambda x: 0 < x <= 1, "above 0 and at most 1", {"share": share})
    noising = Noising(times, shift, condition_dropout)
    require_at_least(1, steps=steps)

    def loss_fn(params: Tree, batch: Tree, key: Tensor, state: Tree = None) -> Any:
        count, extra = len(batch["x"]), math.ceil(share * len(batch["x"]))
        flow_key, again_key, span_key, model_key = random.split(key, 4)
        inputs, target = noising(batch, *random.split(flow_key, 3))
        first = tree.map(
            lambda x: x[:extra], {name: batch.get(name) for name in ("x", "condition")}
        )
        t, end = map(noising.shifted, _random_steps(span_key, extra, steps))
        (x, _, condition), _ = noising.at(first, t, *random.split(again_key, 2))
        span = t - end
        average = average_velocity_target(velocity, params, x, t, condition, span, state)

        joined = tree.map(lambda *parts: torch.cat(parts), inputs, (x, t, condition))
        model = partial(velocity, span=torch.cat([span.new_zeros(count), span]))
        predicted, new = call_model(model, params, *joined, key=model_key, state=state)
        errors = (predicted[count:] - average).square().reshape(extra, -1).mean(1)
        # The derivative is sometimes huge, so no row may count for more than an error of 1.
        limited = errors / errors.detach().clamp_min(1)
        loss = (predicted[:count] - target).square().mean() + limited.sum() / count
        metrics = {"span_loss": errors.mean()}
        return (loss, metrics) if state is None else (loss, metrics, new)

    return loss_fn


def _random_steps(key: Tensor, count: int, steps: int) -> tuple[Tensor, Tensor]:
    """Where each step starts and ends. Clamping makes the times 1 and 0 common, as in sampling.

    None starts close to 0, where the velocity changes so fast that its derivative is mostly noise.
    """
    place, length = random.uniform(key, (2, count))
    earliest = 0.5 / steps
    start = (earliest + (1.05 - earliest) * place).clamp_max(1)
    return start, (start - 1.2 * length / steps).clamp_min(0)


@torch.no_grad()
def average_velocity_target(
    velocity: Velocity,
    params: Tree,
    x: Tensor,
    t: Tensor,
    condition: Tree,
    span: Tensor,
    state: Tree = None,
) -> Tensor:
    """`v - span * du/dt`, from the model as it is used in sampling, and with no gradient."""

    def average(x: Tensor, t: Tensor, span: Tensor) -> Tensor:
        return call_model(partial(velocity, span=span), params, x, t, condition, state=state)[0]

    v = average(x, t, torch.zeros_like(span))
    require_data_shape(v, x)
    # The end `t - span` stays where it is, so the span grows as fast as the time.
    tangents = v.to(x.dtype), torch.ones_like(t), torch.ones_like(span)
    # torch's first jvp warns about its own use of `torch.jit.script`.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        derivative = torch.func.jvp(average, (x, t, span), tangents)[1]
    return v - broadcastable(span, x) * derivative
