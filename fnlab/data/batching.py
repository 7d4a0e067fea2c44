"""Batches as pure functions of (data, seed, step), so that resuming needs no loader state."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from fnlab.core import tree
from fnlab.core.ranges import require_at_least
from fnlab.core.tree import Tree

SHUFFLE_BLOCK = 4096  # Positions shuffled at once, to spread numpy's overhead.


@dataclass(frozen=True)
class Batches:
    """A function from the step to a batch, which also tells `fit` how long an epoch is."""

    make: Callable[[int], Tree]
    steps_per_epoch: float

    def __call__(self, step: int) -> Tree:
        return self.make(step)


def batches(arrays: Tree, batch_size: int, seed: int = 0) -> Batches:
    """Make a function from the step to a random batch of rows.

    Each epoch visits each row once, in a new order. A batch depends only on the seed and the step,
    so a resumed run gets the same batches.

    Args:
        arrays: A tree of numpy arrays or tensors, each `[rows, ...]` with the same number of rows.
        batch_size: The number of rows in a batch.
        seed: Chooses the order.

    Returns:
        A function from the step to the same tree, with tensors `[batch_size, ...]`. Its attribute
            `steps_per_epoch` is the number of rows divided by `batch_size`.

    Raises:
        ValueError: If the arrays differ in length, or have fewer rows than `batch_size`.

    Example:
        >>> batches({"x": np.zeros((10, 3))}, 4)(0)["x"].shape
        torch.Size([4, 3])
    """
    lengths = {name: len(x) for name, x in tree.named_leaves(arrays).items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"the arrays must have one length, got {lengths}")
    count = max(lengths.values())
    draw = shuffled(count, batch_size, seed)
    return Batches(lambda step: take(arrays, draw(step)[0]), count / batch_size)


def in_order(count: int, batch_size: int) -> Iterator[np.ndarray]:
    """Yield the numbers below `count` in order, `batch_size` at a time."""
    return (np.arange(i, min(count, i + batch_size)) for i in range(0, count, batch_size))


def take(arrays: Tree, rows: np.ndarray) -> Tree:
    """Select the same rows from each array of a tree, as tensors."""
    index = torch.from_numpy(rows)

    def take_rows(x: np.ndarray | torch.Tensor) -> torch.Tensor:
        if isinstance(x, torch.Tensor):
            return x.index_select(0, index.to(x.device))
        return torch.as_tensor(x[rows])

    return tree.map(take_rows, arrays)


def shuffled(
    count: int, batch_size: int, seed: int
) -> Callable[[int], tuple[np.ndarray, np.ndarray]]:
    """Make a function from the step to random row numbers, for data that you index yourself.

    Each epoch visits each row once. The permutation is computed, so it takes no memory.

    Args:
        count: The number of rows.
        batch_size: The number of rows in a batch.
        seed: Chooses the order.

    Returns:
        A function from the step to two arrays `[batch_size]`. The first has the rows, as int64. The
            second has a random uint64 that is the same for all rows of one epoch.

    Raises:
        ValueError: If `batch_size` is below 1 or above `count`.

    Example:
        >>> rows, _ = shuffled(count=4, batch_size=4, seed=0)(0)
        >>> sorted(rows.tolist())
        [0, 1, 2, 3]
    """
    require_batch(batch_size, count)
    steps = max(1, SHUFFLE_BLOCK // batch_size)
    seed_key = mix_bits(np.array([seed % 2**64], np.uint64))

    @lru_cache(maxsize=2)
    def plan(block: int) -> tuple[np.ndarray, np.ndarray]:
        size = steps * batch_size
        positions = np.arange(block * size, (block + 1) * size, dtype=np.uint64)
        keys = mix_bits(seed_key + positions // count)
        rows = _shuffle(positions % count, count, keys).astype(np.int64)
        return rows.reshape(steps, batch_size), keys.reshape(steps, batch_size)

    def draw(step: int) -> tuple[np.ndarray, np.ndarray]:
        block, row = divmod(int(step), steps)
        rows, keys = plan(block)
        return rows[row], keys[row]

    return draw


def shuffled_groups(
    groups: Sequence[np.ndarray], batch_size: int, seed: int
) -> Callable[[int], np.ndarray]:
    """Make a function from the step to a random batch of the members of one group.

    The groups take turns, each as often as its size deserves, so all members are seen equally
    often. A group that is smaller than a batch fills it with repeats.
    """
    require_batch(batch_size, sum(map(len, groups)))
    # In a cycle, a group has one turn for each of its members, and its turns are evenly spaced.
    numbers = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    turns = np.concatenate([np.arange(len(group)) for group in groups])
    order = np.argsort((turns + 0.5) / np.bincount(numbers)[numbers], stable=True)
    draws = [shuffled(len(x) * math.ceil(batch_size / len(x)), batch_size, seed) for x in groups]

    def draw(step: int) -> np.ndarray:
        cycle, place = divmod(step, len(order))
        number, turn = int(numbers[order[place]]), int(turns[order[place]])
        group = groups[number]
        return group[draws[number](cycle * len(group) + turn)[0] % len(group)]

    return draw


def require_batch(batch_size: int, count: int) -> None:
    """Refuse a batch size that `count` examples cannot fill."""
    require_at_least(1, batch_size=batch_size)
    if batch_size > count:
        raise ValueError(f"batch_size is {batch_size:,}, but there are only {count:,} examples")


def _shuffle(positions: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Map each position through the permutation of `range(count)` that its key chooses.

    A Feistel network permutes a range whose size is a power of four. It is applied again to any
    result at or beyond `count`, which is known as cycle walking.
    """
    bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    positions, pending = positions.copy(), np.arange(len(positions))
    while len(pending):
        left, right, key = positions[pending] >> bits, positions[pending] & mask, keys[pending]
        for round_number in range(4):
            left, right = right, left ^ (mix_bits(key + (right << 2 | round_number)) & mask)
        positions[pending] = left << bits | right
        pending = pending[positions[pending] >= count]
    return positions


def mix_bits(x: np.ndarray) -> np.ndarray:
    """SplitMix64's hash, on uint64."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
