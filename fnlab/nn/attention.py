"""The attention that all of fnlab's models use."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fnlab.core.attention import concatenate, prefers_fused_kernel, unfused_attention


def attention(
    q: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], mask: Tensor | None = None
) -> Tensor:
    """Compute one softmax over several sources of keys and values, as if they were concatenated.

    It uses torch's fused kernel where that is faster, and plain matmuls elsewhere.

    Args:
        q: Queries, `[batch, heads, queries, size]`.
        keys: For each source, `[batch, kv_heads, length, size]`, where `kv_heads` divides `heads`.
        values: For each source, a tensor with the shape of its keys.
        mask: `[batch or 1, 1, queries or 1, all keys]`, true where a query may attend.

    Returns:
        A tensor with the shape of `q`.

    Example:
        >>> import torch
        >>> q, image, text = torch.ones(1, 4, 5, 8), torch.ones(1, 2, 5, 8), torch.ones(1, 2, 3, 8)
        >>> attention(q, [image, text], [image, text]).shape
        torch.Size([1, 4, 5, 8])

    References:
        Vaswani et al., "Attention Is All You Need", 2017. Ainslie et al., "GQA: Training
        Generalized Multi-Query Transformer Models from Multi-Head Checkpoints", 2023.
    """
    # The fused kernel needs the sources joined, and for one query that copy is the main cost.
    copy_dominates = q.shape[2] == 1 and len(keys) > 1 and q.is_cpu
    if copy_dominates or not prefers_fused_kernel(q.shape[2] * sum(k.shape[2] for k in keys)):
        return unfused_attention(q, keys, values, mask)
    k, v = concatenate(keys, 2), concatenate(values, 2)
    if not q.is_cpu:  # On a GPU, the kernel that takes a mask does not take grouped heads.
        groups = q.shape[1] // k.shape[1]
        k, v = (x.repeat_interleave(groups, 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] > k.shape[1])
