"""Keeping the meaning of in-place writes and views when a graph is cut into stages.

The compiler follows writes within one stage. Any other write is turned into a pure operator. The
graph then gets an epilogue, which overwrites the inputs that the function changes or that were
donated, and takes the views that the function returns.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fnlab.compile import aliasing
from fnlab.compile.rewrites import IN_EPILOGUE, STARTS_STAGE
from fnlab.core import markers
from fnlab.core.private import aten, tracing


class _Alias(NamedTuple):
    """How to make an output that shares its memory from the base of that memory."""

    input_position: int | None  # `None` if the base is not an input.
    views: list[fx.Node]


def scans_need_unrolling(graph: fx.Graph) -> bool:
    """Whether a `scan` has a side effect that a body which is traced once cannot reproduce.

    That is a write that another iteration would see, a write to memory that a carry shares, or a
    tensor that leaves the body other than as its result.
    """
    open_loops: list[tuple[Any, set[fx.Node]]] = []  # Each first marker, and its body's nodes.
    carry_aliases: set[fx.Node] = set()
    for node in graph.nodes:
        for target in aliasing.mutated_bases(node):
            if target in carry_aliases or (open_loops and target not in open_loops[-1][1]):
                return True
        if node.target is markers.BEGIN:
            open_loops.append((node, set()))
        elif node.target is markers.END:
            begin, body = open_loops.pop()
            if _used_after_loop(begin, node):  # For example, the body has appended to a list.
                return True
            operands, carry_size = begin.args[:2]
            bases = [aliasing.base(x) for x in node.args[0][:carry_size]]
            if len(body.intersection(bases)) < carry_size or not carry_aliases.isdisjoint(bases):
                carry_aliases.update(bases, map(aliasing.base, operands))
                carry_aliases.update(x for x in node.users if x.args[1] < carry_size)
        elif open_loops and node not in open_loops[-1][0].users:
            open_loops[-1][1].add(node)
    return False


def move_to_epilogue(
    traced: fx.GraphModule, donated: Sequence[int]
) -> tuple[fx.GraphModule, list[int]]:
    """Make a graph that can be cut anywhere before its epilogue.

    Args:
        traced: The traced function, which this changes.
        donated: The positions of the inputs that results may overwrite. If there are any, no two
            results share memory.

    Returns:
        The new graph, and the positions of the other inputs that the function writes to.
    """
    aliases = {} if donated else _replace_aliases_with_bases(traced.graph)
    final_values: dict[int, fx.Node] = {}
    if _writes_across_stages(traced.graph):
        traced, final_values = _functionalize(traced)
    graph = traced.graph
    inputs, output_node = graph.find_nodes(op="placeholder"), graph.output_node()
    results: Any = output_node.args[0]
    outputs: list[fx.Node] = list(results)
    final_values = {i: value for i, value in final_values.items() if i not in donated}
    with graph.inserting_before(output_node):
        copies = {inputs[i]: _clone(value) for i, value in final_values.items()}
        if donated:
            positions = match_donations(_values(inputs), _values(outputs), donated)
            for j, position in enumerate(positions):
                if position is None:  # The output may be a view of what is about to be overwritten.
                    outputs[j] = _clone(outputs[j])
                elif outputs[j] is not inputs[position]:
                    copies[inputs[position]] = _clone(outputs[j])
                    outputs[j] = inputs[position]
        for target, value in copies.items():
            copy = graph.call_function(aten.copy_.default, (target, value))
            copy.meta |= {IN_EPILOGUE: True, "val": target.meta["val"]}
        before_views = output_node.prev
        for j, (position, views) in aliases.items():
            if position is not None:
                outputs[j] = inputs[position]
            for view in views:
                outputs[j] = graph.node_copy(
                    view, dict.fromkeys(view.all_input_nodes, outputs[j]).get
                )
                outputs[j].meta[IN_EPILOGUE] = True
    # A stage that only takes views is not compiled, so its results stay views.
    before_views.next.meta[STARTS_STAGE] = True
    output_node.args = (outputs,)
    return traced, list(final_values)


def match_donations(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], donated: Sequence[int]
) -> list[int | None]:
    """For each output, find the first unused donated input of its shape, dtype and device."""
    unused: dict[Hashable, list[int]] = collections.defaultdict(list)
    for i in reversed(donated):
        unused[inputs[i].shape, inputs[i].dtype, inputs[i].device].append(i)
    candidates = (unused[x.shape, x.dtype, x.device] for x in outputs)
    return [positions.pop() if positions else None for positions in candidates]


def _values(nodes: Sequence[fx.Node]) -> list[Tensor]:
    """Return the fake tensors that the nodes were traced with."""
    return [node.meta["val"] for node in nodes]


def _clone(node: fx.Node) -> fx.Node:
    clone = node.graph.call_function(aten.clone.default, (node,))
    value = node.meta["val"]
    clone.meta["val"] = value if value.is_contiguous() else value.clone()  # Cloning is slow.
    return clone


def _replace_aliases_with_bases(graph: fx.Graph) -> dict[int, _Alias]:
    """Where an output shares memory with an input or another output, make its base the output.

    Returns:
        How to make each such output again, by the output's position.
    """
    positions = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    outputs: Any = graph.output_node().args[0]
    bases = [aliasing.base(x) for x in outputs]
    counts = collections.Counter(bases)
    aliases = {
        j: _Alias(positions.get(base), aliasing.view_chain(outputs[j]))
        for j, base in enumerate(bases)
        if base in positions or counts[base] > 1
    }
    graph.output_node().args = ([bases[j] if j in aliases else x for j, x in enumerate(outputs)],)
    return aliases


def _writes_across_stages(graph: fx.Graph) -> bool:
    """Whether an operator writes to an input, or to a tensor that an earlier stage made."""
    in_stage: set[fx.Node] = set()
    for node in graph.nodes:
        if not in_stage.issuperset(aliasing.mutated_bases(node)):
            return True
        if node.target in markers.BETWEEN_STAGES:
            in_stage.clear()
        elif node.op == "call_function" and not markers.unpacks_marker(node):
            in_stage.add(node)
    return False


def _functionalize(traced: fx.GraphModule) -> tuple[fx.GraphModule, dict[int, fx.Node]]:
    """Return the graph without in-place writes, and the final value of each input it wrote to."""
    traced.recompile()
    example_inputs = _values(traced.graph.find_nodes(op="placeholder"))
    pure = tracing.record(torch.func.functionalize(lambda *inputs: traced(*inputs)), example_inputs)
    inputs, final_values = pure.graph.find_nodes(op="placeholder"), {}
    for node in pure.graph.find_nodes(op="call_function", target=aten.copy_.default):
        final_values[inputs.index(node.args[0])] = node.args[1]
        node.replace_all_uses_with(node.args[1])
        pure.graph.erase_node(node)
    _hoist_from_loops(pure.graph)
    return pure, final_values


def _hoist_from_loops(graph: fx.Graph) -> None:
    """Move nodes that code after a loop needs from the loop's body to just before the loop.

    Functionalization applies a write where its tensor is next read, which may be inside a body.
    """
    begins = []
    for node in list(graph.nodes):
        if node.target is markers.BEGIN:
            begins.append(node)
        elif node.target is markers.END:
            begin = begins.pop()
            for needed in _used_after_loop(begin, node):
                begin.prepend(needed)


def _used_after_loop(begin: fx.Node, end: fx.Node) -> list[fx.Node]:
    """Return the nodes of a loop's body that code after the loop depends on, in their order."""
    local, used_after, node = {end}, [], end.prev
    while node is not begin:
        if local.issuperset(node.users):
            local.add(node)
        else:
            used_after.append(node)
        node = node.prev
    return used_after[::-1]
