"""Which library multiplies a stage's float32 matrices on a CPU.

On AMD, MKL leaves AVX-512 unused, and oneDNN is over twice as fast once a call is worth its
overhead. torch sends float32 products to oneDNN when it may round them to bfloat16, which oneDNN
does only on processors with AMX. Nothing is timed, so a machine always computes the same bits.
"""

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx

from fnlab.core import settings
from fnlab.core.private import aten

OVERHEAD = 2_000_000  # Multiplications, at which a call takes as long in either library.
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


def gain_from_onednn(nodes: Iterable[fx.Node]) -> bool:
    """Whether these traced operators are faster inside `on_onednn`."""
    pairs: Any = (node.args[-2:] for node in nodes if node.target in _PRODUCTS)
    factors = ((a.meta["val"], b.meta["val"]) for a, b in pairs)
    work = [a.numel() * b.shape[-1] for a, b in factors if a.is_cpu and a.dtype == torch.float32]
    return sum(work) > OVERHEAD * len(work) and _is_fast_and_exact()


def on_onednn() -> AbstractContextManager[None]:
    return settings.fp32_precisions({("cpu", "matmul"): "bf16"})


@functools.cache
def _is_fast_and_exact() -> bool:
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in str(cpu.get("cpu_name")) or not cpu.get("avx512_f") or cpu.get("amx_tile"):
        return False
    x = torch.full((2, 128, 128), 1 + 2**-20, dtype=torch.float32, device="cpu")
    identity = torch.eye(128).to(x).repeat(2, 1, 1)
    with on_onednn():
        return torch.equal(x @ identity, x) and torch.equal(identity[0] @ x[0], x[0])
