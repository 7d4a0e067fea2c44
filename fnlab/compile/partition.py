"""Cutting a traced graph into stages and loops, which make a `Program`."""

import collections
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, fx

from fnlab.compile import aliasing, matmuls
from fnlab.compile.private.inductor import Kernel
from fnlab.compile.program import Block, Loop, Program, Stage
from fnlab.compile.rewrites import STARTS_STAGE, rewrite
from fnlab.core import scan
from fnlab.distributed import ranks

type Compiler = Callable[[fx.GraphModule, list[Tensor]], Kernel]

# These operators wait for the GPU, to learn whether they have succeeded.
_SOLVERS = re.compile(r"aten\._?(linalg_(?!vector_norm|cross)|cholesky|geqrf|ormqr|triangular_s)")


class _Uncompiled(NamedTuple):
    """A stage that has no kernel yet."""

    stage: Stage
    graph: fx.GraphModule
    example_inputs: list[Tensor]


def build_program(traced: fx.GraphModule, compiler: Compiler) -> Program:
    """Cut a graph at the start and end of each `scan`, and compile the pieces.

    Constant tensors become inputs, so a piece's code and shapes determine what it computes.
    """
    rewrite(traced.graph)
    attributes = {node.name: _attribute(node) for node in traced.graph.find_nodes(op="get_attr")}
    constants = {name: value for name, value in attributes.items() if isinstance(value, Tensor)}
    has_branches = len(attributes) > len(constants)
    nodes = [node for node in traced.graph.nodes if node.op == "call_function"]
    results: Any = traced.graph.output_node().args[0]
    outputs = _names(results)
    uncompiled: list[_Uncompiled] = []
    block = _build_block(nodes, outputs, uncompiled)
    # The largest stage goes first. On a new machine, the toolchain is prepared while it is lowered.
    uncompiled.sort(key=lambda x: len(x.graph.graph.nodes), reverse=True)
    for stage, graph, example_inputs in uncompiled:
        stage.kernel = compiler(graph, example_inputs)
    return Program(
        block=block,
        inputs=_names(traced.graph.find_nodes(op="placeholder")),
        outputs=outputs,
        constants=constants,
        synchronizes=has_branches or any(_SOLVERS.match(str(node.target)) for node in nodes),
        has_collectives=any(node.target in ranks.COLLECTIVES for node in nodes),
    )


def _attribute(node: Any) -> Any:
    """Return the constant or the subgraph that a `get_attr` node names, or else `None`."""
    if node.op != "get_attr":
        return None
    return operator.attrgetter(node.target)(node.graph.owning_module)


def _build_block(nodes: list[fx.Node], results: list[str], uncompiled: list[_Uncompiled]) -> Block:
    """Turn nodes into instructions, which free every variable but `results` after its last use."""
    block: Block = []
    while nodes:
        if nodes[0].target is scan.BEGIN:
            end = _matching_end(nodes)
            block.append(_build_loop(nodes[0], nodes[1:end], nodes[end], uncompiled))
            nodes = nodes[end + 1 :]
            continue
        end = next((i for i in range(1, len(nodes)) if _starts_instruction(nodes[i])), len(nodes))
        stage_nodes = [node for node in nodes[:end] if not scan.unpacks_marker(node)]
        if outputs := _stage_outputs(stage_nodes):
            block.append(_build_stage(stage_nodes, outputs, uncompiled))
        nodes = nodes[end:]
    live = set(results)
    for instruction in reversed(block):
        instruction.last_uses = sorted({*instruction.inputs, *instruction.outputs} - live)
        live.update(instruction.inputs)
    return block


def _starts_instruction(node: fx.Node) -> bool:
    return node.target is scan.BEGIN or node.meta.get(STARTS_STAGE, False)


def _matching_end(nodes: list[fx.Node]) -> int:
    """Return the position of the marker that ends the `scan` that the first node begins."""
    depth = 0
    for i, node in enumerate(nodes):
        if node.target is scan.BEGIN:
            depth += 1
        elif node.target is scan.END:
            depth -= 1
        if depth == 0:
            return i
    raise AssertionError("a scan has no end")


