"""Flow matching for any velocity model, on the straight path from data (t = 0) to noise (t = 1).

A velocity model is a function `velocity(params, x, t, condition, key=None)`, which may be the
`apply` of `fnlab.functional`. It predicts `noise - data` at `x = (1 - t) * data + t * noise`. A
condition is a tree of tensors with a leading batch axis, and zeros mean no condition.

A model with a state, such as BatchNorm's statistics, is also given `state=`, and returns
`(velocity, new_state)`. In sampling it is given `train=False`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fnlab.core import random, tree
from fnlab.core.knobs import knob
from fnlab.core.ranges import require_at_least, require_positive, require_probability
from fnlab.core.tree import Tree
from fnlab.methods.calling import call_model, require_same_statistics

type Velocity = Callable[..., Any]

SAMPLERS = ("euler", "midpoint", "heun", "mean")


def flow_matching_loss(
    velocity: Velocity,
    *,
    times: str = "logit_normal",
    shift: float = 1.0,
    condition_dropout: float = 0.1,
) -> Callable[..., Any]:
    """Make the flow-matching loss: the mean squared error of the predicted velocity.

    Args:
        velocity: `(params, x, t, condition) -> velocity`, where `x` and the result are `[batch,
            ...]` and `t` is `[batch]`.
        times: The distribution of `t`, which is `"logit_normal"` or `"uniform"`.
        shift: A value above 1 moves the times towards noise, as larger pictures need.
        condition_dropout: The fraction of conditions that are set to zeros, so that the model also
            learns the unconditional velocity that guidance needs. A dropped class label reads row 0
            of its table, so list that row too if you use `touched_rows`.

    Returns:
        A `loss_fn` for `make_step`, with or without `model_state`. It takes batches `{"x": data,
            "condition": tree}`, in which the condition is optional.

    Raises:
        ValueError: If an argument is out of range. The loss raises it if the velocity does not have
            the data's shape.

    Example:
        >>> loss_fn = flow_matching_loss(lambda params, x, t, condition: params["w"] * x)
        >>> loss, _ = loss_fn({"w": torch.ones(2)}, {"x": torch.zeros(8, 2)}, random.key(0))
        >>> loss.shape
        torch.Size([])

    References:
        Lipman et al., "Flow Matching for Generative Modeling", 2022, arXiv:2210.02747.

        Esser et al., "Scaling Rectified Flow Transformers for High-Resolution Image Synthesis",
        2024, arXiv:2403.03206, for logit-normal times and the shift.
    """
    noising = Noising(times, shift, condition_dropout)

    def loss_fn(params: Tree, batch: Tree, key: Tensor, state: Tree = None) -> Any:
        time_key, noise_key, drop_key, model_key = random.split(key, 4)
        inputs, target = noising(batch, time_key, noise_key, drop_key)
        predicted, new = call_model(velocity, params, *inputs, key=model_key, state=state)
        require_data_shape(predicted, target)
        loss = (predicted - target).square().mean()
        return (loss, {}) if state is None else (loss, {}, new)

    return loss_fn


@dataclass(frozen=True)
class Noising:
    """Turns a batch into a model's inputs `(x, t, condition)` and the velocity to predict."""

    times: str
    shift: float
    condition_dropout: float

    def __post_init__(self) -> None:
        if self.times not in ("logit_normal", "uniform"):
            raise ValueError(f"times must be logit_normal or uniform, got {self.times!r}")
        require_positive(shift=self.shift)
        require_probability(condition_dropout=self.condition_dropout)

    def __call__(
        self, batch: Tree, time_key: Tensor, noise_key: Tensor, drop_key: Tensor
    ) -> tuple[tuple[Tensor, Tensor, Tree], Tensor]:
        count = len(batch["x"])
        if self.times == "uniform":
            t = random.uniform(time_key, (count,))
        else:
            t = random.normal(time_key, (count,)).sigmoid()
        return self.at(batch, self.shifted(t), noise_key, drop_key)

    def shifted(self, t: Tensor) -> Tensor:
        return shift_times(t, knob("time_shift", self.shift))

    def at(
        self, batch: Tree, t: Tensor, noise_key: Tensor, drop_key: Tensor
    ) -> tuple[tuple[Tensor, Tensor, Tree], Tensor]:
        """The same at given times."""
        data, count = batch["x"], len(batch["x"])
        target = random.normal(noise_key, data.shape) - data
        dropout = knob("condition_dropout", self.condition_dropout)
        kept = ~random.bernoulli(drop_key, dropout, (count,))
        condition = tree.map(lambda c: c * broadcastable(kept, c), batch.get("condition"))
        return (data + broadcastable(t, data) * target, t, condition), target


def require_data_shape(predicted: Tensor, data: Tensor) -> None:
    """Refuse a velocity that would silently broadcast against the data."""
    if predicted.shape != data.shape:
        raise ValueError(
            f"the velocity must have the data's shape {[*data.shape]}, got {[*predicted.shape]}"
        )


