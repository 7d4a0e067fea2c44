"""Small transformations of a gradient, to be joined by `chain`."""

from collections.abc import Callable

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.ranges import require_at_least, require_fraction, require_that
from fnlab.core.tree import Tree
from fnlab.optim.arithmetic import (
    at_least_float32,
    bias_correction,
    float_copy,
    float_zeros,
    moved_towards,
    safe_sqrt,
)
from fnlab.optim.base import Transform, apply_updates
from fnlab.optim.evaluation import eval_params
from fnlab.optim.schedules import Rate, as_schedule
from fnlab.optim.state import HYPER, counter, hyper

# `mask(name, parameter)` says whether a rule applies to a parameter.
Mask = Callable[[str, Tensor], bool]


def global_norm(grads: Tree) -> Tensor:
    """Compute the Euclidean norm of all floating-point leaves together.

    Args:
        grads: Any tree of tensors.

    Returns:
        A scalar in float32, or in float64 if a leaf is.

    Example:
        >>> global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
        tensor(5.)
    """
    squares = [
        at_least_float32(g).square().sum() for g in tree.leaves(grads) if g.is_floating_point()
    ]
    return (
        torch.stack(squares).sum().sqrt() if squares else torch.zeros((), device=device_of(grads))
    )


def clip_by_global_norm(max_norm: float) -> Transform:
    """Scale all gradients by `min(1, max_norm / global_norm(grads))`.

    `torch.nn.utils.clip_grad_norm_` differs only in adding 1e-6 to the norm.

    Args:
        max_norm: The largest norm that is let through. Infinity turns clipping off.

    Returns:
        A transformation, which usually comes first in a chain.

    Example:
        >>> rule, grads = clip_by_global_norm(1.0), torch.tensor([3.0, 4.0])
        >>> rule.update(grads, rule.init(grads))[0]
        tensor([0.6000, 0.8000])

    References:
        Pascanu et al., "On the difficulty of training recurrent neural networks", 2013.
    """
    require_that(lambda x: x > 0, "above 0", {"max_norm": max_norm})  # Infinity is allowed.

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        factor = (state[HYPER]["max_norm"] / global_norm(grads).clamp_min(1e-30)).clamp_max(1)
        return tree.map_floats(lambda g: g * factor, grads), state

    return Transform(lambda params: {HYPER: hyper(params, max_norm=max_norm)}, update)


def clip(limit: float) -> Transform:
    """Clamp each element to `[-limit, limit]`, as `torch.nn.utils.clip_grad_value_` does.

    Args:
        limit: The largest magnitude that is let through.

    Returns:
        A transformation.

    Example:
        >>> rule, grads = clip(1.0), torch.tensor([0.5, -4.0])
        >>> rule.update(grads, rule.init(grads))[0]
        tensor([ 0.5000, -1.0000])
    """
    require_that(lambda x: x > 0, "above 0", {"limit": limit})  # Infinity is allowed.

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        limit = state[HYPER]["limit"]
        return tree.map_floats(lambda g: g.clamp(-limit, limit), grads), state

    return Transform(lambda params: {HYPER: hyper(params, limit=limit)}, update)


def add_momentum(decay: float, nesterov: bool = False) -> Transform:
    """Keep `m = decay * m + g`, and output `m` in place of `g`. optax calls this `trace`.

    Args:
        decay: The momentum's decay rate, at least 0 and below 1.
        nesterov: Output `g + decay * m` instead.

    Returns:
        A transformation whose state has one float tensor for each parameter.

    Example:
        >>> rule, grads = add_momentum(0.5), torch.ones(1)
        >>> _, state = rule.update(grads, rule.init(grads))
        >>> rule.update(grads, state)[0]
        tensor([1.5000])
    """
    require_fraction(momentum=decay)

    def init(params: Tree) -> Tree:
        return {HYPER: hyper(params, decay=decay), "momentum": float_zeros(params)}

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        decay = state[HYPER]["decay"]
        momentum = tree.map(lambda m, g: decay * m + g, state["momentum"], grads)
        updates = tree.map(lambda m, g: decay * m + g, momentum, grads) if nesterov else momentum
        return updates, state | {"momentum": momentum}

    return Transform(init, update)


