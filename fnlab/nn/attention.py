"""The one attention, and the one place that chooses how it is computed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import private

HIDDEN = -1e30  # A masked score. Unlike minus infinity, it leaves a row with no keys finite.
MAX_PLAIN_KEYS = 320


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Softmax attention on `[batch, heads, length, size]`. `mask` is true where a query looks."""
    # The fused kernel has no rule for vmap. On a CPU, compiled matmuls beat it at short lengths.
    short = q.is_cpu and private.is_tracing() and k.shape[-2] <= MAX_PLAIN_KEYS
    if not (short or private.transforms()):
        return F.scaled_dot_product_attention(q, k, v, mask)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return (scores if mask is None else scores + torch.where(mask, 0, HIDDEN)).softmax(-1) @ v
