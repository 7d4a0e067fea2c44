"""The updater: gradients vote, and a trit moves when its counter passes a threshold."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.compile import allocator
from fnlab.core import random, tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.methods.ternary import packing
from fnlab.methods.ternary.packing import LARGE, Packed
from fnlab.optim.base import Transform, counter, hyper, require
from fnlab.optim.orthogonal import orthogonalize_quickly
from fnlab.optim.schedules import Rate, as_schedule

RULES = ("orthogonal", "rms", "sign")
BLOCK = 128  # Rows that are orthogonalised together, once a matrix has over twice as many.
TABLE_GAIN = 0.6  # Of a table's votes, which go to few of its rows.
SETBACK, DEPTH = 0.9, 2.5  # In thresholds. The classic rule has 0 and 1.
STEPS_BACK, LEAST_SETBACK = 4, 0.2


def updater(
    lr: Rate = 0.22,
    *,
    rule: str = "orthogonal",
    threshold: int | None = None,
    is_table: Callable[[str], bool] = lambda name: False,
    scale_gain: float = 0.1,
    weight_decay: float = 0.0,
    loss_steering: float = 0.0,
    seed: int = 0,
) -> Transform:
    """A rule for packed parameters, whose state is one int8 counter a weight.

    Each step adds `-lr * threshold * u`, rounded at random, to the counters, where `u` is the
    gradient at a root mean square of 1. A counter past the threshold moves its trit, and is set
    back to `max(0.2, 0.9 - 4 * lr)` of the opposite threshold, so that one noisy step cannot undo
    the move. Where the trit can go no further, the counter keeps up to 2.5 thresholds of votes.

    Args:
        rule: `"orthogonal"` first orthogonalises the gradient, as Muon does, and `"rms"` does not.
            `"sign"` is the classic rule: one vote a step whatever the rate, and a reset to 0.
        threshold: At most 126. By default 50, or 3 for `"sign"`.
        is_table: Picks, by name, the embeddings and heads, which do better without orthogonalising.
        scale_gain: A row's scale changes by about `lr * scale_gain` of itself. 0 fixes the scales.
        weight_decay: The scales shrink by `lr * scale_gain * weight_decay` a step.
        loss_steering: The rate is multiplied by the loss over the first loss, held to between 0.1
            and 1, to this power.
    """
    require(rule in RULES, "the rule", f"one of {', '.join(RULES)}", rule)
    classic, schedule = rule == "sign", as_schedule(lr)
    threshold = (3 if classic else 50) if threshold is None else threshold
    require(1 <= threshold <= 126, "the threshold", "from 1 to 126", threshold)
    gains = {"scale_gain": scale_gain, "weight_decay": weight_decay, "loss_steering": loss_steering}
    for name, value in gains.items():
        require(value >= 0, name, "at least 0", value)
    limits = {
        "threshold": threshold,
        "depth": threshold if classic else min(127, round(DEPTH * threshold)),
    }

    def init(params: Tree) -> Tree:
        for name, leaf in tree.named_leaves(params, packing.is_packed).items():
            if not packing.is_packed(leaf):
                raise ValueError(
                    f"pure ternary training refuses {name}, a {leaf.dtype} leaf: pack it"
                )
        start, key = random.split(random.key(seed, device_of(params)))
        weights, spec = tree.flatten(params, is_leaf=packing.is_packed)
        # Counters start anywhere between the thresholds, so that trits move from the first step.
        spread = 0 if classic else threshold
        votes = [
            _first_votes(own, spread, packing.shape_of(packed))
            for own, packed in zip(random.split(start, len(weights)), weights, strict=True)
        ]
        return {
            "hyper": hyper(params, **limits, **gains) | {"rate": hyper(params, **schedule.values)},
            **hyper(params, lr=0, first_loss=0, last_loss=0),
            "count": counter(params),
            "flips": counter(params),  # In the last update.
            "key": key,
            "votes": tree.unflatten(spec, votes),
        }

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        weights, spec = tree.flatten(params, is_leaf=packing.is_packed)
        if any(packing.is_packed(g) for g in spec.flatten_up_to(grads)):
            raise ValueError("the ternary updater needs the step from ternary.make_step")
        tables = [is_table(name) for name in tree.named_leaves(params, packing.is_packed)]
        gradients = [
            g.reshape(packed["log_scale"].numel(), -1)
            for g, packed in zip(spec.flatten_up_to(grads), weights, strict=True)
        ]
        numbers, counters = state["hyper"], spec.flatten_up_to(state["votes"])
        progress = (state["last_loss"] / state["first_loss"]).nan_to_num(1).clamp(0.1, 1)
        rate = progress ** numbers["loss_steering"] * schedule.formula(
            state["count"], **numbers["rate"]
        )
        setback = numbers["threshold"] * (SETBACK - STEPS_BACK * rate).clamp_min(LEAST_SETBACK)
        numbers = numbers | {"setback": setback.round() * (not classic)}
        chosen = [i for i, table in enumerate(tables) if rule == "orthogonal" and not table]
        directions = tree.replace(
            gradients, chosen, _orthogonalized([gradients[i] for i in chosen])
        )
        rounded = _rounding(random.fold_in(state["key"], state["count"]), gradients)
        updates, flips = [], torch.zeros_like(state["flips"])
        for i, packed in enumerate(weights):
            size = rate * numbers["threshold"] * (TABLE_GAIN if tables[i] else 1)
            votes = -directions[i].sign() if classic else rounded(-size * _unit(directions[i]))
            trits = packing.trits_of(packed)
            moves, new = _counted(trits, counters[i].reshape(trits.shape).float() + votes, numbers)
            counters[i] = new.to(torch.int8).reshape(counters[i].shape)
            shrink = _unit((gradients[i] * trits).sum(1, keepdim=True)) + numbers["weight_decay"]
            growth = rounded(-rate * numbers["scale_gain"] * packing.OCTAVE / math.log(2) * shrink)
            updates.append(_change(packed, trits + moves, growth))
            flips = flips + moves.abs().sum(1).long().sum()
        changed = {"count": state["count"] + 1, "votes": tree.unflatten(spec, counters)}
        return tree.unflatten(spec, updates), state | changed | {"flips": flips, "lr": rate.float()}

    return Transform(init, update)


def noting_loss(state: Tree, loss: Tensor) -> Tree:
    """A state that holds the updater's, after a step with this loss, for `loss_steering`."""

    def is_ours(node: Any) -> bool:
        return isinstance(node, dict) and "votes" in node and "last_loss" in node

    def noted(own: Any) -> Any:
        first, last = own["first_loss"], loss.float().where(loss.isfinite(), own["last_loss"])
        return own | {"first_loss": first.where(first != 0, last), "last_loss": last}

    return tree.map(lambda node: noted(node) if is_ours(node) else node, state, is_leaf=is_ours)


