"""Mixed precision: matmuls, convolutions and attention in 16 bits, all else in float32."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import settings, tree
from fnlab.core.scope import Scope

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_MATMULS = {
    torch.matmul,
    torch.mm,
    torch.bmm,
    Tensor.matmul,
    Tensor.__matmul__,
    Tensor.mm,
    Tensor.bmm,
}
# The functions that mixed precision runs in 16 bits.
PRODUCTS: set[Any] = _MATMULS | {
    torch.addmm,
    torch.baddbmm,
    Tensor.addmm,
    Tensor.baddbmm,
    torch.einsum,
    F.linear,
    F.conv1d,
    F.conv2d,
    F.conv3d,
    F.conv_transpose1d,
    F.conv_transpose2d,
    F.conv_transpose3d,
    F.scaled_dot_product_attention,
    F.multi_head_attention_forward,
}


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve the name of a precision to the dtype in which matmuls run.

    Args:
        precision: `"fp32"`, `"bf16"`, `"fp16"`, or `"auto"`. That means bfloat16 on a GPU that has
            it in hardware, float16 on an older NVIDIA GPU, and float32 elsewhere.
        device: The device that will compute.

    Returns:
        The dtype.

    Raises:
        ValueError: If the name is unknown.

    Example:
        >>> compute_dtype("bf16", torch.device("cpu"))
        torch.bfloat16
    """
    if precision != "auto":
        if precision not in DTYPES:
            raise ValueError(f"precision must be auto, fp32, bf16 or fp16, got {precision!r}")
        return DTYPES[precision]
    if device.type == "cuda" and not torch.version.hip:
        # is_bf16_supported counts emulation, under which a T4 crashes in convolutions.
        native = torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if native else torch.float16
    if device.type in ("cuda", "xpu"):
        native = torch.get_device_module(device).is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return torch.float32


def without_tf32(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[None]:
    """Turn TF32 off inside the block. By default cuDNN rounds float32 to 10 bits of mantissa."""
    if dtype != torch.float32 or device.type != "cuda":
        return nullcontext()
    return settings.fp32_precisions({("cuda", "conv"): "ieee", ("cuda", "rnn"): "ieee"})


def with_precision[**P, R](fn: Callable[P, R], dtype: torch.dtype) -> Callable[P, R]:
    """Wrap a function so that its float32 matmuls, convolutions and attention run in `dtype`.

    Their results are cast back to float32, so no tensor that `fn` sees changes its dtype, and any
    model works. `jit` fuses the casts away. Outer products, and code inside
    `torch.autocast(device, enabled=False)`, stay in float32.

    Args:
        fn: Any function that calls torch.
        dtype: `torch.bfloat16`, `torch.float16`, or `torch.float32` for no change.

    Returns:
        A function with the same signature.

    Example:
        >>> with_precision(torch.matmul, torch.bfloat16)(torch.tensor([1.001, 0.0]), torch.ones(2))
        tensor(1.)

    References:
        Micikevicius et al., "Mixed Precision Training", 2018.
    """
    if dtype == torch.float32:
        return fn

    @functools.wraps(fn)
    def mixed(*args: P.args, **kwargs: P.kwargs) -> R:
        with _MixedPrecision(dtype):
            return fn(*args, **kwargs)

    return mixed


class _MixedPrecision(Scope):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.depth: int | None = None  # The number of autocast blocks around this scope.

    def __enter__(self) -> Self:
        self.depth = _autocast_depth()
        return super().__enter__()

    def __copy__(self) -> Self:
        """A copy that is made for recomputation remembers that mixed precision was switched off."""
        return type(self)(torch.float32 if self._is_switched_off() else self.dtype)

    def _is_switched_off(self) -> bool:
        """Whether the code inside the scope has entered `torch.autocast(enabled=False)`."""
        entered = self.depth is not None and _autocast_depth() > self.depth
        return entered and not settings.autocasts()

    def call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            fn not in PRODUCTS
            or all(getattr(x, "dtype", None) != torch.float32 for x in tree.leaves((args, kwargs)))
            or _is_outer_product(fn, args)
            or self._is_switched_off()
        ):
            return fn(*args, **kwargs)
        args, kwargs = _cast((args, kwargs), torch.float32, self.dtype)
        return _cast(fn(*args, **kwargs), self.dtype, torch.float32)


def _autocast_depth() -> int:
    """The number of `torch.autocast` blocks, enabled or not, around the caller."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _is_outer_product(fn: Any, args: Sequence[Any]) -> bool:
    """A product that sums over nothing gains no speed in 16 bits. Rotary embeddings compute their
    angles with one, and bfloat16 would round every position above 256."""
    if fn is torch.einsum and isinstance(args[0], str):
        inputs, arrow, output = args[0].replace(" ", "").partition("->")
        indices = [x for x in inputs if x.isalpha()]
        return set(indices) <= set(output) if arrow else len(set(indices)) == len(indices)
    return fn in _MATMULS and bool(args) and args[0].shape[-1:] == (1,)


def _cast(values: tree.Tree, old: torch.dtype, new: torch.dtype) -> tree.Tree:
    return tree.map_tensors(lambda x: x.to(new) if x.dtype == old else x, values)
