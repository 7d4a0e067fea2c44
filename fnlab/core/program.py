"""A traced function as a list of instructions: compiled stages, with loops around them."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fnlab.core import matmuls, scan
from fnlab.core.private import aten
from fnlab.core.private.inductor import Kernel
from fnlab.core.rewrites import NEW_STAGE, rewrite

Slots = dict[str, Tensor]

_SOLVERS = re.compile(r"aten\._?(linalg_(?!vector_norm|cross)|cholesky|geqrf|ormqr|triangular_s)")


@dataclass
class Stage:
    """Straight-line code. `frees` are the slots that nothing reads afterwards."""

    kernel: Kernel = field(init=False)
    inputs: list[str]
    outputs: list[str]
    onednn: bool
    frees: list[str] = field(default_factory=list)

    def run(self, slots: Slots) -> None:
        with matmuls.on_onednn() if self.onednn else nullcontext():
            results = self.kernel([slots[name].contiguous() for name in self.inputs])
        slots.update(zip(self.outputs, results, strict=True))


@dataclass
class Loop:
    """A `scan`. Its body reads `takes`, a carry then slices, and `gives` a carry then outputs."""

    body: Block
    starts: list[str]
    takes: list[str]
    gives: list[str]
    outputs: list[str]
    inputs: list[str]  # `starts`, and what the body reads from outside.
    summed: list[bool]
    axis: int
    count: int
    frees: list[str] = field(default_factory=list)

    def run(self, slots: Slots) -> None:
        carried = len(self.gives) - len(self.summed)
        starts = [slots[name] for name in self.starts]
        carry, kept = starts[:carried], [list[Tensor]() for _ in self.summed]
        for i in range(self.count):
            slices = (x.select(self.axis, i) for x in starts[carried:])
            inner = slots | dict(zip(self.takes, (*carry, *slices), strict=True))
            _run(self.body, inner)
            carry = [inner[name] for name in self.gives[:carried]]
            for values, name, add in zip(kept, self.gives[carried:], self.summed, strict=True):
                if add and i > 1:  # By now the total is the loop's own tensor.
                    values[0].add_(inner[name])
                else:
                    values.append(values.pop() + inner[name] if add and i else inner[name])
        outer = {id(x) for x in slots.values()}  # Later stages take their inputs to be apart.
        carry = [x.clone() if id(x) in outer else x for x in carry]
        joined = (
            values[0] if add else torch.stack(values, self.axis)
            for values, add in zip(kept, self.summed, strict=True)
        )
        slots.update(zip(self.outputs, (*carry, *joined), strict=True))


Block = list[Stage | Loop]


@dataclass
class Program:
    """Takes the traced function's tensors and gives its results."""

    block: Block
    inputs: list[str]
    outputs: list[str]
    literals: Slots  # From `torch.tensor(...)` in the function.
    captured: Slots  # Tensors that the function closes over.
    waits: bool  # Whether it calls a solver, which waits for the GPU and would spoil a capture.

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        slots = dict(zip(self.inputs, tensors, strict=True)) | self.literals | self.captured
        _run(self.block, slots)
        return [slots[name] for name in self.outputs]


def _run(block: Block, slots: Slots) -> None:
    for instruction in block:
        instruction.run(slots)
        for name in instruction.frees:
            del slots[name]


Compiler = Callable[[fx.GraphModule, list[Tensor]], Kernel]
Pending = list[tuple[Stage, fx.GraphModule, list[Tensor]]]  # Stages that have no kernel yet.


def assemble(traced: fx.GraphModule, compiler: Compiler) -> Program:
    """Cut a graph at `scan`'s markers, and compile the pieces.

    Constant tensors become inputs, so a piece's text and shapes say all that it computes.
    """
    rewrite(traced.graph)
    literals, captured = Slots(), Slots()
    for node in traced.graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(traced)
        fresh = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        (literals if fresh else captured)[node.name] = value.detach()
    nodes = [node for node in traced.graph.nodes if node.op == "call_function"]
    outputs = _names(traced.graph.output_node().args[0])
    pending: Pending = []
    block = _block(nodes, outputs, pending)
    # The largest goes first, since a machine's first compile has work to do beside its lowering.
    for stage, graph, like in sorted(pending, key=lambda x: -len(x[1].graph.nodes)):
        stage.kernel = compiler(graph, like)
    inputs = _names(traced.graph.find_nodes(op="placeholder"))
    waits = any(_SOLVERS.match(str(node.target)) for node in nodes)
    return Program(block, inputs, outputs, literals, captured, waits)


def _block(nodes: list[fx.Node], needed: list[str], pending: Pending) -> Block:
    block: Block = []
    while nodes:
        if nodes[0].target is scan.BEGIN:
            end = _matching_end(nodes)
            block.append(_loop(nodes[0], nodes[1:end], nodes[end], pending))
            nodes = nodes[end + 1 :]
            continue
        starts = (x.target is scan.BEGIN or x.meta.get(NEW_STAGE) for x in nodes)
        end = next((i for i, start in enumerate(starts) if i and start), len(nodes))
        if straight := [node for node in nodes[:end] if not _unpacks_marker(node)]:
            block.append(_stage(straight, pending))
        nodes = nodes[end:]
    live = set(needed)
    for instruction in reversed(block):
        instruction.frees = sorted({*instruction.inputs, *instruction.outputs} - live)
        live.update(instruction.inputs)
    return block


def _matching_end(nodes: list[fx.Node]) -> int:
    depth = 0
    for i, node in enumerate(nodes):
        depth += (node.target is scan.BEGIN) - (node.target is scan.END)
        if depth == 0:
            return i
    raise AssertionError("a scan has no end")


def _loop(begin: Any, nodes: list[fx.Node], end: Any, pending: Pending) -> Loop:
    starts, gives = _names(begin.args[0]), _names(end.args[0])
    takes, body = _unpacked(begin), _block(nodes, gives, pending)
    own = {*takes, *(name for instruction in body for name in instruction.outputs)}
    read = {*gives, *(name for instruction in body for name in instruction.inputs)}
    inputs = sorted({*starts, *(read - own)})
    return Loop(body, starts, takes, gives, _unpacked(end), inputs, *end.args[1:])


def _stage(nodes: list[fx.Node], pending: Pending) -> Stage:
    own = set(nodes)
    inputs = list({x: None for node in nodes for x in node.all_input_nodes if x not in own})
    outputs = [node for node in nodes if not own.issuperset(node.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{i}") for i, node in enumerate(inputs)}
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        # A stage's inputs arrive contiguous, whatever strides they were traced with.
        target: Any = aten.reshape.default if node.target in _VIEWS else node.target
        copies[node] = graph.call_function(target, args, kwargs)
    graph.output(tuple(copies[node] for node in outputs))
    stage = Stage(_names(inputs), _names(outputs), matmuls.gain_from_onednn(nodes))
    pending.append((stage, fx.GraphModule({}, graph), [node.meta["val"] for node in inputs]))
    return stage


_VIEWS = (aten.view.default, aten._unsafe_view.default)


def _unpacks_marker(node: Any) -> bool:
    return node.target is operator.getitem and node.args[0].target in (scan.BEGIN, scan.END)


def _unpacked(marker: Any) -> list[str]:
    names = {user.args[1]: user.name for user in marker.users}
    return [names.get(i, f"{marker.name}.{i}") for i in range(len(marker.args[0]))]


def _names(nodes: Any) -> list[str]:
    return [node.name for node in nodes]