def scale_by_adam(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Transform:
    """Replace each gradient by Adam's direction, `m / (sqrt(v) + eps)`.

    `m` and `v` are bias-corrected running means of `g` and of `g ** 2`.

    Args:
        b1: The decay rate of `m`.
        b2: The decay rate of `v`.
        eps: Added to the denominator.

    Returns:
        A transformation whose state has two float tensors for each parameter.

    Example:
        >>> rule, grads = scale_by_adam(), torch.tensor([0.5, -4.0])
        >>> rule.update(grads, rule.init(grads))[0].round(decimals=3)
        tensor([ 1., -1.])

    References:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.
    """
    require_fraction(b1=b1, b2=b2)
    require_at_least(0, eps=eps)

    def init(params: Tree) -> Tree:
        # The state keeps 1 - b1 and 1 - b2, since float32 computes 1 - 0.999 to only four digits.
        return {
            HYPER: hyper(params, gain1=1 - b1, gain2=1 - b2, eps=eps),
            "count": counter(params),
            "m": float_zeros(params),
            "v": float_zeros(params),
        }

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        gain1, gain2, eps = (state[HYPER][name] for name in ("gain1", "gain2", "eps"))
        count = state["count"] + 1
        m = tree.map(lambda m, g: moved_towards(m, g, gain1), state["m"], grads)
        v = tree.map(
            lambda v, g: moved_towards(v, at_least_float32(g).square(), gain2), state["v"], grads
        )
        correction1, correction2 = bias_correction(gain1, count), bias_correction(gain2, count)
        scale, offset = correction1 * correction2.rsqrt(), eps * correction2.rsqrt()
        updates = tree.map(lambda m, v: m / (safe_sqrt(v) + offset) * scale, m, v)
        return updates, state | {"count": count, "m": m, "v": v}

    return Transform(init, update)


def add_decayed_weights(weight_decay: float, mask: Mask | None = None) -> Transform:
    """Output `g + weight_decay * p`.

    After `scale_by_adam` in a chain, this is decoupled weight decay. Before it, this is the L2
    penalty of `torch.optim.Adam`.

    Args:
        weight_decay: The strength of the decay.
        mask: `mask(name, p)` says whether a parameter decays. By default, all float ones do.

    Returns:
        A transformation.

    Example:
        >>> rule, params = add_decayed_weights(0.1), torch.tensor([2.0])
        >>> rule.update(torch.ones(1), rule.init(params), params)[0]
        tensor([1.2000])
    """
    require_at_least(0, weight_decay=weight_decay)

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        def decayed(name: str, p: Tensor, g: Tensor) -> Tensor:
            chosen = p.is_floating_point() and (mask is None or mask(name, p))
            return g.addcmul(p, state[HYPER]["weight_decay"]) if chosen else g

        return tree.map_named(decayed, params, grads), state

    return Transform(lambda params: {HYPER: hyper(params, weight_decay=weight_decay)}, update)


def scale_by_learning_rate(rate: Rate) -> Transform:
    """Output `-lr * g`, which turns a direction of ascent into an update.

    Args:
        rate: A number, a schedule, or any function of the number of earlier updates, which it gets
            as a scalar tensor.

    Returns:
        A transformation that keeps the latest rate in its state, from where the step logs it.

    Example:
        >>> rule, grads = scale_by_learning_rate(lambda count: 0.5 / (1 + count)), torch.ones(1)
        >>> rule.update(grads, rule.init(grads))[0]
        tensor([-0.5000])
    """
    schedule = as_schedule(rate)

    def init(params: Tree) -> Tree:
        return {
            HYPER: hyper(params, **schedule.values),
            "count": counter(params),
            **hyper(params, lr=0),  # The rate of the last update, for the log.
        }

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        lr = schedule.formula(state["count"], **state[HYPER]).to(state["lr"].dtype)
        descent = -lr
        return tree.map(lambda g: g * descent, grads), state | {
            "count": state["count"] + 1,
            "lr": lr,
        }

    return Transform(init, update)


def freeze() -> Transform:
    """Output zeros, to keep a group of `partition` fixed. optax calls this `set_to_zero`.

    Returns:
        A transformation with no state.

    Example:
        >>> freeze().update(torch.ones(2), (), None)[0]
        tensor([0., 0.])
    """
    return Transform(lambda params: (), lambda grads, state, params: (tree.zeros_like(grads), ()))


def track_ema(decay: float = 0.999, warmup: bool = True) -> Transform:
    """Keep an exponential moving average of the parameters: `e = d * e + (1 - d) * p`.

    Put it last in a chain, since it averages the parameters after the update. The updates pass
    through unchanged, and `ema_params` reads the average. optax's `ema` averages the updates.

    Args:
        decay: The decay rate `d`.
        warmup: Use `d = min(decay, (1 + t) / (10 + t))` after `t` earlier updates, so that a short
            run's average forgets the initial weights.

    Returns:
        A transformation whose state holds a copy of the parameters in at least float32.

    Example:
        >>> rule, params = track_ema(0.9, warmup=False), torch.zeros(1)
        >>> _, state = rule.update(torch.ones(1), rule.init(params), params)
        >>> ema_params(state)
        tensor([0.1000])

    References:
        Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992.
    """
    require_fraction(decay=decay)

    def init(params: Tree) -> Tree:
        average = float_copy(params)
        return {HYPER: hyper(params, gain=1 - decay), "count": counter(params), "ema": average}

    def update(updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        gain, count = state[HYPER]["gain"], state["count"]
        gain = gain.maximum(9 / (10 + count)) if warmup else gain
        new = apply_updates(params, updates)
        average = tree.map(lambda e, p: moved_towards(e, p, gain), state["ema"], new)
        return updates, state | {"count": count + 1, "ema": average}

    return Transform(init, update)


def ema_params(opt_state: Tree) -> Tree:
    """Read the averaged parameters that `track_ema` keeps.

    A schedule-free rule averages its parameters itself, so for those its average is returned.

    Args:
        opt_state: The `opt_state` of a step, or the state of the optimizer alone.

    Returns:
        A tree with the structure of the parameters.

    Raises:
        ValueError: If the optimizer does not have exactly one `track_ema`.

    Example:
        >>> ema_params(track_ema().init({"w": torch.ones(2)}))
        {'w': tensor([1., 1.])}
    """

    def is_ema_state(node: object) -> bool:
        return isinstance(node, dict) and node.keys() == {HYPER, "count", "ema"}

    found = [x["ema"] for x in tree.leaves(opt_state, is_leaf=is_ema_state) if is_ema_state(x)]
    if len(found) != 1:
        raise ValueError(f"expected one track_ema in the optimizer, found {len(found)}")
    return eval_params(found[0], opt_state)
