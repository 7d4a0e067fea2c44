"""What a segment's output is judged by."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.methods.language import token_losses
from fnlab.nn.layers import one_hot


class Score(NamedTuple):
    """Each is `[batch, ...]`, with an entry for each target.

    A unit should halt once all its targets are `correct`. Those that are not `real` are padding.
    """

    losses: Tensor
    correct: Tensor
    real: Tensor | None = None


Scorer = Callable[[Tree, Tree], Score]  # (output, batch)


def classification(logits: Tensor, targets: Tensor, *, stablemax: bool = False) -> Score:
    """Cross-entropy, where a target below 0 is padding.

    Stablemax puts `1 + x`, or `1 / (1 - x)` below 0, in the place of softmax's `exp(x)`.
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
