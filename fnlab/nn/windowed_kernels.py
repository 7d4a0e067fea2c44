"""Triton kernels for `windowed_attention`, after FlashAttention-2 (Dao, 2023).

Each kernel works on a tile of positions, and skips the tiles that are masked out entirely by the
window or by the start of a document. Nothing is added atomically, so equal inputs give equal bits.

The kernels share these arguments:

    q: Contiguous `[batch, length, heads, size]`.
    keys, values: For each source (near, then far), contiguous `[batch, length, kv_heads, size]`.
    starts: int32 `[batch, length]`, the position at which each position's document starts.
    spans: For each source, the distances `min_distance <= query - key < max_distance` it serves.
    lse: float32 `[batch, heads, length]`, the base-2 logarithm of each softmax's denominator.
    delta: Like `lse`, the dot product of each position's output with that output's gradient.
    scale: `log2(e) / sqrt(size)`, since the softmax is computed with `exp2`.
    padded: `size`, rounded up to a power of two.
    tile: The number of positions in a tile.

Axis 0 of the grid counts tiles and heads, and axis 1 is the batch.
"""

# mypy: allow-untyped-defs

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

type Spans = tuple[tuple[int, int], ...]


@triton.jit
def _pointers(x, head, at, length, heads: tl.constexpr, size: tl.constexpr, padded: tl.constexpr):
    """Return pointers to one head's features at the positions `at`, and the mask of valid ones."""
    features = tl.arange(0, padded)[None, :]
    x += (tl.program_id(1).to(tl.int64) * length * heads + head) * size
    return x + (at[:, None] * (heads * size) + features), (at[:, None] < length) & (features < size)


@triton.jit
def _load(x, head, at, length, heads: tl.constexpr, size: tl.constexpr, padded: tl.constexpr):
    pointers, in_bounds = _pointers(x, head, at, length, heads, size, padded)
    return tl.load(pointers, in_bounds, 0.0)


@triton.jit
def _store(x, value, head, at, length, heads: tl.constexpr, size: tl.constexpr):
    pointers, in_bounds = _pointers(x, head, at, length, heads, size, value.shape[1])
    tl.store(pointers, value, in_bounds)


@triton.jit
def _dot(a, b, accumulator=None):
    """Multiply in the dtype of `b`, without rounding float32 to TF32."""
    return tl.dot(a.to(b.dtype), b, accumulator, input_precision="ieee")


@triton.jit
def _masked(scores, i, j, document_start, min_distance, max_distance):
    """Set the score to minus infinity where query `i` may not see key `j`."""
    visible = (j >= tl.maximum(document_start, i - max_distance + 1)) & (j <= i - min_distance)
    return tl.where(visible, scores, -math.inf)


@triton.jit
def _forward_kernel(
    out,
    lse,
    q,
    keys,
    values,
    starts,
    spans,
    length,
    scale: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
):
    """Write `out` and `lse` for one tile of queries, with an online softmax."""
    head, row = tl.program_id(0) % heads, tl.program_id(1)
    kv_head = head // (heads // kv_heads)
    first = tl.program_id(0) // heads * tile
    i = first + tl.arange(0, tile)
    document_start = tl.load(starts + row * length + i, i < length, 0)[:, None]
    earliest_start = tl.load(starts + row * length + first)
    q_tile = _load(q, head, i, length, heads, size, padded)
    total = tl.zeros((tile, padded), tl.float32)
    row_max = tl.full((tile,), -1e30, tl.float32)
    row_sum = tl.zeros((tile,), tl.float32)
    for source in tl.static_range(len(keys)):
        min_distance, max_distance = spans[source][0], spans[source][1]
        first_key = tl.maximum(earliest_start, first - max_distance + 1)
        for start in range(first_key, first + tile - min_distance, tile):
            j = start + tl.arange(0, tile)
            k = _load(keys[source], kv_head, j, length, kv_heads, size, padded)
            v = _load(values[source], kv_head, j, length, kv_heads, size, padded)
            scores = _dot(q_tile, tl.trans(k))
            scores = _masked(
                scores, i[:, None], j[None, :], document_start, min_distance, max_distance
            )
            new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights, 1)
            total = _dot(weights, v, total * rescale[:, None])
    row_sum = tl.maximum(row_sum, 1e-30)  # A query past the end may have seen no key.
    _store(out, total / row_sum[:, None], head, i, length, heads, size)
    tl.store(lse + (row * heads + head) * length + i, row_max + tl.log2(row_sum), i < length)


@triton.jit
def _dq_kernel(
    dq,
    delta,
    grad,
    out,
    lse,
    q,
    keys,
    values,
    starts,
    spans,
    length,
    scale: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
):
    """Write `dq` and `delta` for one tile of queries."""
    head, row = tl.program_id(0) % heads, tl.program_id(1)
    kv_head = head // (heads // kv_heads)
    first = tl.program_id(0) // heads * tile
    i = first + tl.arange(0, tile)
    offsets = (row * heads + head) * length + i
    document_start = tl.load(starts + row * length + i, i < length, 0)[:, None]
    earliest_start = tl.load(starts + row * length + first)
    q_tile = _load(q, head, i, length, heads, size, padded)
    grad_tile = _load(grad, head, i, length, heads, size, padded)
    out_tile = _load(out, head, i, length, heads, size, padded)
    row_lse = tl.load(lse + offsets, i < length, 0.0)
    row_delta = tl.sum(grad_tile.to(tl.float32) * out_tile, 1)
    tl.store(delta + offsets, row_delta, i < length)
    total = tl.zeros((tile, padded), tl.float32)
    for source in tl.static_range(len(keys)):
        min_distance, max_distance = spans[source][0], spans[source][1]
        first_key = tl.maximum(earliest_start, first - max_distance + 1)
        for start in range(first_key, first + tile - min_distance, tile):
            j = start + tl.arange(0, tile)
            k = _load(keys[source], kv_head, j, length, kv_heads, size, padded)
            v = _load(values[source], kv_head, j, length, kv_heads, size, padded)
            scores = _dot(q_tile, tl.trans(k))
            scores = _masked(
                scores, i[:, None], j[None, :], document_start, min_distance, max_distance
            )
            weights = tl.exp2(scores * scale - row_lse[:, None])
            grad_scores = weights * (_dot(grad_tile, tl.trans(v)) - row_delta[:, None])
            total = _dot(grad_scores, k, total)
    _store(dq, total * size**-0.5, head, i, length, heads, size)


