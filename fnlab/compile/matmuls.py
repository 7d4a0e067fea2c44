"""Choosing the library that multiplies a stage's float32 matrices on a CPU.

On AMD processors MKL leaves AVX-512 unused, and oneDNN is over twice as fast on large matrices.
torch sends float32 products to oneDNN when it is allowed to round them to bfloat16. oneDNN rounds
only on processors with AMX, so on AMD that setting changes the library and not the precision.
The choice is never made by timing, so a machine always computes the same bits.
"""

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx

from fnlab.core import settings
from fnlab.core.private import aten

# oneDNN costs more for each call. At this many multiplications, both libraries take as long.
BREAK_EVEN_MULTIPLICATIONS = 2_000_000
MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


def is_product(node: fx.Node) -> bool:
    """Whether the node is a matmul, a convolution or an attention, which a library computes."""
    return node.target in MATMULS or _is_library_call(node.target)


@functools.cache
def _is_library_call(op: Any) -> bool:
    return any(word in str(op) for word in ("convolution", "attention", "lstm"))


def prefers_onednn(nodes: Iterable[fx.Node]) -> bool:
    """Whether these traced operators run faster inside `use_onednn`."""
    sizes = []
    for node in nodes:
        if node.target in MATMULS:
            factors: Any = node.args[-2:]
            left, right = (factor.meta["val"] for factor in factors)
            if left.is_cpu and left.dtype == torch.float32:
                sizes.append(left.numel() * right.shape[-1])
    return sum(sizes) > BREAK_EVEN_MULTIPLICATIONS * len(sizes) and _onednn_is_fast_and_exact()


def use_onednn() -> AbstractContextManager[None]:
    """Return a context in which float32 matrix products on a CPU go to oneDNN."""
    return settings.fp32_precisions({("cpu", "matmul"): "bf16"})


@functools.cache
def _onednn_is_fast_and_exact() -> bool:
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in str(cpu.get("cpu_name")) or not cpu.get("avx512_f") or cpu.get("amx_tile"):
        return False
    x = torch.full((2, 128, 128), 1 + 2**-20, dtype=torch.float32, device="cpu")
    identity = torch.eye(128).to(x).repeat(2, 1, 1)
    with use_onednn():  # Rounding to bfloat16 would turn each element into 1.
        return torch.equal(x @ identity, x) and torch.equal(identity[0] @ x[0], x[0])
