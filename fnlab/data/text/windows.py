"""Batches of windows over a token array. A row holds `context` inputs and one more target."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from fnlab.core.ranges import require_at_least
from fnlab.data.batching import shuffled

PADDING = -1


def unscored(ids: np.ndarray) -> np.ndarray:
    """Mark tokens that a model reads but is not scored on, such as those of a prompt.

    They become negative, like padding, so that no loss counts them. `token_ids` undoes it.
    """
    return PADDING - 1 - ids


def token_ids(tokens: Tensor) -> Tensor:
    """The ids of tokens, of which `unscored` may have marked some. Padding stays as it is."""
    return tokens.where(tokens >= PADDING, PADDING - 1 - tokens)


def random_windows(
    tokens: np.ndarray, context: int, batch_size: int, seed: int
) -> Callable[[int], Tensor]:
    """Make a function from the step to a batch of training windows.

    Each epoch cuts the tokens at a new random offset into windows whose targets do not overlap, and
    visits each window once in a new order. A batch depends only on the seed and the step.

    Args:
        tokens: Token ids with one axis, such as the first result of `Corpus.split`.
        context: The number of inputs in a window.
        batch_size: The number of windows in a batch.
        seed: Chooses the offsets and the order.

    Returns:
        A function from the step to int64 `[batch_size, context + 1]`. The inputs are `rows[:,
            :-1]`, and the targets are `rows[:, 1:]`.

    Raises:
        ValueError: If the tokens cannot fill a batch.

    Example:
        >>> random_windows(np.arange(100), context=8, batch_size=2, seed=0)(0).shape
        torch.Size([2, 9])
    """
    _require_sizes(tokens, context + 1, context=context, batch_size=batch_size)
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
    """Cut tokens into windows in which every token after the first is a target exactly once.

    Args:
        tokens: Token ids with one axis, such as the second result of `Corpus.split`.
        context: The number of inputs in a window.
        batch_size: The number of windows in a batch.
        max_tokens: The most targets to score. By default these are the first ones.
        spread: Take the `max_tokens` targets from windows spaced evenly over all of the tokens.

    Returns:
        An iterator of int64 `[batch_size, context + 1]`. The last batch is padded with -1.

    Raises:
        ValueError: If there are fewer than 2 tokens, or a size is below 1.

    Example:
        >>> next(scoring_windows(np.arange(5), context=3, batch_size=2)).tolist()
        [[0, 1, 2, 3], [3, 4, -1, -1]]
    """
    targets = len(tokens) - 1
    cap = targets if max_tokens is None else min(targets, max_tokens)
    _require_sizes(tokens, 2, context=context, batch_size=batch_size, max_tokens=cap)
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


def _require_sizes(tokens: np.ndarray, needed: int, **sizes: int) -> None:
    if len(tokens) < needed:
        raise ValueError(
            f"a window needs at least {needed:,} tokens, but there are {len(tokens):,}"
        )
    require_at_least(1, **sizes)
