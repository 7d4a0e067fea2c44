"""The ternary optimizer: gradients vote, and a trit flips when its counter passes a threshold."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.compile import allocator
from fnlab.core import random, tree
from fnlab.core.devices import device_of
from fnlab.core.ranges import require_at_least, require_that
from fnlab.core.tree import Tree
from fnlab.methods.ternary import packing
from fnlab.methods.ternary.float_leaves import with_float_leaves
from fnlab.methods.ternary.packing import LARGE, Packed
from fnlab.optim.base import Transform
from fnlab.optim.orthogonal import orthogonalize_quickly
from fnlab.optim.schedules import Rate, as_schedule
from fnlab.optim.state import HYPER, counter, find, hyper

RULES = ("orthogonal", "rms", "sign")
BLOCK_ROWS = 128  # A matrix with over twice as many rows is orthogonalized in blocks of this many.
DAMPING = 0.15  # No momentum averages the gradient, so its weakest directions are mostly noise.
TABLE_GAIN = 0.45  # Scales the votes of a table, whose gradient is concentrated in a few rows.
# These two are in units of the threshold. The sign rule resets to 0 and saturates at 1.
MAX_RESET = 0.9  # How far past 0 a counter is reset when its trit flips.
SATURATION = 2.5  # The limit of a counter whose trit is already -1 or 1.
RESET_STEPS = 4  # The reset is this many typical steps short of `MAX_RESET`.


def updater(
    lr: Rate = 0.22,
    *,
    rule: str = "orthogonal",
    threshold: int | None = None,
    is_table: Callable[[str], bool] = lambda name: False,
    is_embedding: Callable[[str], bool] = lambda name: False,
    scale_gain: float = 0.1,
    weight_decay: float = 0.0,
    loss_steering: float = 0.0,
    seed: int = 0,
    float_optimizer: Transform | None = None,
) -> Transform:
    """An optimizer for packed parameters, whose state is one int8 counter for each weight.

    ```text
    u = the gradient, orthogonalized, and scaled to a root mean square of 1
    counter = counter + stochastic_round(-lr * threshold * u)
    where abs(counter) > threshold:  trit = trit + sign(counter), and the counter is reset
    ```

    A counter is reset to `max(0, 0.9 - 4 * lr)` of the opposite threshold, so that one noisy step
    cannot undo the flip. If the trit can go no further, the counter saturates at 2.5 thresholds.
    Unlike BitNet's training, this keeps no float copy of the weights. It is closest to Bop, which
    flips binary weights by a float average of their gradients.

    Args:
        lr: The typical vote as a share of the threshold: a number, or a schedule.
        rule: `"orthogonal"` first orthogonalizes the gradient, as Muon does, and `"rms"` does not.
            `"sign"` casts one vote a step whatever the rate, and resets the counter to 0.
        threshold: From 1 to 126. By default 50, or 3 for `"sign"`.
        is_table: Picks, by name, the embeddings and heads, which do better without orthogonalizing.
        is_embedding: Picks those tables of which a step reads some rows far more often than others.
            Their rare rows get more of the votes.
        scale_gain: A row's scale changes by about `lr * scale_gain` of itself. 0 fixes the scales.
        weight_decay: The scales shrink by `lr * scale_gain * weight_decay` a step.
        loss_steering: The rate is multiplied by `(previous loss / first loss) ** loss_steering`,
            with the ratio clamped to between 0.1 and 1.
        seed: Seeds the initial counters and the stochastic rounding.
        float_optimizer: An ordinary optimizer, such as `optim.adamw(1e-3)`, for the leaves that
            `pack` left as floats. Without one, every parameter must be packed.

    Returns:
        A transformation for `ternary.make_step`.

    Raises:
        ValueError: If a number is out of range, and from `init` if a parameter is not packed.

    Example:
        >>> from fnlab.methods import ternary
        >>> votes = updater().init(ternary.pack({"w": torch.ones(10, 4)}))["votes"]["w"]
        >>> votes.dtype, votes.shape
        (torch.int8, torch.Size([10, 4]))

    References:
        Helwegen et al., "Latent Weights Do Not Exist: Rethinking Binarized Neural Network
        Optimization", 2019.
    """
    if rule not in RULES:
        raise ValueError(f"the rule must be one of {', '.join(RULES)}, got {rule}")
    by_sign, schedule = rule == "sign", as_schedule(lr)
    if threshold is None:
        threshold = 3 if by_sign else 50
    require_that(lambda x: 1 <= x <= 126, "from 1 to 126", {"threshold": threshold})
    gains = {"scale_gain": scale_gain, "weight_decay": weight_decay, "loss_steering": loss_steering}
    require_at_least(0, **gains)
    limits = {
        "threshold": threshold,
        "depth": threshold if by_sign else min(127, round(SATURATION * threshold)),
    }

    def init(params: Tree) -> Tree:
        for name, leaf in tree.named_leaves(params, packing.is_packed).items():
            if not packing.is_packed(leaf):
                raise ValueError(
                    f"pure ternary training refuses {name}, a {leaf.dtype} leaf: pack it, or give "
                    "the updater a float_optimizer"
                )
        if not tree.leaves(params):
            raise ValueError("no parameter is packed: train floats alone with fnlab.make_step")
        votes_key, rounding_key = random.split(random.key(seed, device_of(params)))
        weights, spec = tree.flatten(params, is_leaf=packing.is_packed)
        # Counters start anywhere between the thresholds, so that trits flip from the first step.
        spread = 0 if by_sign else threshold
        votes = [
            _initial_votes(key, spread, packing.shape_of(packed))
            for key, packed in zip(random.split(votes_key, len(weights)), weights, strict=True)
        ]
        return {
            HYPER: hyper(params, **limits, **gains) | {"rate": hyper(params, **schedule.values)},
            **hyper(params, lr=0, first_loss=0, last_loss=0),
            "count": counter(params),
            "flips": counter(params),  # The number of trits that the last update changed.
            "key": rounding_key,
            "votes": tree.unflatten(spec, votes),
        }

    def update(
        grads: Tree, state: Tree, params: Tree, *, loss: Tensor | None = None
    ) -> tuple[Tree, Tree]:
        weights, spec = tree.flatten(params, is_leaf=packing.is_packed)
        if any(packing.is_packed(g) for g in spec.flatten_up_to(grads)):
            raise ValueError("the ternary updater needs the step from ternary.make_step")
        if loss is None and loss_steering:
            raise ValueError("loss_steering needs the loss: pass loss= on to the updater's update")
        names = list(tree.named_leaves(params, packing.is_packed))
        tables = [is_table(name) or is_embedding(name) for name in names]
        gradients = [
            g.reshape(packed["log_scale"].numel(), -1)
            for g, packed in zip(spec.flatten_up_to(grads), weights, strict=True)
        ]
        settings, counters = state[HYPER], spec.flatten_up_to(state["votes"])
        threshold, saturation = settings["threshold"], settings["depth"]
        loss_ratio = (state["last_loss"] / state["first_loss"]).nan_to_num(1).clamp(0.1, 1)
        scheduled = schedule.formula(state["count"], **settings["rate"])
        rate = loss_ratio ** settings["loss_steering"] * scheduled
        reset = (threshold * (MAX_RESET - RESET_STEPS * rate).clamp_min(0)).round()
        if by_sign:
            reset = torch.zeros_like(reset)

        hidden = [i for i, table in enumerate(tables) if rule == "orthogonal" and not table]
        small = [i for i in hidden if _is_small(gradients[i])]  # These are batched together.
        directions = tree.replace(
            gradients, small, orthogonalize_quickly([gradients[i] for i in small], DAMPING)
        )
        rounded = _stochastic_rounding(random.fold_in(state["key"], state["count"]), gradients)
        updates, flips = [], torch.zeros_like(state["flips"])
        for i, packed in enumerate(weights):
            if i in hidden and i not in small:  # Done here, so that one result exists at a time.
                direction = _orthogonalize_in_blocks(gradients[i])
            else:
                direction = directions[i]
            if is_embedding(names[i]):
                direction = _favour_rare_rows(direction)
            size = rate * threshold * (TABLE_GAIN if tables[i] else 1)
            votes = -direction.sign() if by_sign else rounded(-size * _unit_rms(direction))
            trits = packing.trits_of(packed)
            totals = counters[i].reshape(trits.shape).float() + votes
            moves, totals = _flip(trits, totals, threshold, saturation, reset)
            counters[i] = totals.to(torch.int8).reshape(counters[i].shape)
            scale_gradient = _unit_rms((gradients[i] * trits).sum(1, keepdim=True))
            scale_rate = -rate * settings["scale_gain"] * packing.OCTAVE / math.log(2)
            scale_change = rounded(scale_rate * (scale_gradient + settings["weight_decay"]))
            updates.append(_packed_update(packed, trits + moves, scale_change))
            flips = flips + moves.abs().sum(1).long().sum()

        state = state | {
            "count": state["count"] + 1,
            "votes": tree.unflatten(spec, counters),
            "flips": flips,
            "lr": rate.float(),
        }
        if loss is not None:
            first, last = state["first_loss"], loss.float()
            state |= {"first_loss": first.where(first != 0, last), "last_loss": last}
        return tree.unflatten(spec, updates), state

    pure = Transform(init, update)
    return with_float_leaves(pure, float_optimizer) if float_optimizer else pure


def last_flips(state: Tree) -> Tensor:
    """Return how many trits the last update changed, from a state that holds the updater's."""
    counts = find(state, "flips")
    if len(counts) != 1:
        raise ValueError(f"expected one ternary.updater in the optimizer, found {len(counts)}")
    return counts[0]


