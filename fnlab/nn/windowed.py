"""Causal attention inside packed documents: a near window and the far past, under one softmax.

A query reads the `window` latest positions through its layer's own keys and values, and earlier
ones, as far back as `reach`, through the far keys and values that a group of layers shares.
"""

import importlib.util
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fnlab.core import precision, private, tree
from fnlab.core.attention import MASKED_SCORE
from fnlab.nn.attention import attention

BLOCK = 128  # The number of queries that are computed together when other documents are skipped.
MIN_SKIPPING_LENGTH = 640  # On a CPU, skipping other documents is faster from this length on.

# The range [nearest, farthest) of distances back from a query that a source of keys covers.
Span = tuple[int, int]


def spans(window: int, reach: int) -> list[Span]:
    """The distances that the near keys cover, and those of the far keys if `reach > window`."""
    return [(0, window), (window, reach)] if reach > window else [(0, reach)]


def document_starts(tokens: Tensor, separator: int | None) -> Tensor:
    """The position at which each token's document starts, with the shape of `tokens`.

    A separator token starts a new document. Each padding token (-1) is a document of its own.
    """
    index = torch.arange(tokens.shape[-1], device=tokens.device)
    opens = index * (tokens == separator) if separator is not None else 0
    return torch.where(tokens < 0, index + 1, opens).cummax(-1).values.minimum(index)


def next_start(starts: Tensor, tokens: Tensor, position: Tensor, separator: int | None) -> Tensor:
    """`document_starts` for one more token a row, `[batch, 1]`, given the previous `starts`."""
    return starts if separator is None else starts.where(tokens != separator, position)


def visible(queries: Tensor, keys: Tensor, starts: Tensor, span: Span) -> Tensor:
    """The mask `[batch, 1, queries, keys]`, true where a query may attend to a key.

    Args:
        queries: The queries' positions, `[queries]`.
        keys: The keys' positions, `[keys]`.
        starts: `[batch, queries]`, where each query's document starts.
        span: The distances that these keys cover.
    """
    distance = queries[:, None] - keys
    return ((distance >= span[0]) & (distance < span[1]) & (keys >= starts[..., None]))[:, None]


def windowed_attention(
    q: Tensor, sources: Sequence[tuple[Tensor, Tensor]], starts: Tensor, window: int, reach: int
) -> Tensor:
    """Causal attention within documents, over a near window and the far past.

    Queries are processed in blocks, and keys that no query of a block can see are skipped.

    Args:
        q: Queries, `[batch, heads, length, size]`.
        sources: The near `(keys, values)`, and then the far ones if `reach > window`. Each tensor
            is `[batch, kv_heads, length, size]`.
        starts: `[batch, length]`, from `document_starts`.
        window: The number of recent positions, including its own, that a query sees as near keys.
        reach: The number of recent positions that a query sees in all.

    Returns:
        A tensor with the shape of `q`.

    References:
        Beltagy et al., "Longformer: The Long-Document Transformer", 2020, for the sliding window.
        Brandon et al., "Reducing Transformer Key-Value Cache Size with Cross-Layer Attention",
        2024, for keys that layers share.
    """
    keys, values = (list(part) for part in zip(*sources, strict=True))
    length = q.shape[2]
    # An eager call on CUDA needs no Triton, so it works wherever compiling does not.
    if q.is_cpu:
        skips_documents = length >= MIN_SKIPPING_LENGTH
    else:
        skips_documents = _has_kernels(q) and private.is_tracing()
    if skips_documents and not private.transforms():
        # Under autocast, the queries and keys may have another dtype than the values.
        inputs = tree.map(
            lambda x: x.to(values[0].dtype), _swap_heads_and_length((q, keys, values))
        )
        return _swap_heads_and_length(_skipping_attention(*inputs, starts.int(), window, reach)[0])
    size, parts = max(window, math.ceil(length / 4)), []
    for first in range(0, length, size):
        block = slice(first, min(length, first + size))
        slices, mask = _visible_keys(block, starts, spans(window, reach), 0)
        parts.append(
            attention(q[:, :, block], _slice_keys(keys, slices), _slice_keys(values, slices), mask)
        )
    return torch.cat(parts, 2)


def _visible_keys(
    block: slice, starts: Tensor, spans: list[Span], earliest: int
) -> tuple[list[slice], Tensor]:
    """For a block of queries, the slice of each source's keys that it may see, and the mask."""
    slices = [
        slice(first := max(earliest, block.start - farthest), max(first, block.stop - nearest))
        for nearest, farthest in spans
    ]
    index = torch.arange(starts.shape[-1], device=starts.device)
    masks = [
        visible(index[block], index[part], starts[:, block], span)
        for part, span in zip(slices, spans, strict=True)
        if part.stop > part.start
    ]
    return slices, torch.cat(masks, -1)


def _slice_keys(tensors: Sequence[Tensor], slices: list[slice]) -> list[Tensor]:
    return [
        x[:, :, part] for x, part in zip(tensors, slices, strict=True) if part.stop > part.start
    ]


