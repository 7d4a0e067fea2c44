"""Next-token losses and scores for any language model. A target below 0 is padding."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core.remat import remat
from fnlab.nn.layers import one_hot

MAX_LOGITS = 2**23  # The most logits that are held in memory at once on a CPU.
GPU_BYTES_PER_LOGIT = 128  # A GPU holds one logit at once for this many bytes of its memory.


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """`cap * tanh(logits / cap)`, written with the sigmoid, which is faster on a CPU."""
    return logits if cap is None else cap * (2 * (2 / cap * logits).sigmoid() - 1)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the cross-entropy at each position.

    Args:
        logits: `[..., vocab]`.
        targets: Token ids, `[...]`. A negative id is padding.

    Returns:
        The losses in nats, `[...]`, with 0 at padding.

    Example:
        >>> token_losses(torch.zeros(2, 4), torch.tensor([3, -1]))
        tensor([1.3863, 0.0000])
    """
    chosen = one_hot(targets, logits.shape[-1])
    return (logits.logsumexp(-1) - logits.where(chosen, 0).sum(-1)) * (targets >= 0)


def head_losses(hidden: Tensor, head: Tensor, targets: Tensor, cap: float | None) -> Tensor:
    """Compute `token_losses` of a linear head, without holding all of its logits in memory.

    The logits are computed a chunk of positions at a time, and again in the backward pass.

    Args:
        hidden: The last hidden states, `[..., width]`.
        head: The head's weight, `[vocab, width]`.
        targets: Token ids, `[...]`. A negative id is padding.
        cap: The logits are `cap * tanh(hidden @ head.T / cap)`. None leaves them uncapped.

    Returns:
        The losses in nats, `[...]`, with 0 at padding.

    Example:
        >>> head_losses(torch.zeros(2, 8), torch.zeros(4, 8), torch.tensor([3, -1]), cap=15.0)
        tensor([1.3863, 0.0000])

    References:
        Gemma Team, "Gemma 2: Improving Open Language Models at a Practical Size", 2024,
        arXiv:2408.00118, for the soft cap.
    """

    def chunk_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        return token_losses(soft_cap(F.linear(hidden, head), cap), targets)

    max_logits = MAX_LOGITS
    if hidden.is_cuda:
        max_logits = (
            torch.cuda.get_device_properties(hidden.device).total_memory // GPU_BYTES_PER_LOGIT
        )
    rows = max(1, max_logits // len(head))
    if targets.numel() <= rows:
        return chunk_losses(hidden, head, targets)
    parts = zip(hidden.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True)
    return torch.cat([remat(chunk_losses)(h, head, y) for h, y in parts]).reshape(targets.shape)


def mean_loss(losses: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Average the losses of the targets that are not padding.

    Args:
        losses: The result of `token_losses`.
        targets: Token ids of the same shape. A negative id is padding.

    Returns:
        The `(loss, metrics)` pair that a `loss_fn` returns. `metrics["weight"]` is the number of
            real targets, by which micro-batches and ranks are weighted.

    Example:
        >>> mean_loss(torch.tensor([3.0, 0.0]), torch.tensor([7, -1]))
        (tensor(3.), {'weight': tensor(1)})
    """
    count = (targets >= 0).sum()
    return losses.sum() / count.clamp_min(1), {"weight": count}


def nats_per_byte(
    losses: Callable[[Tensor], Tensor], windows: Iterable[Tensor], token_bytes: np.ndarray
) -> float:
    """Score a model in nats per byte of text, which can be compared across tokenizers.

    Document separators are not text, so they are not scored.

    Args:
        losses: A function from windows `[batch, context + 1]` to the loss of each target, `[batch,
            context]`.
        windows: The batches of `fnlab.data.scoring_windows`.
        token_bytes: The number of bytes in each token, `[vocab]`: the tokenizer's `token_bytes`.

    Returns:
        The sum of the losses, divided by the number of bytes in the targets.

    Example:
        >>> windows = [torch.tensor([[0, 1, 1]])]
        >>> nats_per_byte(lambda rows: torch.ones(1, 2), windows, np.array([1, 4]))
        0.25
    """
    sizes, nats, count = torch.tensor(token_bytes), 0.0, 0
    for rows in windows:
        targets = rows[:, 1:].cpu()
        counted = sizes[targets.clamp_min(0)] * (targets >= 0)
        nats += losses(rows).cpu()[counted > 0].double().sum().item()
        count += int(counted.sum())
    return nats / max(1, count)
