"""Keep the meaning of in-place writes and views when a graph is cut into stages.

The compiler follows writes within one stage. Any other write is turned into a pure operator, and
an input that the function changes is overwritten at the very end, as a donated one is.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fnlab.compile import aliasing
from fnlab.compile.rewrites import ENDING, NEW_STAGE
from fnlab.core import scan
from fnlab.core.private import aten, tracing


def need_unrolling(graph: fx.Graph) -> bool:
    """Whether a write would be seen by another turn of a `scan`, or through its carry, or whether
    a tensor leaves a body by a side effect. A body that is traced once cannot show that."""
    loops: list[tuple[Any, set[fx.Node]]] = []  # Each open loop's marker, and what its body made.
    shared: set[fx.Node] = set()  # What a carry may share its memory with.
    for node in graph.nodes:
        for target in aliasing.written(node):
            if target in shared or (loops and target not in loops[-1][1]):
                return True
        if node.target is scan.BEGIN:
            loops.append((node, set()))
        elif node.target is scan.END:
            begin, made = loops.pop()
            if _escaping(begin, node):  # The body has put a tensor into a list, say.
                return True
            carried = begin.args[1]
            roots = [aliasing.root(x) for x in node.args[0][:carried]]
            if len(made.intersection(roots)) < carried or not shared.isdisjoint(roots):
                shared.update(roots, map(aliasing.root, begin.args[0]))
                shared.update(x for x in node.users if x.args[1] < carried)
        elif loops and node not in loops[-1][0].users:
            loops[-1][1].add(node)
    return False


def settle(traced: fx.GraphModule, donated: Sequence[int]) -> tuple[fx.GraphModule, list[int]]:
    """A graph that can be cut anywhere before its ending, and the positions of the inputs that the
    function itself writes to. With `donated` inputs, each result has memory of its own."""
    shared = {} if donated else _detach_shared_outputs(traced.graph)
    changed: dict[int, fx.Node] = {}
    if _writes_across_stages(traced.graph):
        traced, changed = _functionalized(traced)
    graph = traced.graph
    inputs, end = graph.find_nodes(op="placeholder"), graph.output_node()
    outputs = list(end.args[0])
    changed = {i: value for i, value in changed.items() if i not in donated}
    with graph.inserting_before(end):
        copies = {inputs[i]: _clone(value) for i, value in changed.items()}
        if donated:
            places = matches(*([x.meta["val"] for x in xs] for xs in (inputs, outputs)), donated)
            for j, place in enumerate(places):
                if place is None:  # It may be a view of what is about to be overwritten.
                    outputs[j] = _clone(outputs[j])
                elif outputs[j] is not inputs[place]:
                    copies[inputs[place]], outputs[j] = _clone(outputs[j]), inputs[place]
        for target, value in copies.items():
            graph.call_function(aten.copy_.default, (target, value)).meta[ENDING] = True
        last = end.prev
        for j, (position, views) in shared.items():
            outputs[j] = outputs[j] if position is None else inputs[position]
            for view in views:
                outputs[j] = graph.node_copy(view, lambda _, of=outputs[j]: of)
                outputs[j].meta[ENDING] = True
    last.next.meta[NEW_STAGE] = True  # A stage of views alone is not compiled, so they stay views.
    end.args = (outputs,)
    return traced, list(changed)


def matches(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], donated: Sequence[int]
) -> list[int | None]:
    """For each output, the position of the first free donated input of its shape and dtype."""
    free: dict[Hashable, list[int]] = collections.defaultdict(list)
    for i in reversed(donated):
        free[inputs[i].shape, inputs[i].dtype, inputs[i].device].append(i)
    return [fit.pop() if (fit := free[x.shape, x.dtype, x.device]) else None for x in outputs]


def _clone(node: fx.Node) -> fx.Node:
    clone = node.graph.call_function(aten.clone.default, (node,))
    clone.meta["val"] = node.meta["val"].clone()
    return clone


def _detach_shared_outputs(graph: fx.Graph) -> dict[int, tuple[int | None, list[fx.Node]]]:
    """Where an output shares memory with an input or another output, return its root instead.

    Gives, for each such output, the input's position, if any, and the views to take of the root.
    """
    positions = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    outputs: Any = graph.output_node().args[0]
    roots = [aliasing.root(x) for x in outputs]
    counts = collections.Counter(roots)
    shared = {
        j: (positions.get(root), aliasing.views(outputs[j]))
        for j, root in enumerate(roots)
        if root in positions or counts[root] > 1
    }
    graph.output_node().args = ([roots[j] if j in shared else x for j, x in enumerate(outputs)],)
    return shared


def _writes_across_stages(graph: fx.Graph) -> bool:
    made: set[fx.Node] = set()  # Since the last marker.
    for node in graph.nodes:
        if not made.issuperset(aliasing.written(node)):
            return True
        if node.target in scan.MARKERS:
            made.clear()
        elif node.op == "call_function" and not scan.unpacks_marker(node):
            made.add(node)
    return False


def _functionalized(traced: fx.GraphModule) -> tuple[fx.GraphModule, dict[int, fx.Node]]:
    """The graph without writes, and the last value of each input that it wrote to."""
    traced.recompile()
    like = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    pure = tracing.record(torch.func.functionalize(lambda *inputs: traced(*inputs)), like)
    inputs, changed = pure.graph.find_nodes(op="placeholder"), {}
    for node in pure.graph.find_nodes(op="call_function", target=aten.copy_.default):
        changed[inputs.index(node.args[0])] = node.args[1]
        node.replace_all_uses_with(node.args[1])
        pure.graph.erase_node(node)
    _hoist_from_loops(pure.graph)
    return pure, changed


def _hoist_from_loops(graph: fx.Graph) -> None:
    """A write is applied where its tensor is next read. If that is in a loop's body, and code after
    the loop reads the tensor too, compute it before the loop."""
    begins = []
    for node in list(graph.nodes):
        if node.target is scan.BEGIN:
            begins.append(node)
        elif node.target is scan.END:
            begin = begins.pop()
            for escaping in _escaping(begin, node):
                begin.prepend(escaping)


def _escaping(begin: fx.Node, end: fx.Node) -> list[fx.Node]:
    """The nodes of a loop's body that code after the loop needs, in their order."""
    staying, escaping, node = {end}, [], end.prev
    while node is not begin:
        if staying.issuperset(node.users):
            staying.add(node)
        else:
            escaping.append(node)
        node = node.prev
    return escaping[::-1]