def _first_votes(key: Tensor, spread: int, shape: tuple[int, ...]) -> Tensor:
    """In pieces, since a draw takes eight bytes."""
    size = math.prod(shape)
    count = -(-size // LARGE)
    if count > 1:
        allocator.release_freed_memory()
    keys = (random.part(key, i, count) for i in range(count))
    pieces = [random.randint(k, -spread, spread + 1, (-(-size // count),)).char() for k in keys]
    return torch.cat(pieces)[:size].reshape(shape)


def _orthogonalized(gradients: list[Tensor]) -> list[Tensor]:
    """Small matrices share their iterations. A large one goes alone, so that it can be freed, and
    in blocks, so that a weight costs the same at any width."""
    small = [i for i, g in enumerate(gradients) if g.numel() < LARGE and min(g.shape) <= 2 * BLOCK]
    results = tree.replace(gradients, small, orthogonalize_quickly([gradients[i] for i in small]))
    for i in (i for i in range(len(gradients)) if i not in small):
        tall = gradients[i].shape[0] > gradients[i].shape[1]
        x = gradients[i].T if tall else gradients[i]
        count = -(-len(x) // BLOCK)
        blocks = F.pad(x, (0, 0, 0, -len(x) % count)).unflatten(0, (count, -1))
        x = orthogonalize_quickly([blocks])[0].flatten(0, 1)[: len(x)]
        results[i] = x.T if tall else x
    return results


def _rounding(key: Tensor, matrices: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Rounds a matrix up or down at random, so that it is right on average.

    The offsets are a row's draw plus a column's, modulo 1: uniform, and independent in pairs.
    """
    rows, columns = (max(x.shape[axis] for x in matrices) for axis in (0, 1))
    draws = random.uniform(key, (rows + columns,))

    def rounded(x: Tensor) -> Tensor:
        offsets = draws[: len(x), None] + draws[rows : rows + x.shape[1]]
        return (x + offsets - offsets.floor()).floor()

    return rounded


def _counted(trits: Tensor, counters: Tensor, numbers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    pressing = counters.sign() * (counters.abs() > numbers["threshold"])
    moves = (trits + pressing).clamp(-1, 1) - trits
    held = counters.clamp(-numbers["depth"], numbers["depth"])
    return moves, held.where(moves == 0, -moves * numbers["setback"])


def _change(packed: Packed, trits: Tensor, growth: Tensor) -> Packed:
    """Updates are added, and bytes wrap around, so the difference of two bytes is exact."""
    old, limit = packed["log_scale"], packing.MAX_LOG_SCALE
    log_scale = (old + growth.reshape(old.shape)).clamp(-limit, limit).short()
    stored = packing.to_bytes(trits).reshape(packed["trits"].shape)
    return {"trits": stored - packed["trits"], "log_scale": log_scale - old}


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().mean() + 1e-30).rsqrt()
