"""Windowed attention as Triton kernels, which skip what a whole tile of queries cannot see.

Tensors are contiguous `[batch, length, heads, size]`. Nothing is added atomically, so equal inputs
give equal bits. Scores are in base 2.
"""

# mypy: allow-untyped-defs

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _places(x, head, at, length, heads: tl.constexpr, size: tl.constexpr, padded: tl.constexpr):
    """Where a head's features lie at some positions of this program's row, and which exist."""
    features = tl.arange(0, padded)[None, :]
    x += (tl.program_id(1).to(tl.int64) * length * heads + head) * size
    return x + (at[:, None] * (heads * size) + features), (at[:, None] < length) & (features < size)


@triton.jit
def _read(x, head, at, length, heads: tl.constexpr, size: tl.constexpr, padded: tl.constexpr):
    places, inside = _places(x, head, at, length, heads, size, padded)
    return tl.load(places, inside, 0.0)


@triton.jit
def _write(x, value, head, at, length, heads: tl.constexpr, size: tl.constexpr):
    places, inside = _places(x, head, at, length, heads, size, value.shape[1])
    tl.store(places, value, inside)


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _shown(scores, i, j, begins, least, most):
    return tl.where((j >= tl.maximum(begins, i - most + 1)) & (j <= i - least), scores, -math.inf)


@triton.jit
def _by_queries(
    out,
    normalizer,
    gradients,
    q,
    keys,
    values,
    starts,
    spans,
    length,
    scale: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    size: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
):
    """Write `out` and `normalizer`; or, given `gradients = (grad, dq, along)`, the last two."""
    head, row = tl.program_id(0) % heads, tl.program_id(1)
    first = tl.program_id(0) // heads * tile
    i = first + tl.arange(0, tile)
    own = (row * heads + head) * length + i
    begins = tl.load(starts + row * length + i, i < length, 0)[:, None]
    floor = tl.load(starts + row * length + first)
    q = _read(q, head, i, length, heads, size, padded)
    total = tl.zeros((tile, padded), tl.float32)
    if gradients is None:
        peak, mass = tl.full((tile,), -1e30, tl.float32), tl.zeros((tile,), tl.float32)
    else:
        peak = tl.load(normalizer + own, i < length, 0.0)
        grad = _read(gradients[0], head, i, length, heads, size, padded)
        along = tl.sum(grad.to(tl.float32) * _read(out, head, i, length, heads, size, padded), 1)
        tl.store(gradients[2] + own, along, i < length)
    for source in tl.static_range(len(keys)):
        least, most = spans[source][0], spans[source][1]
        for start in range(tl.maximum(floor, first - most + 1), first + tile - least, tile):
            j = start + tl.arange(0, tile)
            k = _read(keys[source], head // groups, j, length, heads // groups, size, padded)
            v = _read(values[source], head // groups, j, length, heads // groups, size, padded)
            scores = _shown(_dot(q, tl.trans(k)), i[:, None], j[None, :], begins, least, most)
            if gradients is None:
                higher = tl.maximum(peak, tl.max(scores, 1) * scale)
                weights, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
                peak, mass = higher, mass * shrink + tl.sum(weights, 1)
                total = _dot(weights, v, total * shrink[:, None])
            else:
                weights = tl.exp2(scores * scale - peak[:, None])
                total = _dot(weights * (_dot(grad, tl.trans(v)) - along[:, None]), k, total)
    if gradients is None:
        _write(out, total / tl.maximum(mass, 1e-30)[:, None], head, i, length, heads, size)
        tl.store(normalizer + own, peak + tl.log2(tl.maximum(mass, 1e-30)), i < length)
    else:
        _write(gradients[1], total * size**-0.5, head, i, length, heads, size)


@triton.jit
def _by_keys(
    dks,
    dvs,
    grad,
    along,
    normalizer,
    ends,
    q,
    keys,
    values,
    starts,
    spans,
    length,
    scale: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    size: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
):
    """Write `dks` and `dvs`. The far keys have the most to do, so they go first."""
    shared, row = tl.program_id(0) % (heads // groups), tl.program_id(1)
    first = tl.program_id(0) // (heads // groups) * tile
    j, last = first + tl.arange(0, tile), tl.minimum(first + tile, length) - 1
    for source in tl.static_range(len(keys)):
        if tl.program_id(2) == len(keys) - 1 - source:
            least, most = spans[source][0], spans[source][1]
            k = _read(keys[source], shared, j, length, heads // groups, size, padded)
            v = _read(values[source], shared, j, length, heads // groups, size, padded)
            dk, dv = tl.zeros((tile, padded), tl.float32), tl.zeros((tile, padded), tl.float32)
            end = tl.minimum(tl.load(ends + row * length + last), last + most)
            for turn in range(tl.cdiv(tl.maximum(end - first - least, 0), tile) * groups):
                head = shared * groups + turn % groups
                i = first + least + turn // groups * tile + tl.arange(0, tile)
                own = (row * heads + head) * length + i
                begins = tl.load(starts + row * length + i, i < length, 0)[None, :]
                asking = _read(q, head, i, length, heads, size, padded)
                given = _read(grad, head, i, length, heads, size, padded)
                scores = _dot(k, tl.trans(asking))
                scores = _shown(scores, i[None, :], j[:, None], begins, least, most)
                weights = tl.exp2(scores * scale - tl.load(normalizer + own, i < length, 0.0)[None])
                dv = _dot(weights, given, dv)
                slopes = _dot(v, tl.trans(given)) - tl.load(along + own, i < length, 0.0)[None]
                dk = _dot(weights * slopes, asking, dk)
            _write(dks[source], dk * size**-0.5, shared, j, length, heads // groups, size)
            _write(dvs[source], dv, shared, j, length, heads // groups, size)


def forward(out: Tensor, normalizer: Tensor, *inputs: Any) -> None:
    """Fill the first two from `q, keys, values, starts, spans`."""
    _launch(_by_queries, (out, normalizer, None), *inputs)


def backward(
    totals: Sequence[Tensor], grad: Tensor, out: Tensor, normalizer: Tensor, *inputs: Any
) -> None:
    """Fill the gradients of `q`, the keys and the values."""
    (dq, *rest), starts, along = totals, inputs[3], torch.empty_like(normalizer)
    _launch(_by_queries, (out, normalizer, (grad, dq, along)), *inputs)
    index = torch.arange(starts.shape[1], dtype=starts.dtype, device=starts.device)
    ends = torch.searchsorted(starts, index.repeat(len(starts), 1), right=True, out_int32=True)
    halves = tuple(rest[: len(rest) // 2]), tuple(rest[len(rest) // 2 :])
    _launch(_by_keys, (*halves, grad, along, normalizer, ends), *inputs)


def _launch(kernel: Any, own: Any, q: Tensor, keys: Any, values: Any, *rest: Any) -> None:
    (batch, length, heads, size), shared = q.shape, keys[0].shape[2]
    padded = max(16, triton.next_power_of_2(size))
    tile = 64 if padded * q.itemsize <= 128 else 32  # What fits a processor's shared memory.
    tiles = triton.cdiv(length, tile)
    grid = (tiles * shared, batch, len(keys)) if kernel is _by_keys else (tiles * heads, batch)
    sizes = (length, size**-0.5 / math.log(2), heads, heads // shared, size, padded, tile)
    with torch.cuda.device_of(q):
        kernel[grid](*own, q, tuple(keys), tuple(values), *rest, *sizes, num_stages=2)
