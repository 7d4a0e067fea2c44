"""Next-token losses and scores for any language model. A target below 0 is padding."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core.remat import remat
from fnlab.nn.layers import one_hot

MAX_LOGITS = 2**23  # Held at once on a CPU.
BYTES_A_LOGIT = 128  # Of a GPU's whole memory, for each logit that it holds at once.


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """`cap * tanh(logits / cap)`, spelled with the sigmoid, which a CPU computes much faster."""
    return cap * (2 * (2 / cap * logits).sigmoid() - 1)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each position's cross-entropy, and 0 at padding."""
    chosen = one_hot(targets, logits.shape[-1])
    return (logits.logsumexp(-1) - logits.where(chosen, 0).sum(-1)) * (targets >= 0)


def head_losses(hidden: Tensor, head: Tensor, targets: Tensor, cap: float) -> Tensor:
    """`token_losses` of the capped logits `hidden @ head.T`, of which only a piece ever exists."""

    def piece(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        return token_losses(soft_cap(F.linear(hidden, head), cap), targets)

    most = MAX_LOGITS
    if hidden.is_cuda:
        most = torch.cuda.get_device_properties(hidden.device).total_memory // BYTES_A_LOGIT
    rows = max(1, most // len(head))
    if targets.numel() <= rows:
        return piece(hidden, head, targets)
    parts = zip(hidden.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True)
    return torch.cat([remat(piece)(h, head, y) for h, y in parts]).reshape(targets.shape)


def mean_loss(losses: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean over real targets, with their count as the weight: what a `loss_fn` returns."""
    count = (targets >= 0).sum()
    return losses.sum() / count.clamp_min(1), {"weight": count}


def nats_per_byte(
    losses: Callable[[Tensor], Tensor], windows: Iterable[Tensor], token_bytes: Any
) -> float:
    """The score of `scoring_windows`, given the function from a batch to each target's loss.

    Separators are not text, so they are not scored.
    """
    sizes, nats, count = torch.tensor(token_bytes), 0.0, 0
    for rows in windows:
        targets = rows[:, 1:].cpu()
        counted = sizes[targets] * (targets >= 0)
        nats += losses(rows).cpu()[counted > 0].double().sum().item()
        count += int(counted.sum())
    return nats / max(1, count)
