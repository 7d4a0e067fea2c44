"""Deciding how much of a function is worth compiling, given how often it will be called.

The decision rests on the traced graph alone. Compiled code rounds differently, so a decision by the
clock or by the cache would give one seed several results. The times below are those of a typical
machine, and only their ratios matter.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor, fx

from fnlab.compile import aliasing, cuts, elementwise
from fnlab.compile.matmuls import is_product
from fnlab.compile.repeats import node_kind
from fnlab.core import markers

# How much of a function is compiled. The rest is replayed, operator by operator.
type Extent = Literal["nothing", "optimizer", "everything"]


class _Seconds(NamedTuple):
    """What compiling saves in each call, and what it costs once."""

    saved_per_operator: float
    saved_per_byte: float  # Of the results of operators that can be fused.
    to_start: float
    to_compile_node: float


_CPU = _Seconds(3e-6, 7.5e-11, 7.5, 0.01)
_ACCELERATOR = _Seconds(2e-6, 1e-12, 10.0, 0.012)
# A replayed optimizer works in place. If it writes fewer bytes than this, it stays in the cache.
CACHED_OPTIMIZER_BYTES, CACHED_SPEED_UP = 2**27, 5
FUSED_ALREADY = 0.4  # Compiling saves less on an operator such as softmax than on a pointwise one.


def choose_extent(graph: fx.Graph, calls: float) -> Extent:
    """Return the extent with which `calls` calls end soonest, counting the time to compile."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    on_cpu = is_on_cpu(graph)
    seconds = _CPU if on_cpu else _ACCELERATOR
    optimizer = elementwise.find(nodes, ()).inner if on_cpu else set()
    is_cached = sum(map(_bytes, optimizer)) < CACHED_OPTIMIZER_BYTES
    saved = {
        node: calls * count * _saving(node, seconds, is_cached and node in optimizer)
        for node, count in _executions(nodes)
    }
    gain = sum(saved.values()) - seconds.to_start
    if gain <= 0:
        return "nothing"
    distinct = _count_distinct(cuts.cut(nodes, (), find_repeats=True)) if on_cpu else len(nodes)
    gains: dict[Extent, float] = {
        "nothing": 0,
        "optimizer": sum(saved[node] for node in saved if node in optimizer) - seconds.to_start,
        "everything": gain - seconds.to_compile_node * distinct,
    }
    return max(gains, key=gains.__getitem__)


def is_worth_compiling(flops: float, device: torch.device) -> bool:
    """Whether work that is done only once would, run eagerly, take longer than a few compiles."""
    return flops > (2.5e12 if device.type == "cpu" else 1e15)


def is_on_cpu(graph: fx.Graph) -> bool:
    """Whether all the tensors of a traced graph are on the CPU."""
    values = (node.meta.get("val") for node in graph.nodes)
    return all(x.device.type == "cpu" for x in values if isinstance(x, Tensor))


def _executions(nodes: Iterable[fx.Node]) -> Iterator[tuple[fx.Node, int]]:
    """Yield each node with how often one call runs it, which is more than once in a `scan`."""
    counts = [1]
    for node in nodes:
        if node.target is markers.BEGIN:
            counts.append(counts[-1] * node.args[-1])  # type: ignore[arg-type, operator]
        elif node.target is markers.END:
            counts.pop()
        else:
            yield node, counts[-1]


def _saving(node: fx.Node, seconds: _Seconds, is_cached: bool) -> float:
    if aliasing.is_view(node) or aliasing.is_item(node):
        return seconds.saved_per_operator / 3
    if is_product(node):
        return 0
    size = _bytes(node) / (CACHED_SPEED_UP if is_cached else 1)
    size *= 1 if aliasing.is_pointwise(node) else FUSED_ALREADY
    return seconds.saved_per_operator + seconds.saved_per_byte * size


def _bytes(node: fx.Node) -> int:
    value = node.meta.get("val")
    results = value if isinstance(value, list | tuple) else [value]
    return sum(x.nbytes for x in results if isinstance(x, Tensor))


def _count_distinct(pieces: list[cuts.Piece]) -> int:
    kinds: set[tuple[Hashable, ...]] = {
        tuple(map(node_kind, piece.nodes)) for piece in pieces if piece.kind == "general"
    }
    return sum(map(len, kinds))
