"""The one attention."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core.layers import fused_attention_suits

HIDDEN = -1e30  # A masked score. Unlike minus infinity, it leaves a row with no keys finite.


def attention(
    q: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], mask: Tensor | None = None
) -> Tensor:
    """One softmax over several sources of keys and values, as if they lay end to end.

    Tensors are `[batch, heads, length, size]`, and keys and values may have fewer heads. `mask` is
    `[batch or 1, 1, queries or 1, all keys]`, and true where a query looks.
    """
    groups, lengths = q.shape[1] // keys[0].shape[1], [k.shape[2] for k in keys]
    if fused_attention_suits(q.shape[2] * sum(lengths)):
        k, v = _joined(keys, 2), _joined(values, 2)
        if not q.is_cpu:  # There, the kernel that takes a mask takes no groups.
            k, v = (x.repeat_interleave(groups, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] > k.shape[1])
    if q.shape[2] > 1:  # For a single query, as in decoding, this copy would cost the most.
        keys, values = [_joined(keys, 2)], [_joined(values, 2)]
    folded = q.unflatten(1, (-1, groups)).flatten(2, 3)  # A group's queries share one matmul.
    scores = _joined([folded @ k.mT for k in keys], -1).unflatten(2, (groups, -1))
    scores = scores * q.shape[-1] ** -0.5
    if mask is not None:
        scores = scores + torch.where(mask, 0, HIDDEN)[:, :, None]
    weights = scores.softmax(-1).flatten(2, 3)
    parts = weights.split(lengths, -1) if len(values) > 1 else [weights]
    first, *rest = (w @ v for w, v in zip(parts, values, strict=True))
    return sum(rest, first).reshape(q.shape)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis) if len(parts) > 1 else parts[0]