@triton.jit
def _dk_dv_kernel(
    dks,
    dvs,
    grad,
    delta,
    lse,
    ends,
    q,
    keys,
    values,
    starts,
    spans,
    length,
    scale: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
):
    """Write `dks` and `dvs` for one tile of keys. `ends` is where each position's document ends.

    Axis 2 of the grid chooses the source. The far keys have the most queries, so they go first.
    """
    group: tl.constexpr = heads // kv_heads
    kv_head, row = tl.program_id(0) % kv_heads, tl.program_id(1)
    first = tl.program_id(0) // kv_heads * tile
    last = tl.minimum(first + tile, length) - 1
    j = first + tl.arange(0, tile)
    for source in tl.static_range(len(keys)):
        if tl.program_id(2) == len(keys) - 1 - source:
            min_distance, max_distance = spans[source][0], spans[source][1]
            k = _load(keys[source], kv_head, j, length, kv_heads, size, padded)
            v = _load(values[source], kv_head, j, length, kv_heads, size, padded)
            dk = tl.zeros((tile, padded), tl.float32)
            dv = tl.zeros((tile, padded), tl.float32)
            end = tl.minimum(tl.load(ends + row * length + last), last + max_distance)
            query_tiles = tl.cdiv(tl.maximum(end - first - min_distance, 0), tile)
            # One loop covers the tiles of queries and the heads that share these keys.
            for index in range(query_tiles * group):
                head = kv_head * group + index % group
                i = first + min_distance + index // group * tile + tl.arange(0, tile)
                offsets = (row * heads + head) * length + i
                document_start = tl.load(starts + row * length + i, i < length, 0)[None, :]
                q_tile = _load(q, head, i, length, heads, size, padded)
                grad_tile = _load(grad, head, i, length, heads, size, padded)
                scores = _dot(k, tl.trans(q_tile))  # [keys, queries]
                scores = _masked(
                    scores, i[None, :], j[:, None], document_start, min_distance, max_distance
                )
                weights = tl.exp2(scores * scale - tl.load(lse + offsets, i < length, 0.0)[None])
                dv = _dot(weights, grad_tile, dv)
                row_delta = tl.load(delta + offsets, i < length, 0.0)
                grad_scores = weights * (_dot(v, tl.trans(grad_tile)) - row_delta[None])
                dk = _dot(grad_scores, q_tile, dk)
            _store(dks[source], dk * size**-0.5, kv_head, j, length, kv_heads, size)
            _store(dvs[source], dv, kv_head, j, length, kv_heads, size)


def forward(
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    starts: Tensor,
    spans: Spans,
) -> None:
    """Write the attention's result into `out`, and what the backward pass needs into `lse`."""
    _launch(_forward_kernel, (out, lse), q, keys, values, starts, spans)


def backward(
    results: Sequence[Tensor],
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    starts: Tensor,
    spans: Spans,
) -> None:
    """Write the gradients of `q`, each of `keys` and each of `values` into `results`, in order."""
    dq, *rest = results
    dks, dvs = tuple(rest[: len(keys)]), tuple(rest[len(keys) :])
    delta = torch.empty_like(lse)
    _launch(_dq_kernel, (dq, delta, grad, out, lse), q, keys, values, starts, spans)
    positions = torch.arange(starts.shape[1], dtype=starts.dtype, device=starts.device)
    ends = torch.searchsorted(starts, positions.repeat(len(starts), 1), right=True, out_int32=True)
    _launch(_dk_dv_kernel, (dks, dvs, grad, delta, lse, ends), q, keys, values, starts, spans)


def _launch(
    kernel: triton.JITFunction,
    own_arguments: tuple[object, ...],
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    starts: Tensor,
    spans: Spans,
) -> None:
    batch, length, heads, size = q.shape
    kv_heads = keys[0].shape[2]
    padded = max(16, triton.next_power_of_2(size))
    tile = 64 if padded * q.itemsize <= 128 else 32  # The tiles must fit in shared memory.
    tiles = triton.cdiv(length, tile)
    by_keys = kernel is _dk_dv_kernel
    grid = (tiles * kv_heads, batch, len(keys)) if by_keys else (tiles * heads, batch)
    inputs = (q, tuple(keys), tuple(values), starts, spans, length)
    constants = (size**-0.5 / math.log(2), heads, kv_heads, size, padded, tile)
    with torch.cuda.device_of(q):  # Triton launches on the current device, not the tensors'.
        # Triton warns unless it is told whether to fuse multiplications with additions.
        kernel[grid](*own_arguments, *inputs, *constants, num_stages=2, enable_fp_fusion=True)