def _build_loop(begin: Any, nodes: list[fx.Node], end: Any, uncompiled: list[_Uncompiled]) -> Loop:
    carry_and_outputs, summed, axis, length = end.args
    operands = _names(begin.args[0])
    body_inputs, body_outputs = _result_names(begin), _names(carry_and_outputs)
    body = _build_block(nodes, body_outputs, uncompiled)
    defined = {*body_inputs, *(name for instruction in body for name in instruction.outputs)}
    read = {*body_outputs, *(name for instruction in body for name in instruction.inputs)}
    return Loop(
        body=body,
        operands=operands,
        body_inputs=body_inputs,
        body_outputs=body_outputs,
        outputs=_result_names(end),
        inputs=sorted({*operands, *(read - defined)}),
        summed=summed,
        axis=axis,
        length=length,
    )


def _stage_outputs(nodes: list[fx.Node]) -> list[fx.Node]:
    """Return those of a stage's nodes that later code reads.

    A later stage gets the base of a view, and takes the view again. That way the compiler knows
    which of that stage's tensors share memory.
    """
    in_stage, needed = set(nodes), set()
    for node in nodes:
        for user in node.users.keys() - in_stage:
            needs_the_view = user.op == "output" or user.target in scan.MARKERS
            needed.add(node if needs_the_view else aliasing.base(node))
    if outputs := [node for node in nodes if node in needed]:
        return outputs
    # A kernel has to return something, even if all it does is to overwrite its inputs.
    return [node for node in nodes if aliasing.mutated_bases(node)][-1:]


def _build_stage(
    nodes: list[fx.Node], outputs: list[fx.Node], uncompiled: list[_Uncompiled]
) -> Stage:
    graph, inputs = _extract_graph(nodes, outputs)
    example_inputs = [node.meta["val"] for node in inputs]
    in_stage, bases = set(nodes), [aliasing.base(node) for node in outputs]
    counts = collections.Counter(bases)
    stage = Stage(
        inputs=_names(inputs),
        input_strides=[None if x.is_contiguous() else x.stride() for x in example_inputs],
        outputs=_names(outputs),
        owns_memory=[base in in_stage and counts[base] == 1 for base in bases],
        use_onednn=matmuls.prefers_onednn(nodes),
    )
    uncompiled.append(_Uncompiled(stage, graph, example_inputs))
    return stage


def _extract_graph(
    nodes: list[fx.Node], outputs: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Copy nodes into a graph of their own. Also return the outer nodes that are its inputs."""
    graph, in_stage = fx.Graph(), set(nodes)
    inputs: list[fx.Node] = []
    subgraphs: dict[str, fx.GraphModule] = {}
    copies: dict[fx.Node, fx.Node] = {}
    for outer in (x for node in nodes for x in node.all_input_nodes if x not in in_stage):
        base = aliasing.base(outer)
        if base not in copies and not isinstance(_attribute(outer), fx.GraphModule):
            copies[base] = graph.placeholder(f"x{len(inputs)}")
            inputs.append(base)

    def copy(node: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        if node.op == "get_attr":
            name = f"subgraph{len(subgraphs)}"
            subgraphs[name] = _attribute(node)
            copies[node] = graph.get_attr(name)
        elif node not in in_stage and not aliasing.is_view(node):
            # This is an in-place write that an earlier stage has already made.
            copies[node] = copy(aliasing.aliased_input(node) or node)
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copy)
            # The compiler may give an operator's result other strides than it was traced with.
            copies[node] = graph.call_function(aliasing.for_any_strides(node.target), args, kwargs)
        return copies[node]

    for node in nodes:
        copy(node)
    graph.output(tuple(copies[node] for node in outputs))
    graph.eliminate_dead_code()
    return fx.GraphModule(subgraphs, graph), inputs


def _result_names(marker: Any) -> list[str]:
    """Name each tensor that a `scan` marker returns, including those that nothing reads."""
    names = {user.args[1]: user.name for user in marker.users}
    return [names.get(i, f"{marker.name}.{i}") for i in range(len(marker.args[0]))]


def _names(nodes: Iterable[fx.Node]) -> list[str]:
    return [node.name for node in nodes]
