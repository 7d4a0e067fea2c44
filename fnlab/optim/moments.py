"""The running means behind Lion, Adafactor and schedule-free AdamW."""

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.ranges import require_at_least, require_fraction, require_positive
from fnlab.core.tree import Tree
from fnlab.optim.arithmetic import (
    at_least_float32,
    bias_correction,
    float_zeros,
    moved_towards,
    safe_sqrt,
)
from fnlab.optim.base import Transform
from fnlab.optim.schedules import Rate
from fnlab.optim.state import HYPER, counter, hyper
from fnlab.optim.transforms import Mask, add_decayed_weights, scale_by_learning_rate


def scale_by_lion(b1: float = 0.9, b2: float = 0.99) -> Transform:
    """Output `sign(b1 * m + (1 - b1) * g)`, and then keep `m = b2 * m + (1 - b2) * g`.

    Args:
        b1: The weight of the momentum in the output.
        b2: The decay rate of the momentum.

    Returns:
        A transformation whose state has one float tensor for each parameter.

    Example:
        >>> rule, grads = scale_by_lion(), torch.tensor([0.5, -4.0])
        >>> rule.update(grads, rule.init(grads))[0]
        tensor([ 1., -1.])
    """
    require_fraction(b1=b1, b2=b2)

    def init(params: Tree) -> Tree:
        return {HYPER: hyper(params, gain1=1 - b1, gain2=1 - b2), "m": float_zeros(params)}

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        gain1, gain2 = state[HYPER]["gain1"], state[HYPER]["gain2"]
        updates = tree.map(lambda m, g: moved_towards(m, g, gain1).sign(), state["m"], grads)
        m = tree.map(lambda m, g: moved_towards(m, g, gain2), state["m"], grads)
        return updates, state | {"m": m}

    return Transform(init, update)


def scale_by_rms(b2: float = 0.999, eps: float = 1e-8) -> Transform:
    """Output `g / (sqrt(v) + eps)`, where `v` is a bias-corrected running mean of `g ** 2`.

    This is `scale_by_adam` without momentum. optax's `scale_by_rms` has no correction by default.

    Args:
        b2: The decay rate of `v`.
        eps: Added to the denominator.

    Returns:
        A transformation whose state has one float tensor for each parameter.

    Example:
        >>> rule, grads = scale_by_rms(), torch.tensor([0.5, -4.0])
        >>> rule.update(grads, rule.init(grads))[0].round(decimals=3)
        tensor([ 1., -1.])
    """
    require_fraction(b2=b2)
    require_at_least(0, eps=eps)

    def init(params: Tree) -> Tree:
        settings = hyper(params, gain2=1 - b2, eps=eps)
        return {HYPER: settings, "count": counter(params), "v": float_zeros(params)}

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        gain, eps, count = state[HYPER]["gain2"], state[HYPER]["eps"], state["count"] + 1
        grads, correction = tree.map(at_least_float32, grads), bias_correction(gain, count)
        v = tree.map(lambda v, g: moved_towards(v, g.square(), gain), state["v"], grads)
        updates = tree.map(lambda g, v: g / (safe_sqrt(v * correction) + eps), grads, v)
        return updates, state | {"count": count, "v": v}

    return Transform(init, update)


def scale_by_factored_rms(decay_power: float = 0.8, max_rms: float = 1.0) -> Transform:
    """Divide each gradient by the root of Adafactor's estimate `v` of its mean square.

    For a matrix, `v = rows * columns / mean(rows)`, from running means of `g ** 2` over each row
    and each column. A leaf with more axes is a stack of matrices, and a vector keeps all of `v`.

    Args:
        decay_power: At update `t`, the means decay by `1 - t ** -decay_power`.
        max_rms: Each leaf of the output is scaled down to at most this root mean square.

    Returns:
        A transformation whose state has `rows + columns` numbers for each matrix.

    Example:
        >>> rule, grads = scale_by_factored_rms(), torch.tensor([[1.0, -2.0], [3.0, 6.0]])
        >>> rule.update(grads, rule.init(grads))[0].round(decimals=3)
        tensor([[ 1., -1.],
                [ 1.,  1.]])
    """
    require_at_least(0, decay_power=decay_power)
    require_positive(max_rms=max_rms)

    def init(params: Tree) -> Tree:
        return {
            HYPER: hyper(params, decay_power=decay_power, max_rms=max_rms),
            "count": counter(params),
            "v": tree.map(_mean_squares, float_zeros(params)),
        }

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        count, grads = state["count"] + 1, tree.map(at_least_float32, grads)
        gain = count ** -state[HYPER]["decay_power"]
        squares = tree.map(_mean_squares, grads)
        v = tree.map(lambda v, new: moved_towards(v, new, gain), state["v"], squares)

        def scaled(g: Tensor, means: tuple[Tensor, ...]) -> Tensor:
            eps, estimate = torch.finfo(g.dtype).eps, means[0]
            if g.ndim > 1:
                estimate = estimate / estimate.mean(-2, keepdim=True).clamp_min(eps) * means[1]
            u = g * estimate.clamp_min(eps**2).rsqrt()
            return u / (_rms(u) / state[HYPER]["max_rms"]).clamp_min(1)

        return tree.map(scaled, grads, v), state | {"count": count, "v": v}

    return Transform(init, update)


def relative_step(lr: Rate, min_scale: float, weight_decay: float, mask: Mask | None) -> Transform:
    """Output `-min(lr, 1 / sqrt(t)) * max(min_scale, rms(p)) * g - lr * weight_decay * p`."""
    require_at_least(0, min_scale=min_scale)
    rate, decay = scale_by_learning_rate(lr), add_decayed_weights(weight_decay, mask)

    def init(params: Tree) -> Tree:
        settings = hyper(params, min_scale=min_scale)
        return {HYPER: settings, "rate": rate.init(params), "decay": decay.init(params)}

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        _, rate_state = rate.update((), state["rate"])
        lr, least = rate_state["lr"], state[HYPER]["min_scale"]
        cap = 1 / (lr * rate_state["count"].to(lr.dtype).sqrt()).clamp_min(1)
        scaled = tree.map(lambda g, p: g * (cap * _rms(p).maximum(least)), grads, params)
        decayed, _ = decay.update(scaled, state["decay"], params)
        return tree.map(lambda u: u * -lr, decayed), state | {"rate": rate_state}

    return Transform(init, update)


def _mean_squares(g: Tensor) -> tuple[Tensor, ...]:
    """The mean square of each row and of each column, or the squares of a vector."""
    squares = g.square()
    return (
        tuple(squares.mean(axis, keepdim=True) for axis in (-1, -2)) if g.ndim > 1 else (squares,)
    )


def _rms(x: Tensor) -> Tensor:
    return safe_sqrt(at_least_float32(x).square().sum() / max(x.numel(), 1))