def _initial_votes(key: Tensor, spread: int, shape: tuple[int, ...]) -> Tensor:
    """Draw int8 counters in `[-spread, spread]`, piece by piece, since `randint` gives int64."""
    size = math.prod(shape)
    count = math.ceil(size / LARGE)
    if count > 1:
        allocator.release_freed_memory()
    keys = (random.part(key, i, count) for i in range(count))
    pieces = [
        random.randint(k, -spread, spread + 1, (math.ceil(size / count),)).char() for k in keys
    ]
    return torch.cat(pieces)[:size].reshape(shape)


def _is_small(gradient: Tensor) -> bool:
    return gradient.numel() < LARGE and min(gradient.shape) <= 2 * BLOCK_ROWS


def _orthogonalize_in_blocks(gradient: Tensor) -> Tensor:
    """Orthogonalize blocks of rows, so that the cost for each weight is the same at any width."""
    tall = gradient.shape[0] > gradient.shape[1]
    x = gradient.T if tall else gradient
    count = math.ceil(len(x) / BLOCK_ROWS)
    blocks = F.pad(x, (0, 0, 0, -len(x) % count)).unflatten(0, (count, -1))
    x = orthogonalize_quickly([blocks], DAMPING)[0].flatten(0, 1)[: len(x)]
    return x.T if tall else x


