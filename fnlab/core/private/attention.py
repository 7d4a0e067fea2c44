"""The CPU's fused attention as two plain functions, for layers that write their own backward."""

import math

import torch
from torch import Tensor

from fnlab.core.private import compat


def _scores(q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
    dtype = torch.promote_types(q.dtype, torch.float32)
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)  # Heads may share their keys.
    return q.to(dtype) @ k.to(dtype).mT / math.sqrt(q.shape[-1]) + bias


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = _scores(q, k, bias)
    logsumexp = scores.logsumexp(-1).nan_to_num(neginf=0.0)  # A row may have no key to see.
    weights = (scores - logsumexp[..., None]).exp()
    return weights.to(v.dtype) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1), logsumexp


def _plain_backward(*tensors: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad, q, k, v, out, logsumexp = tensors
    group = q.shape[1] // k.shape[1]
    weights = (_scores(q, k, bias) - logsumexp[..., None]).exp().to(v.dtype)
    grad_weights = grad @ v.repeat_interleave(group, 1).mT
    grad_scores = weights * (grad_weights - (grad * out).sum(-1, keepdim=True))
    grad_scores = grad_scores / math.sqrt(q.shape[-1])
    return (
        grad_scores @ k.repeat_interleave(group, 1),
        (grad_scores.mT @ q).unflatten(1, (-1, group)).sum(2),
        (weights.mT @ grad).unflatten(1, (-1, group)).sum(2),
    )


@compat.or_else(_plain_forward)
def flash_forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The attention's output, and the logsumexp of each query's scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)


@compat.or_else(_plain_backward)
def flash_backward(*tensors: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, given `(grad_output, q, k, v, output, logsumexp)`."""
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(*tensors, 0.0, False, attn_mask=bias)
