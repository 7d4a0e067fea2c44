"""Attention as plain operators, for the cases that torch's fused kernel does not serve.

Both `fnlab.nn.attention` and a module's own calls of `scaled_dot_product_attention` come here.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fnlab.core import private

MASKED_SCORE = -1e30  # Unlike minus infinity, it keeps a row finite if all its keys are masked.
MAX_UNFUSED_SCORES = 2**17  # Compiled code uses the fused kernel above this many scores a head.


def prefers_fused_kernel(num_scores: int) -> bool:
    """Whether to call torch's fused attention, given the number of scores in one head.

    The fused kernel has no rule for `vmap`. At short lengths, compiled matmuls are faster on a CPU,
    and on a GPU they are deterministic, which the fused backward pass is not.
    """
    short = private.is_tracing() and num_scores <= MAX_UNFUSED_SCORES
    return not (short or private.transforms())


def unfused_attention(
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Compute one softmax over several sources of keys and values, as if they were concatenated.

    Args:
        q: Queries, `[..., heads, queries, size]`.
        keys: For each source, `[..., kv_heads, length, size]`, where `kv_heads` divides `heads`.
        values: For each source, `[..., kv_heads, length, value_size]`.
        mask: `[..., heads or 1, queries or 1, all keys]`. Either booleans that are true where a
            query may attend, or floats that are added to the scores.
        scale: Multiplies the scores. The default is `size ** -0.5`.
        dropout: Applied to the attention weights.

    Returns:
        `[..., heads, queries, value_size]`.
    """
    groups, lengths = q.shape[-3] // keys[0].shape[-3], [k.shape[-2] for k in keys]
    if q.shape[-2] > 1:  # For a single query, as in decoding, this copy would be the main cost.
        keys, values = [concatenate(keys, -2)], [concatenate(values, -2)]
    # The query heads that share a key head also share one matmul.
    grouped = q.unflatten(-3, (-1, groups)).flatten(-3, -2)
    scores = concatenate([grouped @ k.mT for k in keys], -1).unflatten(-2, (groups, -1))
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        bias = torch.where(mask, 0, MASKED_SCORE) if mask.dtype == torch.bool else mask
        scores = scores + bias.unflatten(-3, (-1, min(groups, mask.shape[-3])))
    weights = scores.softmax(-1).flatten(-3, -2)
    if dropout:
        weights = dropout(weights)
    weights = weights.to(values[0].dtype)
    parts = weights.split(lengths, -1) if len(values) > 1 else [weights]
    first, *rest = (w @ v for w, v in zip(parts, values, strict=True))
    output = sum(rest, first)
    return output.reshape(*output.shape[:-3], *q.shape[-3:-1], output.shape[-1])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`torch.cat`, but a single tensor is returned without a copy."""
    return torch.cat(list(parts), axis) if len(parts) > 1 else parts[0]
