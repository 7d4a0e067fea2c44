"""A Triton matmul that unpacks trits in registers. Importing it needs the triton extra."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fnlab.methods.ternary.packing import scales_of

BLOCK = 32  # The side of a tile, along each of the product's three axes.


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    x,
    trits,
    scales,
    out,
    M,
    K: tl.constexpr,
    N: tl.constexpr,
    packed_rows: tl.constexpr,
    transposed: tl.constexpr,
    block: tl.constexpr,
):
    """Write one tile of `out [M, N]`, the product of `x [M, K]` and the weight or its transpose.

    Row `r` of the weight is base-3 digit `r // packed_rows` of row `r % packed_rows` of `trits`.
    """
    m = (tl.program_id(0) * block + tl.arange(0, block)).to(tl.int64)[:, None]
    n = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    total = tl.zeros((block, block), tl.float32)
    for start in range(0, K, block):
        k = start + tl.arange(0, block)
        x_tile = tl.load(x + m * K + k[None, :], (m < M) & (k[None, :] < K), 0)
        in_bounds = (k[:, None] < K) & (n < N)
        # `row` is the weight's row for each element of the `[k, n]` tile.
        if transposed:
            row = tl.broadcast_to(n, (block, block))
            offsets = row % packed_rows * K + k[:, None]
        else:
            row = tl.broadcast_to(k[:, None], (block, block))
            offsets = row % packed_rows * N + n
        byte = tl.load(trits + offsets, in_bounds, 0).to(tl.int32)
        for digit in tl.static_range(4):  # Shift the row's digit down to the lowest place.
            byte = tl.where(row // packed_rows > digit, byte // 3, byte)
        weight = (byte % 3 - 1).to(tl.float32) * tl.load(scales + row, in_bounds, 0)
        total += tl.dot(x_tile.to(tl.float32), weight, input_precision="ieee")
    tl.store(out + m * N + n, total, (m < M) & (n < N))


def packed_matmul(x: Tensor, trits: Tensor, log_scale: Tensor, transposed: bool) -> Tensor:
    """Return `x @ weight.T` if `transposed`, and otherwise `x @ weight`, for a packed weight."""
    rows, inner = x.shape[:-1].numel(), x.shape[-1]
    columns = len(log_scale) if transposed else trits.shape[1]
    out = x.new_empty(*x.shape[:-1], columns)
    tensors = x.contiguous(), trits.contiguous(), scales_of({"log_scale": log_scale}), out
    constants = inner, columns, len(trits), transposed, BLOCK
    grid = triton.cdiv(rows, BLOCK), triton.cdiv(columns, BLOCK)
    with torch.cuda.device_of(x):  # Triton launches on the current device, not the tensors'.
        # Triton warns unless it is told whether to fuse multiplications with additions.
        _kernel[grid](*tensors, rows, *constants, enable_fp_fusion=True)
    return out
