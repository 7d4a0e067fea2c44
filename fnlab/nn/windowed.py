"""Causal attention inside packed documents: a near window and the far past, under one softmax.

A query reads the `window` latest positions through its layer's own keys and values, and earlier
ones, as far back as `reach`, through the far keys and values that a group of layers shares.
"""

import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fnlab.core import precision, private, tree
from fnlab.core.attention import MASKED_SCORE
from fnlab.nn.attention import attention

BLOCK = 128  # Queries that are computed together when documents are followed.
LONG = 640  # The length from which following them pays.

# The least distance back that a source of keys serves, and one past the most.
Span = tuple[int, int]


def spans(window: int, reach: int) -> list[Span]:
    """What the near keys serve, and the far ones if the window leaves anything to them."""
    return [(0, min(window, reach)), (window, reach)][: 1 + (reach > window)]


def document_starts(tokens: Tensor, separator: int | None) -> Tensor:
    """Where each position's document begins. A separator opens one, and padding (-1) is in none."""
    index = torch.arange(tokens.shape[-1], device=tokens.device)
    opens = index * (tokens == separator) if separator is not None else 0
    return torch.where(tokens < 0, index + 1, opens).cummax(-1).values.minimum(index)


def visible(queries: Tensor, keys: Tensor, starts: Tensor, span: Span) -> Tensor:
    """`[batch, 1, queries, keys]`, from their positions and where the queries' documents start."""
    distance = queries[:, None] - keys
    return ((distance >= span[0]) & (distance < span[1]) & (keys >= starts[..., None]))[:, None]


