"""A Triton matmul that unpacks trits in registers. Importing it needs the triton extra."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fnlab.methods.ternary.packing import scales_of

BLOCK = 32


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    x,
    trits,
    scales,
    out,
    count,
    inner: tl.constexpr,
    outer: tl.constexpr,
    stored_rows: tl.constexpr,
    transposed: tl.constexpr,
    block: tl.constexpr,
):
    m = (tl.program_id(0) * block + tl.arange(0, block)).to(tl.int64)[:, None]
    n = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    total = tl.zeros((block, block), tl.float32)
    for start in range(0, inner, block):
        k = start + tl.arange(0, block)
        left = tl.load(x + m * inner + k[None, :], (m < count) & (k[None, :] < inner), 0)
        inside = (k[:, None] < inner) & (n < outer)
        if transposed:
            row = n + 0 * k[:, None]
            at = row % stored_rows * inner + k[:, None]
        else:
            row = k[:, None] + 0 * n
            at = row % stored_rows * outer + n
        byte = tl.load(trits + at, inside, 0).to(tl.int32)
        for digit in tl.static_range(4):
            byte = tl.where(row // stored_rows > digit, byte // 3, byte)
        weight = (byte % 3 - 1).to(tl.float32) * tl.load(scales + row, inside, 0)
        total += tl.dot(left.to(tl.float32), weight, input_precision="ieee")
    tl.store(out + m * outer + n, total, (m < count) & (n < outer))


def packed_matmul(x: Tensor, trits: Tensor, log_scale: Tensor, transposed: bool) -> Tensor:
    """`x @ weight.T` if `transposed`, and else `x @ weight`."""
    inner, outer = x.shape[-1], len(log_scale) if transposed else trits.shape[1]
    out, count = x.new_empty(*x.shape[:-1], outer), x.shape[:-1].numel()
    tensors = x.contiguous(), trits.contiguous(), scales_of({"log_scale": log_scale}), out
    grid = triton.cdiv(count, BLOCK), triton.cdiv(outer, BLOCK)
    with torch.cuda.device_of(x):  # Triton launches on the current device, not the tensors'.
        _kernel[grid](*tensors, count, inner, outer, len(trits), transposed, BLOCK)
    return out
