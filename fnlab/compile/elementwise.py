"""Finding the part of a step that treats each element of a parameter alike, as Adam does.

That part is the same for all parameters, whatever their shapes. So it is compiled once, for vectors
of any length, and called for each parameter. A step has to know a gradient's norm before it updates
anything, so the work is done in *passes*: each ends in sums, and the last overwrites the state.
A pass computes again what an earlier one has, which is faster than storing it.
"""

import collections
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fnlab.compile import aliasing
from fnlab.compile.rewrites import IN_EPILOGUE
from fnlab.core import private
from fnlab.core.private import aten


@dataclass
class Elementwise:
    """The elementwise nodes of some straight-line code.

    Attributes:
        inner: The nodes that only other elementwise nodes read. They are never stored.
        groups: For each parameter, its *sinks*: the sums, the writes to inputs, and the results.
    """

    inner: set[fx.Node]
    groups: list[list[fx.Node]]


def find(nodes: list[fx.Node], outputs: Collection[fx.Node]) -> Elementwise:
    """Find the chains of pointwise operators that end in sums, overwritten inputs or `outputs`."""
    # Nodes will be reordered, which is safe only after the last side effect.
    start = max((i + 1 for i, node in enumerate(nodes) if _has_side_effect(node)), default=0)
    local, nodes, chained = set(nodes), nodes[start:], set[fx.Node]()
    for node in reversed(nodes):
        readers = (user for user in node.users if user in local)
        if _is_elementwise(node, local) and all(x in chained or _is_sink(x) for x in readers):
            chained.add(node)
    _drop_accumulations(nodes, chained)
    groups = [
        group
        for group in _connected(nodes, chained)
        if any(node.target is aten.copy_.default or node in outputs for node in group)
    ]
    members = {node for group in groups for node in group}
    inner = {node for node in members if node in chained and node not in outputs}
    return Elementwise(inner, [[x for x in group if x not in inner] for group in groups])


def _has_side_effect(node: fx.Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random or (private.mutates(node.target) and not node.meta.get(IN_EPILOGUE))


def _is_elementwise(node: fx.Node, local: set[fx.Node]) -> bool:
    """Whether the node means the same if its tensors, apart from scalars, are flattened."""
    value = node.meta.get("val")
    if not (aliasing.is_pointwise(node) and isinstance(value, Tensor) and value.numel()):
        return False
    vectors = [x for x in node.all_input_nodes if x.meta["val"].ndim]
    return bool(vectors) and all(
        x.meta["val"].shape == value.shape
        and x.meta["val"].is_contiguous()
        and (aliasing.base(x) is x or aliasing.base(x) in local)  # No view of an input.
        for x in vectors
    )


def _is_sink(node: fx.Node) -> bool:
    if node.target is aten.copy_.default and node.meta.get(IN_EPILOGUE):
        return node.all_input_nodes[0].meta["val"].is_contiguous()
    return node.target is aten.sum.default


def _drop_accumulations(nodes: list[fx.Node], chained: set[fx.Node]) -> None:
    """Leave a sum of several gradients where it is. Delaying it would keep them all in memory."""
    sources: dict[fx.Node, set[fx.Node]] = {}
    for node in nodes:
        if node not in chained:
            continue
        sources[node] = set()
        for x in node.all_input_nodes:
            if x in chained:
                sources[node] |= sources[x]
            elif x.op != "placeholder" and x.meta["val"].ndim:
                sources[node].add(x)
        dropped = [node] if len(sources[node]) > 1 else []
        while dropped:
            if (x := dropped.pop()) in chained:
                chained.remove(x)
                dropped += x.all_input_nodes


def _connected(nodes: list[fx.Node], chained: set[fx.Node]) -> list[list[fx.Node]]:
    """Group the chained nodes and their sinks. Those that share a vector are in one group."""
    parents: dict[fx.Node, fx.Node] = {}

    def root(node: fx.Node) -> fx.Node:
        while (parent := parents.setdefault(node, node)) is not node:
            parents[node] = parents[parent]
            node = parent
        return node

    members = [x for x in nodes if x in chained or not chained.isdisjoint(x.all_input_nodes)]
    for node in members:
        for x in node.all_input_nodes:
            if x.meta["val"].ndim:
                parents[root(node)] = root(x)
    groups: dict[fx.Node, list[fx.Node]] = collections.defaultdict(list)
    for node in members:
        groups[root(node)].append(node)
    return list(groups.values())