def windowed_attention(
    q: Tensor, sources: Sequence[tuple[Tensor, Tensor]], starts: Tensor, window: int, reach: int
) -> Tensor:
    """`sources` holds the near `(keys, values)`, and the far ones if `reach > window`.

    Tensors are `[batch, heads, length, size]`, and keys may have fewer heads. Queries go a block
    at a time, and keys that a whole block cannot see are skipped.
    """
    keys, values = (list(part) for part in zip(*sources, strict=True))
    length = q.shape[2]
    # An eager call on CUDA needs no Triton, so it works wherever compiling does not.
    follows = length >= LONG if q.is_cpu else _has_kernels(q) and private.is_tracing()
    if follows and not private.transforms():
        inputs = tree.map(lambda x: x.to(values[0].dtype), _turned((q, keys, values)))  # Autocast.
        return _turned(_following(*inputs, starts.int(), window, reach)[0])
    size, parts = max(window, -(-length // 4)), []
    for first in range(0, length, size):
        block = slice(first, min(length, first + size))
        cuts, mask = _seen(block, starts, spans(window, reach), 0)
        parts.append(attention(q[:, :, block], _cut(keys, cuts), _cut(values, cuts), mask))
    return torch.cat(parts, 2)


def _seen(
    block: slice, starts: Tensor, spans: list[Span], floor: int
) -> tuple[list[slice], Tensor]:
    """The keys of each source, from `floor` on, that a block of queries may see, and their mask."""
    cuts = [
        slice(first := max(floor, block.start - most), max(first, block.stop - least))
        for least, most in spans
    ]
    index = torch.arange(starts.shape[-1], device=starts.device)
    masks = [
        visible(index[block], index[cut], starts[:, block], span)
        for cut, span in zip(cuts, spans, strict=True)
        if cut.stop > cut.start
    ]
    return cuts, torch.cat(masks, -1)


def _cut(tensors: Sequence[Tensor], cuts: list[slice]) -> list[Tensor]:
    return [x[:, :, cut] for x, cut in zip(tensors, cuts, strict=True) if cut.stop > cut.start]


# Which keys other documents hide depends on the data, and a compiled graph has fixed shapes. So
# this is an operator of its own, which the graph calls. Its tensors have the length before the
# heads, as the projections around it do.


def _turned(tensors: Any) -> Any:
    return tree.map(lambda x: x.transpose(1, 2), tensors)


def _has_kernels(q: Tensor) -> bool:
    fits = q.is_cuda and q.itemsize <= 4 and q.shape[-1] <= 128
    if not fits or importlib.util.find_spec("triton") is None:
        return False
    # Below capability 8, Triton multiplies without tensor cores, which torch's attention does use.
    return torch.cuda.get_device_capability(q.device)[0] >= 8


def _launch(name: str, *args: Any) -> None:
    *tensors, window, reach = args
    run = getattr(importlib.import_module("fnlab.nn.windowed_kernels"), name)
    run(*tree.map(Tensor.contiguous, tensors), tuple(spans(window, reach)))


def _blocks(q: Tensor, keys: Any, values: Any, starts: Tensor, *limits: int) -> Iterator[Any]:
    q, keys, values = _turned((q, keys, values))
    for i, floors in enumerate(starts[:, ::BLOCK].tolist()):
        row = slice(i, i + 1)
        for first, floor in zip(range(0, q.shape[2], BLOCK), floors, strict=True):
            block = slice(first, min(q.shape[2], first + BLOCK))
            cuts, mask = _seen(block, starts[row], spans(*limits), floor)
            k, v = (torch.cat(_cut([x[row] for x in part], cuts), 2) for part in (keys, values))
            bias = torch.where(mask, 0, max(MASKED_SCORE, torch.finfo(q.dtype).min)).to(q.dtype)
            yield (row, slice(None), block), cuts, (q[row, :, block], k, v), bias


def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty(_turned(q).shape[:3], dtype=wide)


def _forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, normalizer = _forward_shapes(q)
    if _has_kernels(q):
        _launch("forward", out, normalizer, q, *rest)
        return out, normalizer
    for at, _, (queries, k, v), bias in _blocks(q, *rest):
        _turned(out)[at], normalizer[at] = private.flash_forward(queries, k, v, bias)
    return out, normalizer


def _backward_shapes(grad: Tensor, out: Any, normalizer: Any, q: Tensor, *rest: Any) -> Any:
    return [x.new_empty(x.shape) for x in (q, *rest[0], *rest[1])]


def _backward(grad: Tensor, out: Tensor, normalizer: Tensor, q: Tensor, *rest: Any) -> Any:
    results = _backward_shapes(grad, out, normalizer, q, *rest)
    if _has_kernels(q):
        _launch("backward", results, grad, out, normalizer, q, *rest)
        return results
    grad, out, dq, *totals = _turned([grad, out, *(x.zero_() for x in results)])
    for at, cuts, inputs, bias in _blocks(q, *rest):
        dq[at], *joined = private.flash_backward(
            grad[at], *inputs, out[at], normalizer[at], bias=bias
        )
        parts = (x for d in joined for x in d.split([cut.stop - cut.start for cut in cuts], 2))
        for total, cut, part in zip(totals, cuts * 2, parts, strict=True):
            total[at[0], :, cut] += part
    return results


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    q, keys, values, starts, *ctx.limits = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, q, starts, *keys, *values)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> Any:
    out, normalizer, q, starts, *both = ctx.saved_tensors
    n = len(both) // 2
    dq, *rest = _following_backward(
        grad, out, normalizer, q, both[:n], both[n:], starts, *ctx.limits
    )
    return dq, rest[:n], rest[n:], None, None, None


_INPUTS = "Tensor q, Tensor[] keys, Tensor[] values, Tensor starts, int window, int reach"
_following = private.define(f"following({_INPUTS}) -> (Tensor, Tensor)", _forward, _forward_shapes)
_following_backward = private.define(
    f"following_backward(Tensor grad, Tensor out, Tensor normalizer, {_INPUTS}) -> Tensor[]",
    _backward,
    _backward_shapes,
)
torch.library.register_autograd(_following, _differentiate, setup_context=_remember)
precision.PRODUCTS.add(_following)
