"""Batches of windows over a token array. A row holds `context` inputs and one more target."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

PADDING = -1
PLANNED_WINDOWS = 4096  # Shuffled at once, which spreads numpy's overhead over many steps.


def random_windows(
    tokens: np.ndarray, context: int, batch_size: int, seed: int
) -> Callable[[int], Tensor]:
    """A pure function from a step to an int64 batch [batch_size, context + 1].

    Each epoch cuts the tokens at a fresh offset into windows whose targets do not overlap, and
    visits each once in a fresh order. The order is computed, so it takes no memory.
    """
    _check(tokens, context + 1, context=context, batch_size=batch_size)
    windows = sliding_window_view(np.asarray(tokens), context + 1)
    count = max(1, len(tokens) // context - 1)  # One fewer than would fit leaves room to shift.
    offsets = len(tokens) - count * context
    steps = max(1, PLANNED_WINDOWS // batch_size)
    seed_key = _mix(np.array([seed % 2**64], np.uint64))

    @lru_cache(maxsize=2)
    def plan(block: int) -> np.ndarray:
        size = steps * batch_size
        epoch, place = np.divmod(
            np.arange(block * size, (block + 1) * size, dtype=np.uint64), count
        )
        keys = _mix(seed_key + epoch)
        starts = _shuffle(place, count, keys) * context + keys % offsets
        return starts.astype(np.int64).reshape(steps, batch_size)

    def batch(step: int) -> Tensor:
        block, row = divmod(int(step), steps)
        return torch.from_numpy(windows[plan(block)[row]].astype(np.int64))

    return batch


def scoring_windows(
    tokens: np.ndarray,
    context: int,
    batch_size: int,
    max_tokens: int | None = None,
    spread: bool = False,
) -> Iterator[Tensor]:
    """Int64 batches [batch_size, context + 1] with each token after the first as a target once.

    The last batch is padded with -1, in inputs as in targets. `max_tokens` caps the targets: to
    the first ones, or with `spread` to windows spaced evenly over all the tokens.
    """
    targets = len(tokens) - 1
    cap = targets if max_tokens is None else min(targets, max_tokens)
    _check(tokens, 2, context=context, batch_size=batch_size, max_tokens=cap)
    count = -(-cap // context)
    span = -(-targets // context) if spread else count

    def batch(first: int) -> Tensor:
        rows = np.full((batch_size, context + 1), PADDING, np.int64)
        for row, index in zip(rows, range(first, count), strict=False):
            start = index * span // count * context
            length = min(context, cap - index * context) + 1
            row[:length] = tokens[start : start + length]
        return torch.from_numpy(rows)

    return map(batch, range(0, count, batch_size))


def _check(tokens: np.ndarray, needed: int, **sizes: int) -> None:
    if len(tokens) < needed:
        raise ValueError(
            f"a window needs at least {needed:,} tokens, but there are {len(tokens):,}"
        )
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}")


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
            left, right = right, left ^ (_mix(key + (right << 2 | turn)) & mask)
        places[pending] = left << bits | right
        pending = pending[places[pending] >= count]
    return places


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's hash, on uint64."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
