"""Batches of windows over a token array. A row holds `context` inputs and one more target."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from fnlab.data.batching import shuffled

PADDING = -1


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
    draw = shuffled(count, batch_size, seed)

    def batch(step: int) -> Tensor:
        rows, keys = draw(step)
        starts = rows * context + (keys % offsets).astype(np.int64)
        return torch.from_numpy(windows[starts].astype(np.int64))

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