def shift_times(t: Tensor, shift: float) -> Tensor:
    """Move times in [0, 1] towards 1 if `shift` is above 1. The ends stay where they are."""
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
    negative: Tree = None,
    start: Tensor | None = None,
    strength: float = 1.0,
    mask: Tensor | None = None,
    state: Tree = None,
) -> Tensor:
    """Generate data by integrating the velocity from noise at t = 1 to t = 0.

    The guided velocity is `unconditional + guidance * (conditional - unconditional)`. The midpoint
    and Heun samplers call the model twice a step. Their last step is Euler's, as in diffusers' Heun
    scheduler, because that step ends on the model's own estimate of the data and leaves no noise.

    Args:
        velocity: The model, as for `flow_matching_loss`. Pass `jit(velocity)` to compile it.
        params: The model's parameters.
        noise: Standard normal noise, `[batch, ...]`.
        condition: A tree of tensors with the same batch axis, or None.
        steps: The number of integration steps.
        sampler: `"euler"`, `"midpoint"` or `"heun"`; or `"mean"` for a model that
            `mean_flow_loss` has trained, which is called once a step.
        guidance: The scale of classifier-free guidance. 1 means no guidance.
        guide_below: Guidance is used only at times up to this. At the noisiest times it costs more
            variety than it gains in quality. A step of `"mean"` counts by its middle.
        shift: A value above 1 spends more of the steps at noisy times.
        negative: A condition to guide away from. It takes the place of the unconditional one.
        start: Data to edit, with the shape of `noise`.
        strength: The share of the way from `start` to pure noise at which sampling begins, before
            the shift. 0 gives `start` back, and at 1 only the part outside `mask` counts.
        mask: Booleans that broadcast to `noise`. Where they are false, `start` is kept.
        state: The model state that training ended with, if there is one.

    Returns:
        The samples, with the shape of `noise`.

    Raises:
        ValueError: If an argument is out of range, or the model updates its running statistics.

    Example:
        >>> flow_sample(lambda params, x, t, condition: x * 0 + 1, None, torch.zeros(1, 2), steps=4)
        tensor([[-1., -1.]])

    References:
        Ho and Salimans, "Classifier-Free Diffusion Guidance", 2022, arXiv:2207.12598.

        Kynkäänniemi et al., "Applying Guidance in a Limited Interval Improves Sample and
        Distribution Quality in Diffusion Models", 2024, arXiv:2404.07724.

        Meng et al., "SDEdit: Guided Image Synthesis and Editing with Stochastic Differential
        Equations", 2021, arXiv:2108.01073, for `start` and `strength`.
    """
    if sampler not in SAMPLERS:
        raise ValueError(f"the sampler must be one of {', '.join(SAMPLERS)}, got {sampler!r}")
    require_at_least(1, steps=steps)
    require_positive(shift=shift)
    require_probability(strength=strength)
    if start is None and (strength != 1 or mask is not None):
        raise ValueError("a strength or a mask needs something to start from")
    if start is not None and start.shape != noise.shape:
        raise ValueError(f"start must have the shape {[*noise.shape]}, got {[*start.shape]}")
    grid = shift_times(torch.linspace(strength, 0, steps + 1, dtype=torch.float64), shift).tolist()
    last_time = grid[-2] / 2 if sampler == "mean" else grid[-2]
    if negative is None:
        negative = tree.map(torch.zeros_like, condition)
    elif guidance == 1 or condition is None or last_time > guide_below:
        raise ValueError(
            "a negative prompt acts through guidance, and no step is guided: raise guidance above "
            "1, and guide_below or steps if they are low"
        )
    with_and_without = tree.map(lambda *both: torch.cat(both), condition, negative)

    def predict(x: Tensor, t: float, span: float, condition: Tree) -> Tensor:
        times, spans = x.new_full((len(x),), t), x.new_full((len(x),), span)
        model = partial(velocity, span=spans) if sampler == "mean" else velocity
        v, new_state = call_model(model, params, x, times, condition, state=state)
        require_same_statistics(state, new_state)
        return v

    def guided(x: Tensor, t: float, span: float) -> Tensor:
        if guidance == 1 or condition is None or t - span / 2 > guide_below:
            return predict(x, t, span, condition)
        conditional, unconditional = predict(torch.cat([x, x]), t, span, with_and_without).chunk(2)
        return unconditional + guidance * (conditional - unconditional)

    def field(x: Tensor, t: float, span: float = 0.0) -> Tensor:
        """What is kept moves along its own straight path, and so is always as noisy as the rest."""
        v = guided(x, t, span)
        return v if start is None or mask is None else torch.where(mask, v, noise - start)

    x = noise if start is None else start.lerp(noise, grid[0])
    for t, end in pairwise(grid if strength else []):
        h = end - t
        v = field(x, t, -h if sampler == "mean" else 0.0)
        if sampler == "midpoint" and end > 0:
            v = field(x + h / 2 * v, t + h / 2)
        elif sampler == "heun" and end > 0:
            v = (v + field(x + h * v, end)) / 2
        x = x + h * v
    return x if start is None or mask is None else torch.where(mask, x, start)


def broadcastable(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `[batch]` values so that they broadcast over the other axes of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))