# Which keys belong to other documents depends on the data, while a compiled graph has fixed shapes.
# So the attention that skips those keys is a custom operator, which the graph calls. Its tensors
# are `[batch, length, heads, size]`, as in the projections around it.


def _swap_heads_and_length(tensors: Any) -> Any:
    return tree.map(lambda x: x.transpose(1, 2), tensors)


def _has_kernels(q: Tensor) -> bool:
    """Whether the Triton kernels can run on these queries."""
    fits = q.is_cuda and q.itemsize <= 4 and q.shape[-1] <= 128
    if not fits or importlib.util.find_spec("triton") is None:
        return False
    # Below capability 8, Triton multiplies without tensor cores, which torch's attention does use.
    return torch.cuda.get_device_capability(q.device)[0] >= 8


def _launch(name: str, *args: Any) -> None:
    *tensors, window, reach = args
    run = getattr(importlib.import_module("fnlab.nn.windowed_kernels"), name)
    run(*tree.map(Tensor.contiguous, tensors), tuple(spans(window, reach)))


def _blocks(
    q: Tensor, keys: list[Tensor], values: list[Tensor], starts: Tensor, *limits: int
) -> Iterator[Any]:
    """For each block of queries: its index, its slices of keys, its `(q, k, v)` and its bias."""
    q, keys, values = _swap_heads_and_length((q, keys, values))
    for i, earliest_keys in enumerate(starts[:, ::BLOCK].tolist()):
        row = slice(i, i + 1)
        for first, earliest in zip(range(0, q.shape[2], BLOCK), earliest_keys, strict=True):
            block = slice(first, min(q.shape[2], first + BLOCK))
            slices, mask = _visible_keys(block, starts[row], spans(*limits), earliest)
            k, v = (
                torch.cat(_slice_keys([x[row] for x in xs], slices), 2) for xs in (keys, values)
            )
            bias = torch.where(mask, 0, max(MASKED_SCORE, torch.finfo(q.dtype).min)).to(q.dtype)
            yield (row, slice(None), block), slices, (q[row, :, block], k, v), bias


def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty(_swap_heads_and_length(q).shape[:3], dtype=wide)


def _forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, logsumexp = _forward_shapes(q)
    if _has_kernels(q):
        _launch("forward", out, logsumexp, q, *rest)
        return out, logsumexp
    for at, _, (queries, k, v), bias in _blocks(q, *rest):
        _swap_heads_and_length(out)[at], logsumexp[at] = private.flash_forward(queries, k, v, bias)
    return out, logsumexp


def _backward_shapes(grad: Tensor, out: Tensor, logsumexp: Tensor, q: Tensor, *rest: Any) -> Any:
    return [x.new_empty(x.shape) for x in (q, *rest[0], *rest[1])]


def _backward(grad: Tensor, out: Tensor, logsumexp: Tensor, q: Tensor, *rest: Any) -> Any:
    results = _backward_shapes(grad, out, logsumexp, q, *rest)
    if _has_kernels(q):
        _launch("backward", results, grad, out, logsumexp, q, *rest)
        return results
    grad, out, dq, *totals = _swap_heads_and_length([grad, out, *(x.zero_() for x in results)])
    for at, slices, inputs, bias in _blocks(q, *rest):
        dq[at], *joined = private.flash_backward(
            grad[at], *inputs, out[at], logsumexp[at], bias=bias
        )
        lengths = [part.stop - part.start for part in slices]
        gradients = (x for joint in joined for x in joint.split(lengths, 2))
        # The slices apply once to the keys and once to the values.
        for total, part, gradient in zip(totals, slices + slices, gradients, strict=True):
            total[at[0], :, part] += gradient
    return results


def _save_for_backward(ctx: Any, inputs: Any, output: Any) -> None:
    q, keys, values, starts, *ctx.limits = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, q, starts, *keys, *values)


def _autograd_backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
    out, logsumexp, q, starts, *both = ctx.saved_tensors
    n = len(both) // 2
    dq, *rest = _skipping_attention_backward(
        grad, out, logsumexp, q, both[:n], both[n:], starts, *ctx.limits
    )
    return dq, rest[:n], rest[n:], None, None, None


_INPUTS = "Tensor q, Tensor[] keys, Tensor[] values, Tensor starts, int window, int reach"
_skipping_attention = private.define(
    f"skipping_attention({_INPUTS}) -> (Tensor, Tensor)", _forward, _forward_shapes
)
_skipping_attention_backward = private.define(
    f"skipping_attention_backward(Tensor grad, Tensor out, Tensor logsumexp, {_INPUTS}) "
    "-> Tensor[]",
    _backward,
    _backward_shapes,
)
torch.library.register_autograd(
    _skipping_attention, _autograd_backward, setup_context=_save_for_backward
)
precision.PRODUCTS.add(_skipping_attention)