def _favour_rare_rows(gradient: Tensor) -> Tensor:
    """Divide each row by the square root of its root mean square."""
    return gradient * (_unit_rms(gradient).square().mean(1, keepdim=True) + 1e-3).rsqrt().sqrt()


def _stochastic_rounding(key: Tensor, matrices: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Return a function that rounds a matrix up or down at random, without bias.

    To save random numbers, an element's offset is its row's draw plus its column's, modulo 1.
    Such offsets are uniform and pairwise independent.
    """
    rows, columns = (max(x.shape[axis] for x in matrices) for axis in (0, 1))
    draws = random.uniform(key, (rows + columns,))

    def rounded(x: Tensor) -> Tensor:
        offsets = draws[: len(x), None] + draws[rows : rows + x.shape[1]]
        return (x + offsets - offsets.floor()).floor()

    return rounded


def _flip(
    trits: Tensor, counters: Tensor, threshold: Tensor, saturation: Tensor, reset: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the change of each trit, which is -1, 0 or 1, and the new counters."""
    direction = counters.sign() * (counters.abs() > threshold)
    moves = (trits + direction).clamp(-1, 1) - trits
    return moves, counters.clamp(-saturation, saturation).where(moves == 0, -moves * reset)


def _packed_update(packed: Packed, trits: Tensor, scale_change: Tensor) -> Packed:
    """Return the update that `apply_updates` adds to `packed` to give these trits and scales.

    uint8 arithmetic wraps around, so the difference of two bytes is always exact.
    """
    old, limit = packed["log_scale"], packing.MAX_LOG_SCALE
    log_scale = (old + scale_change.reshape(old.shape)).clamp(-limit, limit).short()
    stored = packing.to_bytes(trits).reshape(packed["trits"].shape)
    return {"trits": stored - packed["trits"], "log_scale": log_scale - old}


def _unit_rms(x: Tensor) -> Tensor:
    return x * (x.square().mean() + 1e-30).rsqrt()
