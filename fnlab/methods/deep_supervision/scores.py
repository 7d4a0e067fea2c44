"""The loss and the correctness of a segment's output."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.methods.language import token_losses
from fnlab.nn.layers import one_hot


class Score(NamedTuple):
    """The score of a segment's output. Each field is `[batch, ...]`, with an entry for each target.

    Attributes:
        losses: The loss of each target.
        correct: Whether each target was predicted. A unit learns to halt once all of its are.
        real: False where a target is padding. None means that there is no padding.
    """

    losses: Tensor
    correct: Tensor
    real: Tensor | None = None


type Scorer = Callable[[Tree, Tree], Score]
"""A function `(output, batch) -> Score`, which scores the output of one segment."""


def classification(logits: Tensor, targets: Tensor, *, stablemax: bool = False) -> Score:
    """Score logits by their cross-entropy, and by whether the target is the likeliest class.

    Args:
        logits: `[batch, ..., classes]`.
        targets: Class ids, `[batch, ...]`. A negative id is padding.
        stablemax: Replace the softmax's `exp(x)` with `1 + x`, or with `1 / (1 - x)` below 0.

    Returns:
        A `Score` with the shape of `targets`. A tie for the likeliest class counts as wrong.

    Example:
        >>> classification(torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 1])).correct
        tensor([ True, False])

    References:
        Prieto et al., "Grokking at the Edge of Numerical Stability", 2025, arXiv:2501.04697, for
        stablemax.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    chosen = one_hot(targets, logits.shape[-1])
    # As argmax would say, except that a tie is wrong.
    correct = logits.where(chosen, 0).sum(-1) > logits.masked_fill(chosen, -torch.inf).amax(-1)
    losses = token_losses(stablemax_logits(logits) if stablemax else logits, targets)
    return Score(losses, correct, targets >= 0)


def stablemax_logits(x: Tensor) -> Tensor:
    """The logits whose softmax is the stablemax of `x`."""
    sign = torch.where(x < 0, -1, 1)  # Not a clamp, whose slope at 0 depends on torch's version.
    return sign * (sign * x).log1p()
