"""The one attention, and the one place that chooses how it is computed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import private

HIDDEN = -1e30  # A masked score. Unlike minus infinity, it leaves a row with no keys finite.
MAX_PLAIN_SCORES = 2**17


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Softmax attention on `[batch, heads, length, size]`. Keys and values may have fewer heads.

    `mask` is `[batch or 1, 1, queries or 1, keys]`, and true where a query looks.
    """
    groups = q.shape[1] // k.shape[1]
    # The fused kernel has no rule for vmap. On a CPU, compiled matmuls beat it at short lengths.
    short = q.is_cpu and private.is_tracing() and q.shape[2] * k.shape[2] <= MAX_PLAIN_SCORES
    if not (short or private.transforms()):
        if not q.is_cpu:  # There, the kernel that takes a mask takes no groups.
            k, v = (x.repeat_interleave(groups, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] > k.shape[1])
    folded = q.unflatten(1, (-1, groups)).flatten(2, 3)  # A group's queries share one matmul.
    scores = (folded @ k.mT).unflatten(2, (groups, -1)) * q.shape[-1] ** -0.5
    if mask is not None:
        scores = scores + torch.where(mask, 0, HIDDEN)[:, :, None]
    return (scores.softmax(-1).flatten(2, 3) @ v).reshape(q.shape)
