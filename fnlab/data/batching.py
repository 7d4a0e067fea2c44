"""Batches as pure functions of (data, seed, step), so that resuming needs no loader state."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from fnlab.core import tree
from fnlab.core.tree import Tree

PLANNED = 4096  # Places shuffled at once, which spreads numpy's overhead over many steps.


def batches(arrays: Tree, batch_size: int, seed: int = 0) -> Callable[[int], Tree]:
    """A function from the step to random rows of a tree of arrays or tensors, as tensors.

    Each epoch visits each row once, in a fresh order.

    >>> batches({"x": np.zeros((10, 3))}, 4)(0)["x"].shape
    torch.Size([4, 3])
    """
    draw = shuffled(_length(arrays), batch_size, seed)
    return lambda step: take(arrays, draw(step)[0])


def in_order(count: int, batch_size: int) -> Iterator[np.ndarray]:
    """The numbers below `count`, a batch at a time."""
    return (np.arange(i, min(count, i + batch_size)) for i in range(0, count, batch_size))


def take(arrays: Tree, rows: np.ndarray) -> Tree:
    """Some rows of each array, as tensors."""
    index = torch.from_numpy(rows)

    def taken(x: Any) -> torch.Tensor:
        is_tensor = isinstance(x, torch.Tensor)
        return x.index_select(0, index.to(x.device)) if is_tensor else torch.as_tensor(x[rows])

    return tree.map(taken, arrays)


def shuffled(count: int, batch_size: int, seed: int) -> Callable[[int], tuple[Any, Any]]:
    """A function from the step to rows below `count`, and a random uint64 for each row's epoch.

    The order is computed, so it takes no memory.
    """
    require_batch(batch_size, count)
    steps = max(1, PLANNED // batch_size)
    seed_key = mix_bits(np.array([seed % 2**64], np.uint64))

    @lru_cache(maxsize=2)
    def plan(block: int) -> tuple[np.ndarray, np.ndarray]:
        size = steps * batch_size
        places = np.arange(block * size, (block + 1) * size, dtype=np.uint64)
        keys = mix_bits(seed_key + places // count)
        rows = _shuffle(places % count, count, keys).astype(np.int64)
        return rows.reshape(steps, batch_size), keys.reshape(steps, batch_size)

    def draw(step: int) -> tuple[np.ndarray, np.ndarray]:
        block, row = divmod(int(step), steps)
        rows, keys = plan(block)
        return rows[row], keys[row]

    return draw


def require_batch(batch_size: int, count: int) -> None:
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    if batch_size > count:
        raise ValueError(f"batch_size is {batch_size:,}, but there are only {count:,} examples")


def _length(arrays: Tree) -> int:
    lengths = {name: len(x) for name, x in tree.named_leaves(arrays).items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"the arrays must have one length, got {lengths}")
    return next(iter(lengths.values()))


def _shuffle(places: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Where each key's permutation of range(count) sends each place.

    A Feistel network permutes a range of a power of four, and is applied again to what lands
    beyond `count`.
    """
    bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    places, pending = places.copy(), np.arange(len(places))
    while len(pending):
        left, right, key = places[pending] >> bits, places[pending] & mask, keys[pending]
        for turn in range(4):
            left, right = right, left ^ (mix_bits(key + (right << 2 | turn)) & mask)
        places[pending] = left << bits | right
        pending = pending[places[pending] >= count]
    return places


def mix_bits(x: np.ndarray) -> np.ndarray:
    """SplitMix64's hash, on uint64."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
