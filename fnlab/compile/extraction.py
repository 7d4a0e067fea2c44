"""Copying a piece of a traced graph into a graph of its own, so that equal pieces look the same."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from fnlab.compile import aliasing
from fnlab.compile.cuts import Piece


class Extract:
    """The code that computes some nodes of a piece.

    Args:
        piece: The piece.
        outputs: The nodes to return. Nodes with side effects are computed too.
        order: The position of each node in the traced graph.

    Attributes:
        nodes: The nodes that are computed, in order.
        inputs: The nodes whose values are passed in.
    """

    def __init__(
        self, piece: Piece, outputs: Sequence[fx.Node], order: Mapping[fx.Node, int]
    ) -> None:
        self.piece, self.outputs, self.own = piece, outputs, set(piece.nodes)
        computed: set[fx.Node] = set()
        pending = [*outputs, *(node for node in piece.nodes if node.is_impure())]
        while pending:
            node = self._resolve(pending.pop())
            if node not in computed and self._is_computed(node):
                computed.add(node)
                pending += node.all_input_nodes
        self.nodes = sorted(computed, key=order.__getitem__)
        read = (self._resolve(x) for node in self.nodes for x in node.all_input_nodes)
        self.inputs = [node for node in dict.fromkeys(read) if node not in computed]

    def _is_computed(self, node: fx.Node) -> bool:
        """A stage takes a view again from its base, so the compiler knows what shares memory."""
        if node in self.own or node in self.piece.recomputed:
            return True
        is_passed = self.piece.kind == "elementwise" or node in self.piece.passed
        return (aliasing.is_view(node) and not is_passed) or isinstance(
            attribute(node), fx.GraphModule
        )

    def _resolve(self, node: fx.Node) -> fx.Node:
        """Look through the in-place writes that an earlier stage has already made."""
        while node not in self.own and not aliasing.is_view(node):
            if (written := aliasing.aliased_input(node)) is None:
                break
            node = written
        return node

    def input_values(self) -> list[Tensor]:
        """Return the fake tensors that the inputs were traced with."""
        return [node.meta["val"] for node in self.inputs]

    def source(self) -> str:
        """Describe what is computed, apart from the inputs' shapes, without naming any node."""
        numbers = {node: f"%{i}" for i, node in enumerate((*self.inputs, *self.nodes))}

        def numbered(arguments: Any) -> Any:
            return fx.map_arg(arguments, lambda node: numbers[self._resolve(node)])

        lines = [
            _subgraph_source(attribute(node))
            if node.op == "get_attr"
            else (str(node.target), numbered(node.args), numbered(node.kwargs))
            for node in self.nodes
        ]
        return repr((lines, numbered(self.outputs)))

    def module(self) -> fx.GraphModule:
        """Build a module for the compiler."""
        graph, subgraphs = self.graph()
        for node in graph.nodes:
            node.meta.clear()  # The compiler has fake tensors of its own.
        return fx.GraphModule(subgraphs, graph)

    def graph(self) -> tuple[fx.Graph, dict[str, fx.GraphModule]]:
        """Build the graph, whose nodes keep their traced values. Also return its subgraphs."""
        graph, subgraphs = fx.Graph(), dict[str, fx.GraphModule]()
        if self.piece.kind == "elementwise":
            graph.placeholder("length")
        copies = {node: graph.placeholder(f"x{i}") for i, node in enumerate(self.inputs)}
        for node in self.nodes:
            if node.op == "get_attr":
                subgraphs[name := f"subgraph{len(subgraphs)}"] = attribute(node)
                copies[node] = graph.get_attr(name)
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: copies[self._resolve(x)])
            # The compiler may give an operator's result other strides than it was traced with.
            copies[node] = graph.call_function(aliasing.for_any_strides(node.target), args, kwargs)
        for node, copy in copies.items():
            copy.meta["val"] = node.meta.get("val")
        graph.output(tuple(copies[node] for node in self.outputs))
        return graph, subgraphs


def attribute(node: Any) -> Any:
    """Return the constant or the subgraph that a `get_attr` node names, or else `None`."""
    if node.op != "get_attr":
        return None
    return operator.attrgetter(node.target)(node.graph.owning_module)


def _subgraph_source(part: fx.GraphModule | Tensor) -> list[object]:
    """Return the code of a subgraph, such as a branch of `cond`, with its constants."""
    if isinstance(part, Tensor):
        return [part.dtype, part.tolist()]
    constants = (attribute(node) for node in part.graph.find_nodes(op="get_attr"))
    return [part.code, *map(_subgraph_source, constants)]
