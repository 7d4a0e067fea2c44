"""Small transformations of a gradient, to be joined by `chain`."""

from collections.abc import Callable

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.optim.base import Transform, apply_updates, counter, find, hyper, require
from fnlab.optim.schedules import Rate, as_schedule

Mask = Callable[[str, Tensor], bool]


def global_norm(grads: Tree) -> Tensor:
    """The Euclidean norm of all float leaves together, in float32 or wider."""
    squares = [_wide(g).square().sum() for g in tree.leaves(grads) if g.is_floating_point()]
    return sum(squares, torch.zeros((), device=device_of(grads))).sqrt()


def clip_by_global_norm(max_norm: float) -> Transform:
    """`g * min(1, max_norm / |g|)`, over all leaves together. torch adds 1e-6 to the norm."""
    require(max_norm > 0, "max_norm", "above 0", max_norm)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        factor = (state["hyper"]["max_norm"] / global_norm(grads).clamp_min(1e-30)).clamp_max(1)
        return tree.map_floats(lambda g: g * factor, grads), state

    return Transform(lambda params: {"hyper": hyper(params, max_norm=max_norm)}, update)


def clip(limit: float) -> Transform:
    """Each element clamped to `[-limit, limit]`."""
    require(limit > 0, "limit", "above 0", limit)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        limit = state["hyper"]["limit"]
        return tree.map_floats(lambda g: g.clamp(-limit, limit), grads), state

    return Transform(lambda params: {"hyper": hyper(params, limit=limit)}, update)


def add_momentum(decay: float, nesterov: bool = False) -> Transform:
    """`m = decay * m + g`, giving `m`, or `g + decay * m` with `nesterov`."""
    require((decay >= 0) & (decay < 1), "momentum", "in [0, 1)", decay)

    def init(params: Tree) -> Tree:
        return {"hyper": hyper(params, decay=decay), "momentum": _zeros(params)}

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        decay = state["hyper"]["decay"]
        momentum = tree.map(lambda m, g: decay * m + g, state["momentum"], grads)
        ahead = tree.map(lambda m, g: decay * m + g, momentum, grads) if nesterov else momentum
        return ahead, state | {"momentum": momentum}

    return Transform(init, update)


def scale_by_adam(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Transform:
    """`m / (sqrt(v) + eps)`, for bias-corrected running means `m` of `g` and `v` of `g * g`."""
    for name, value in {"b1": b1, "b2": b2}.items():
        require((value >= 0) & (value < 1), name, "in [0, 1)", value)
    require(eps >= 0, "eps", "at least 0", eps)

    def init(params: Tree) -> Tree:
        # float32 holds 1 - 0.999 to four digits only, so the complements are what is kept.
        numbers = hyper(params, gain1=1 - b1, gain2=1 - b2, eps=eps)
        return {
            "hyper": numbers,
            "count": counter(params),
            "m": _zeros(params),
            "v": _zeros(params),
        }

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        gain1, gain2, eps = (state["hyper"][name] for name in ("gain1", "gain2", "eps"))
        count = state["count"] + 1
        m = tree.map(lambda m, g: m + gain1 * (g - m), state["m"], grads)
        v = tree.map(lambda v, g: v + gain2 * (_wide(g).square() - v), state["v"], grads)
        fix1, fix2 = (-1 / (count * (-gain).log1p()).expm1() for gain in (gain1, gain2))
        updates = tree.map(lambda m, v: m * fix1 / (_root(v * fix2) + eps), m, v)
        return updates, state | {"count": count, "m": m, "v": v}

    return Transform(init, update)


def add_decayed_weights(weight_decay: float, mask: Mask | None = None) -> Transform:
    """`g + weight_decay * p`, for the leaves where `mask(name, p)` holds."""
    require(weight_decay >= 0, "weight_decay", "at least 0", weight_decay)

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        def decayed(name: str, p: Tensor, g: Tensor) -> Tensor:
            chosen = p.is_floating_point() and (mask is None or mask(name, p))
            return g + state["hyper"]["weight_decay"] * p if chosen else g

        return tree.map_named(decayed, params, grads), state

    return Transform(lambda params: {"hyper": hyper(params, weight_decay=weight_decay)}, update)


def scale_by_learning_rate(rate: Rate) -> Transform:
    """`-lr * g`. The rate is a number, a schedule, or any function of the update count."""
    schedule = as_schedule(rate)

    def init(params: Tree) -> Tree:
        numbers = hyper(params, **schedule.values)
        return {"hyper": numbers, "count": counter(params), **hyper(params, lr=0)}

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        lr = schedule.formula(state["count"], **state["hyper"]).to(state["lr"].dtype)
        return tree.map(lambda g: -lr * g, grads), state | {"count": state["count"] + 1, "lr": lr}

    return Transform(init, update)


def freeze() -> Transform:
    """No update, for a group in `partition`."""
    return Transform(lambda params: (), lambda grads, state, params: (tree.zeros_like(grads), ()))


def track_ema(decay: float = 0.999, warmup: bool = True) -> Transform:
    """Keep `e = d * e + (1 - d) * p` of the updated parameters. It goes last in a chain.

    With `warmup`, `d = min(decay, (1 + t) / (10 + t))` at update `t`, so that a short run's
    average forgets the initial weights. optax's `ema` averages the updates instead.
    """
    require((decay >= 0) & (decay < 1), "the EMA's decay", "in [0, 1)", decay)

    def init(params: Tree) -> Tree:
        average = tree.map(lambda p: _wide(p).clone(), params)
        return {"hyper": hyper(params, gain=1 - decay), "count": counter(params), "ema": average}

    def update(updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        gain, count = state["hyper"]["gain"], state["count"]
        gain = gain.maximum(9 / (10 + count)) if warmup else gain
        new = apply_updates(params, updates)
        average = tree.map(lambda e, p: e + gain * (p - e), state["ema"], new)
        return updates, state | {"count": count + 1, "ema": average}

    return Transform(init, update)


def ema_params(opt_state: Tree) -> Tree:
    """The averaged parameters that `track_ema` keeps in a state."""
    found = find(opt_state, "ema")
    if len(found) != 1:
        raise ValueError(f"expected one track_ema in the optimizer, found {len(found)}")
    return found[0]


def _wide(x: Tensor) -> Tensor:
    """Sums and running means lose their small terms in 16 bits."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _zeros(params: Tree) -> Tree:
    return tree.map(lambda p: torch.zeros_like(_wide(p)), params)


def _root(v: Tensor) -> Tensor:
    """A square root whose slope at 0 is finite, for gradients through an update."""
    return v.clamp_min(torch.finfo(v.dtype).tiny).sqrt()
