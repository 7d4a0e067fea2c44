"""Cutting straight-line code into pieces that are quick to compile, because many are alike."""

import collections
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, fx

from fnlab.compile import aliasing, elementwise
from fnlab.compile.matmuls import is_product
from fnlab.compile.repeats import split_at_repeats
from fnlab.compile.rewrites import IN_EPILOGUE
from fnlab.core.private import aten

MIN_PARAMETERS = 8  # With fewer, one stage for the whole step compiles as quickly, and runs faster.
MAX_RECOMPUTED_DEPTH = 4
# Computing one of these again costs less than storing its result and reading that.
_CHEAP = {
    aten._to_copy.default,
    aten.relu.default,
    aten.neg.default,
    aten.pow.Tensor_Scalar,
    aten.add.Tensor,
    aten.sub.Tensor,
    aten.mul.Tensor,
    aten.mul.Scalar,
}


@dataclass
class Piece:
    """The nodes that become one stage.

    Attributes:
        nodes: The nodes that the stage computes for others.
        kind: `"elementwise"` is one pass of the optimizer over one parameter, and `"scalars"` is
            too little work to compile.
        recomputed: Other nodes, which the stage computes itself if it needs them.
        passed: Views that the stage is given, where it would otherwise take them from their base.
    """

    nodes: list[fx.Node]
    kind: Literal["general", "elementwise", "scalars"] = "general"
    recomputed: Collection[fx.Node] = field(default_factory=set)
    passed: Collection[fx.Node] = field(default_factory=set)


def cut(nodes: list[fx.Node], outputs: Collection[fx.Node], find_repeats: bool) -> list[Piece]:
    """Cut nodes into pieces, in the order in which those must run.

    Args:
        nodes: Straight-line code.
        outputs: Those of the nodes that later code reads.
        find_repeats: Whether to cut the model too, and not only the optimizer.
    """
    found = elementwise.find(nodes, set(outputs))
    if find_repeats and len(found.groups) < MIN_PARAMETERS:
        found = elementwise.Elementwise(set(), [])
    first, *later = _around_passes(nodes, found) if found.groups else [Piece(nodes)]
    if not find_repeats:
        return [first, *later]
    # The writes to inputs must follow every read, so only the last piece may hold them.
    body = [node for node in first.nodes if not node.meta.get(IN_EPILOGUE)]
    blocks = [Piece(block) for block in split_at_repeats(body)] or [Piece([])]
    blocks[-1].nodes += (node for node in first.nodes if node.meta.get(IN_EPILOGUE))
    _allow_recomputing(blocks)
    rows = _rows(body)
    for block in blocks:
        block.passed = rows
    return [*blocks, *later]


def _around_passes(nodes: list[fx.Node], found: elementwise.Elementwise) -> list[Piece]:
    """Order the other nodes around the elementwise passes, each as early as its inputs allow."""
    sinks = {node for group in found.groups for node in group}
    sums = {node for node in sinks if node.target is aten.sum.default}
    passes: dict[fx.Node, int] = {}  # How many passes must have ended before a node can run.
    for node in nodes:
        needed = (passes.get(x, 0) + (x in sums) for x in node.all_input_nodes)
        passes[node] = max(needed, default=0)
    others = [node for node in nodes if node not in sinks and node not in found.inner]
    last = max(passes.values())
    final = _final_nodes(others, sinks, lambda node: passes[node] == last > 0)
    pieces: list[Piece] = []
    for number in range(last + 1):
        ready = [node for node in others if passes[node] == number and node not in final]
        pieces += _scalars_first(ready) if number else [Piece(ready)]
        for group in found.groups:
            ending = [node for node in group if node in sums and passes[node] == number]
            pieces.append(Piece(ending, "elementwise", found.inner))
    for group in found.groups:
        pieces.append(Piece([x for x in group if x not in sums], "elementwise", found.inner))
    ending = [node for node in others if node in final]
    return [*pieces, Piece(ending, "scalars" if all(map(_is_scalar, ending)) else "general")]


