"""Cutting a traced graph into stages and loops, which make a `Program`."""

import re
from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor, fx

from fnlab.compile import aliasing, compiler, costs, cuts, matmuls
from fnlab.compile.costs import Extent
from fnlab.compile.extraction import Extract, attribute
from fnlab.compile.program import Block, Loop, Print, Program, Stage
from fnlab.compile.replay import Replay
from fnlab.compile.rewrites import STARTS_STAGE, rewrite
from fnlab.core import markers
from fnlab.core.printing import PRINT
from fnlab.core.private import compat
from fnlab.distributed import ranks

# These operators wait for the GPU, to learn whether they have succeeded.
_SOLVERS = re.compile(r"aten\._?(linalg_(?!vector_norm|cross)|cholesky|geqrf|ormqr|triangular_s)")


def build_program(traced: fx.GraphModule, extent: Extent | float) -> Program:
    """Cut a graph at each `scan` and around its repeated blocks, and compile the pieces.

    Constant tensors become inputs, so a piece's code and shapes determine what it computes.

    Args:
        traced: The graph, which this changes.
        extent: How much to compile, or the number of calls from which to decide that.
    """
    graph = traced.graph
    rewrite(graph)
    if not isinstance(extent, str):
        extent = costs.choose_extent(graph, extent)
    attributes = {node.name: attribute(node) for node in graph.find_nodes(op="get_attr")}
    constants = {name: value for name, value in attributes.items() if isinstance(value, Tensor)}
    has_branches = len(attributes) > len(constants)
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    results: Any = graph.output_node().args[0]
    stages = _Stages(graph, extent)
    block = _build_block(nodes, _names(results), stages)
    with compat.as_compile_error(compat.BuildError):
        stages.compile()
    operators = {node.target for node in nodes}
    waits = PRINT in operators or any(_SOLVERS.match(str(op)) for op in operators)
    return Program(
        block=block,
        inputs=_names(graph.find_nodes(op="placeholder")),
        outputs=_names(results),
        constants=constants,
        extent=extent,
        synchronizes=has_branches or waits,
        has_collectives=not operators.isdisjoint(ranks.COLLECTIVES),
    )


class _Stages:
    """Makes the stages of one program, and compiles them all at once."""

    def __init__(self, graph: fx.Graph, extent: Extent) -> None:
        self.order = {node: i for i, node in enumerate(graph.nodes)}
        self.extent, self.is_cut = extent, extent != "nothing" and costs.is_on_cpu(graph)
        self.uncompiled: list[tuple[Stage, Extract]] = []

    def build(self, nodes: list[fx.Node], outputs: list[fx.Node]) -> list[Stage]:
        """Return the stages that compute the `outputs` of some straight-line code."""
        pieces = [cuts.Piece(nodes)]
        if self.is_cut:
            pieces = cuts.cut(nodes, outputs, find_repeats=self.extent == "everything")
        needed, stages = set(outputs), []
        for piece in reversed(pieces):
            # A kernel has to return something, even if all it does is to overwrite its inputs.
            results = [node for node in piece.nodes if node in needed]
            if results := results or [x for x in piece.nodes if x.is_impure()][-1:]:
                extract = Extract(piece, results, self.order)
                needed.update(extract.inputs)
                stages.append(self._stage(extract))
        return stages[::-1]

    def _stage(self, extract: Extract) -> Stage:
        values = extract.input_values()
        computed = {node: i for i, node in enumerate(extract.nodes)}
        is_flat = extract.piece.kind == "elementwise"
        stage = Stage(
            inputs=_names(extract.inputs),
            input_strides=[None if x.is_contiguous() else x.stride() for x in values],
            outputs=_names(extract.outputs),
            storages=[computed.get(aliasing.base(node)) for node in extract.outputs],
            shape=max((x.shape for x in values), key=len) if is_flat else None,
            use_onednn=matmuls.prefers_onednn(extract.nodes),
        )
        is_chosen = is_flat or (self.extent == "everything" and extract.piece.kind == "general")
        # There is nothing to gain on a stage that only makes constants, or only takes views.
        if is_chosen and values and not all(map(aliasing.is_view, extract.nodes)):
            self.uncompiled.append((stage, extract))
        else:
            stage.kernel = Replay(extract)
        return stage

    def compile(self) -> None:
        """Give each stage that has none its kernel."""
        kernels = compiler.compile_stages([extract for _, extract in self.uncompiled])
        for (stage, _), kernel in zip(self.uncompiled, kernels, strict=True):
            stage.kernel = kernel


def _build_block(nodes: list[fx.Node], results: list[str], stages: _Stages) -> Block:
    """Turn nodes into instructions, which free every variable but `results` after its last use."""
    block: Block = []
    while nodes:
        if nodes[0].target is markers.BEGIN:
            end = _matching_end(nodes)
            block.append(_build_loop(nodes[0], nodes[1:end], nodes[end], stages))
            nodes = nodes[end + 1 :]
            continue
        if nodes[0].target is PRINT:
            tensors, text, vmapped_axes = cast(Any, nodes[0].args)
            block.append(Print(_names(tensors), text, vmapped_axes))
            nodes = nodes[1:]
            continue
        end = next((i for i in range(1, len(nodes)) if _starts_instruction(nodes[i])), len(nodes))
        stage_nodes = [node for node in nodes[:end] if not markers.unpacks_marker(node)]
        block += stages.build(stage_nodes, _stage_outputs(stage_nodes))
        nodes = nodes[end:]
    live = set(results)
    for instruction in reversed(block):
        instruction.last_uses = sorted({*instruction.inputs, *instruction.outputs} - live)
        live.update(instruction.inputs)
    return block


def _starts_instruction(node: fx.Node) -> bool:
    return node.target in markers.BETWEEN_STAGES or node.meta.get(STARTS_STAGE, False)


def _matching_end(nodes: list[fx.Node]) -> int:
    """Return the position of the marker that ends the `scan` that the first node begins."""
    depth = 0
    for i, node in enumerate(nodes):
        if node.target is markers.BEGIN:
            depth += 1
        elif node.target is markers.END:
            depth -= 1
        if depth == 0:
            return i
    raise AssertionError("a scan has no end")


def _build_loop(begin: Any, nodes: list[fx.Node], end: Any, stages: _Stages) -> Loop:
    carry_and_outputs, summed, axis, length = end.args
    operands = _names(begin.args[0])
    body_inputs, body_outputs = _result_names(begin), _names(carry_and_outputs)
    body = _build_block(nodes, body_outputs, stages)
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
            needs_the_view = user.op == "output" or user.target in markers.BETWEEN_STAGES
            needed.add(node if needs_the_view else aliasing.base(node))
    return [node for node in nodes if node in needed]


def _result_names(marker: Any) -> list[str]:
    """Name each tensor that a `scan` marker returns, including those that nothing reads."""
    names = {user.args[1]: user.name for user in marker.users}
    return [names.get(i, f"{marker.name}.{i}") for i in range(len(marker.args[0]))]


def _names(nodes: Iterable[fx.Node]) -> list[str]:
    return [node.name for node in nodes]
