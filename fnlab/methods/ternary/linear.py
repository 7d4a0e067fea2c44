"""Linear layers that read packed trits, so that no float weight waits for the backward pass."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import private, scope
from fnlab.core.extras import require
from fnlab.methods.ternary.packing import LARGE, unpack

BACKENDS = ("auto", "torch", "triton")
# Up to here a matmul waits for the weights, which packing makes twenty times smaller.
FEW_ROWS = 64


def with_packed_matmuls(fn: Callable[..., Any], backend: str = "auto") -> Callable[..., Any]:
    """`fn`, whose linear layers go back to the trits of any weight that `unpack` made.

    `"torch"` unpacks a large weight just before each use. `"triton"` multiplies straight from the
    trits, and `"auto"` does that in compiled code on CUDA for a few rows at a time, as in sampling.
    """
    if backend not in BACKENDS:
        raise ValueError(f"the backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    if backend == "triton":
        require("triton")

    @functools.wraps(fn)
    def packed(*args: Any, **kwargs: Any) -> Any:
        with _Packed(backend):
            return fn(*args, **kwargs)

    return packed


class _Packed(scope.Scope):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend

    def call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        if fn is not F.linear or kwargs or not hasattr(args[1], "packed") or private.transforms():
            return fn(*args, **kwargs)
        x, weight, *bias = args
        triton = self._uses_triton(x)
        deferred = weight.numel() >= LARGE and (private.is_tracing() or not any(weight.stride()))
        if weight.ndim != 2 or not (triton or deferred):
            return fn(*args)
        y = _Linear.apply(x, weight, weight.packed, _by_triton if triton else _by_unpacking)
        return y if not bias or bias[0] is None else y + bias[0]

    def _uses_triton(self, x: Tensor) -> bool:
        if self.backend == "auto":
            # An eager call needs no Triton, so it works wherever compiling does not.
            few = x.is_cuda and private.is_tracing() and x.shape[:-1].numel() <= FEW_ROWS
            return few and importlib.util.find_spec("triton") is not None
        check_backend(self.backend, x.device)
        return self.backend == "triton"


def check_backend(backend: str, device: torch.device) -> None:
    """Refuse a backend that cannot run on the device."""
    if backend == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("the triton backend needs a GPU, or TRITON_INTERPRET=1 to try it slowly")


class _Linear(torch.autograd.Function):
    """`x @ weight.T`, where `weight` only receives the gradient. `jit` never computes it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, packed: Any, product: Any) -> Tensor:
        def backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            outer = grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1])
            return product(grad, packed["trits"], packed["log_scale"], False), outer

        ctx.save_for_backward(x)
        ctx.gradients = scope.replaying(backward)
        return product(x, packed["trits"], packed["log_scale"], True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *ctx.gradients(grad, *ctx.saved_tensors), None, None


def _by_unpacking(x: Tensor, trits: Tensor, log_scale: Tensor, transposed: bool) -> Tensor:
    weight = unpack({"trits": trits, "log_scale": log_scale})
    return x @ (weight.T if transposed else weight)


def _launch(*args: Any) -> Tensor:
    from fnlab.methods.ternary.kernel import packed_matmul

    return packed_matmul(*args)


_by_triton = private.define(
    "packed_matmul(Tensor x, Tensor trits, Tensor log_scale, bool transposed) -> Tensor",
    _launch,
    lambda x, trits, scale, transposed: x.new_empty(
        *x.shape[:-1], len(scale) if transposed else trits.shape[1]
    ),
)