def _final_nodes(
    others: list[fx.Node], sinks: set[fx.Node], is_late: Callable[[fx.Node], bool]
) -> set[fx.Node]:
    """Return the writes to other inputs, which run last, and the nodes that only they need."""
    overwritten = {base for node in sinks for base in aliasing.mutated_bases(node)}
    final: set[fx.Node] = set()
    for node in reversed(others):
        can_wait = (is_late(node) or node.target is aten.clone.default) and final.issuperset(
            node.users
        )
        is_tensor = isinstance(node.meta.get("val"), Tensor) and not aliasing.is_item(node)
        reads_old = any(aliasing.base(x) in overwritten for x in node.all_input_nodes)
        if node.meta.get(IN_EPILOGUE) or (can_wait and is_tensor and not reads_old):
            final.add(node)
    return final


def _scalars_first(nodes: list[fx.Node]) -> list[Piece]:
    """Split off the arithmetic on a pass's sums, which grows with the number of parameters."""
    others: dict[fx.Node, None] = {}
    for node in nodes:
        if not _is_scalar(node) or any(x in others for x in node.all_input_nodes):
            others[node] = None
    return [Piece([node for node in nodes if node not in others], "scalars"), Piece(list(others))]


def _is_scalar(node: fx.Node) -> bool:
    """Whether the node computes with scalars only, or with a vector that was stacked from them."""
    values = (x.meta.get("val") for x in (node, *node.all_input_nodes) if not _is_stack(x))
    return all(isinstance(x, Tensor) and not x.ndim for x in values)


def _is_stack(node: fx.Node) -> bool:
    return node.target is aten.stack.default and node.meta["val"].ndim == 1


def _rows(nodes: list[fx.Node]) -> set[fx.Node]:
    """Return the views like `x[i]`. If each block took its own row, no two would be alike."""
    if any(node.target is aten.as_strided.default for node in nodes):
        return set()  # That operator counts from the start of the whole storage.
    local = set(nodes)
    rows = [node for node in nodes if node.target is aten.select.int]
    rows += (row for node in nodes if node.target is aten.unbind.int for row in node.users)
    return {row for row in rows if aliasing.base(row) in local}


def _allow_recomputing(pieces: list[Piece]) -> None:
    """Let the backward pass compute cheap activations again, as it does within one stage."""
    mutated = {x for piece in pieces for node in piece.nodes for x in aliasing.mutated_bases(node)}
    reads = [
        {aliasing.base(x) for node in piece.nodes for x in node.all_input_nodes} for piece in pieces
    ]
    cheap: dict[fx.Node, int] = {}  # Each with the number of its piece.
    for i, piece in enumerate(pieces[:-1]):
        # What the next piece reads is stored, so that the first block is like the others.
        cheap |= dict.fromkeys(_cheap_nodes(piece.nodes, reads[i + 1], mutated), i)
    for i, piece in enumerate(pieces):
        recomputed: set[fx.Node] = set()
        wanted = [(node, cheap[node]) for node in reads[i] if cheap.get(node, i) < i]
        while wanted:
            node, owner = wanted.pop()
            if cheap.get(node) == owner and node not in recomputed:
                recomputed.add(node)
                wanted += ((aliasing.base(x), owner) for x in node.all_input_nodes)
        piece.recomputed = recomputed


def _cheap_nodes(nodes: list[fx.Node], stored: set[fx.Node], mutated: set[fx.Node]) -> set[fx.Node]:
    """Return the nodes that can be computed again from hardly more memory than they take."""
    factors = (x for node in nodes if is_product(node) for x in node.all_input_nodes)
    stored = stored | set(map(aliasing.base, factors))
    depths: collections.Counter[fx.Node] = collections.Counter()
    sources: dict[fx.Node, set[fx.Node]] = {}
    for node in nodes:
        if node.target not in _CHEAP or node in stored:
            continue
        bases = [aliasing.base(x) for x in node.all_input_nodes]
        needed = {source for base in bases for source in sources.get(base, [base])}
        depth = 1 + max((depths[base] for base in bases), default=0)
        size = sum(x.meta["val"].nbytes for x in needed if x.op == "call_function")
        is_cheap = depth <= MAX_RECOMPUTED_DEPTH and size <= 1.25 * node.meta["val"].nbytes
        if is_cheap and mutated.isdisjoint((node, *(x for x in bases if x.op != "placeholder"))):
            sources[node], depths[node] = needed, depth
    return set(sources)
