"""The one attention, and the one place that chooses how it is computed."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import private

HIDDEN = -1e30  # A masked score. Unlike minus infinity, it leaves a row with no keys finite.


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Softmax attention on `[batch, heads, length, size]`. `mask` is true where a query may look."""
    # The fused kernel has no rule for vmap, and no second derivative.
    if not (private.transforms() or (os.environ.get("MATH") and private.is_tracing())):
        return F.scaled_dot_product_attention(q, k, v, mask)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return (scores if mask is None else scores + torch.where(mask, 0, HIDDEN)).softmax(-1) @ v
