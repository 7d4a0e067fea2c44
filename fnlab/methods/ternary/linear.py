"""Linear layers that read packed weights, so that the backward pass keeps no float copy."""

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
from fnlab.core.private.integer_matmuls import int8_matmul
from fnlab.methods.ternary.packing import LARGE, Packed, is_placeholder, scales_of, trits_of, unpack
from fnlab.methods.ternary.two_bits import two_bit_linear

BACKENDS = ("auto", "torch", "triton", "int8")
# With this many input rows or fewer, a matmul is bound by the memory traffic of its weights, and
# packed weights are twenty times smaller than float32 ones.
FEW_ROWS = 64


def with_packed_matmuls[**P, R](fn: Callable[P, R], backend: str = "auto") -> Callable[P, R]:
    """Make the linear layers in `fn` read the packed form of any weight that `unpack` made.

    Args:
        fn: Any function that calls linear layers, such as a model's `apply` or a loss.
        backend: `"torch"` unpacks a large weight just before each use. `"triton"` multiplies
            straight from the trits. `"auto"` uses Triton in compiled code on CUDA for up to 64
            input rows, as in sampling, and otherwise `"torch"`. `"int8"` rounds each row of a
            layer's input, and of its output's gradient, to 8 bits, and multiplies in integers.

    Returns:
        A function with the same arguments and results.

    Raises:
        ValueError: If the backend is unknown, and from `fn` for `"int8"` under `vmap`.

    Example:
        >>> from fnlab.methods import ternary
        >>> weight = ternary.unpack(ternary.pack(torch.eye(2)))
        >>> with_packed_matmuls(F.linear)(torch.tensor([[1.0, 2.0]]), weight)
        tensor([[1., 2.]])
    """
    if backend not in BACKENDS:
        raise ValueError(f"the backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    if backend == "triton":
        require("triton")

    @functools.wraps(fn)
    def packed(*args: P.args, **kwargs: P.kwargs) -> R:
        with _PackedMatmuls(backend):
            return fn(*args, **kwargs)

    return packed


class _PackedMatmuls(scope.Scope):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend

    def call(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if fn is not F.linear or kwargs or not hasattr(args[1], "packed") or args[1].ndim != 2:
            return fn(*args, **kwargs)
        x, weight, *bias = args
        if hasattr(weight, "two_bits"):
            y = two_bit_linear(x, *weight.two_bits)
        elif matmul := self._matmul_for(x, weight):
            y = _PackedLinear.apply(x, weight, weight.packed, matmul)
        else:
            return fn(*args)
        return y if not bias or bias[0] is None else y + bias[0]

    def _matmul_for(self, x: Tensor, weight: Tensor) -> Callable[..., Tensor] | None:
        """The product that reads the packed weight, or None if the float weight is to be used."""
        if private.transforms():
            if self.backend == "int8":  # Floats would give another result.
                raise ValueError("the int8 backend does not work under vmap: choose another")
            return None
        if self.backend == "int8":
            return _by_integers
        if self._uses_triton(x):
            return _by_triton
        deferred = weight.numel() >= LARGE and (private.is_tracing() or is_placeholder(weight))
        return _by_unpacking if deferred else None

    def _uses_triton(self, x: Tensor) -> bool:
        if self.backend == "auto":
            # An eager call needs no Triton, so it works wherever compiling does not.
            few = x.is_cuda and private.is_tracing() and x.shape[:-1].numel() <= FEW_ROWS
            return few and importlib.util.find_spec("triton") is not None
        check_backend(self.backend, x.device)
        return self.backend == "triton"


def check_backend(backend: str, device: torch.device) -> None:
    """Check, before any work is done, that a backend can run on a device.

    Args:
        backend: As for `with_packed_matmuls`.
        device: Where the model will run.

    Raises:
        ValueError: If Triton is asked for with neither a CUDA device nor its interpreter.

    Example:
        >>> check_backend("torch", torch.device("cpu"))
    """
    if backend == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("the triton backend needs a GPU, or TRITON_INTERPRET=1 to try it slowly")


class _PackedLinear(torch.autograd.Function):
    """`x @ weight.T`, computed from `packed`.

    The values of `weight` are never read, so `jit` does not compute them. It is an input only so
    that it receives the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, packed: Packed, matmul: Callable[..., Tensor]
    ) -> Tensor:
        def backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            weight_grad = grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1])
            return matmul(grad, packed["trits"], packed["log_scale"], False), weight_grad

        ctx.save_for_backward(x)
        ctx.gradients = scope.replaying(backward)
        return matmul(x, packed["trits"], packed["log_scale"], True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *ctx.gradients(grad, *ctx.saved_tensors), None, None


def _by_unpacking(x: Tensor, trits: Tensor, log_scale: Tensor, transposed: bool) -> Tensor:
    weight = unpack({"trits": trits, "log_scale": log_scale})
    return x @ (weight.T if transposed else weight)


def _by_integers(x: Tensor, trits: Tensor, log_scale: Tensor, transposed: bool) -> Tensor:
    packed = {"trits": trits, "log_scale": log_scale}
    weight, scales = trits_of(packed).to(torch.int8), scales_of(packed)[:, 0]
    # The weight's scales must stay outside the sum, so in `x @ weight` they go into `x`.
    rows = x.reshape(-1, x.shape[-1]) * (1 if transposed else scales)
    unit = (rows.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
    sums = int8_matmul((rows / unit).round().to(torch.int8), weight.T if transposed else weight)
    return (sums * unit * (scales if transposed else 1)).reshape(*x.shape[:-1], -1)


def _launch(x: Tensor, trits: Tensor, log_scale: Tensor, transposed: bool) -> Tensor:
    from fnlab.methods.ternary.kernel import packed_matmul

    return packed_matmul(x, trits, log_scale, transposed)


_by_triton = private.define(
    "packed_matmul(Tensor x, Tensor trits, Tensor log_scale, bool transposed) -> Tensor",
    _launch,
    lambda x, trits, scale, transposed: x.new_empty(
        *x.shape[:-1], len(scale) if transposed else trits.shape[1]
    ),
)
