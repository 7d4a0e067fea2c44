"""A traced function as a list of instructions: compiled stages, with loops around them."""

import collections
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fnlab.compile import aliasing, matmuls
from fnlab.compile.private.inductor import Kernel
from fnlab.compile.rewrites import NEW_STAGE, rewrite
from fnlab.core import scan
from fnlab.distributed import ranks

Slots = dict[str, Tensor]

_SOLVERS = re.compile(r"aten\._?(linalg_(?!vector_norm|cross)|cholesky|geqrf|ormqr|triangular_s)")


@dataclass
class Stage:
    """Straight-line code. `frees` are the slots that nothing reads afterwards."""

    kernel: Kernel = field(init=False)
    inputs: list[str]
    strides: list[tuple[int, ...] | None]  # Of the inputs as traced. `None` is contiguous.
    outputs: list[str]
    fresh: list[bool]  # Whether each output has memory of its own in the trace.
    onednn: bool
    frees: list[str] = field(default_factory=list)
    to_copy: list[int] | None = None  # The fresh outputs that the kernel returns shared.

    def run(self, slots: Slots) -> None:
        tensors = [
            slots[name].contiguous() if strides is None else _with_strides(slots[name], strides)
            for name, strides in zip(self.inputs, self.strides, strict=True)
        ]
        with matmuls.on_onednn() if self.onednn else nullcontext():
            results = self.kernel(tensors)
        slots.update(zip(self.outputs, results, strict=True))
        if self.to_copy is None:  # The compiler drops `x + 0`, and computes equal values once.
            users = collections.Counter(map(aliasing.address, (*tensors, *results)))
            shared = (users[aliasing.address(x)] > 1 for x in results)
            self.to_copy = [i for i, is_shared in enumerate(shared) if is_shared and self.fresh[i]]
        for i in self.to_copy:
            slots[self.outputs[i]] = results[i].clone()


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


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
        # Later stages take their inputs to be apart, and a carry may have been passed through.
        outer = {aliasing.address(slots[name]) for name in self.inputs}
        carry = [x.clone() if aliasing.address(x) in outer else x for x in carry]
        joined = (
            values[0] if add else torch.stack(values, self.axis)
            for values, add in zip(kept, self.summed, strict=True)
        )
        slots.update(zip(self.outputs, (*carry, *joined), strict=True))


Block = list[Stage | Loop]


@dataclass
class Program:
    """Takes the traced function's tensors, then those it closes over, and gives its results."""

    block: Block
    inputs: list[str]
    outputs: list[str]
    literals: Slots  # From `torch.tensor(...)` in the function.
    waits: bool  # Whether a solver or a branch waits for the GPU, which would spoil a capture.
    has_collectives: bool

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        slots = dict(zip(self.inputs, tensors, strict=True)) | self.literals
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
    held = {node.name: _held(node) for node in traced.graph.find_nodes(op="get_attr")}
    literals = {name: value for name, value in held.items() if isinstance(value, Tensor)}
    nodes = [node for node in traced.graph.nodes if node.op == "call_function"]
    outputs = _names(traced.graph.output_node().args[0])
    pending: Pending = []
    block = _block(nodes, outputs, pending)
    # The largest goes first, since a machine's first compile has work to do beside its lowering.
    for stage, graph, like in sorted(pending, key=lambda x: -len(x[1].graph.nodes)):
        stage.kernel = compiler(graph, like)
    inputs = _names(traced.graph.find_nodes(op="placeholder"))
    waits = len(held) > len(literals) or any(_SOLVERS.match(str(node.target)) for node in nodes)
    has_collectives = any(node.target in ranks.COLLECTIVES for node in nodes)
    return Program(block, inputs, outputs, literals, waits, has_collectives)


def _held(node: Any) -> Any:
    """The constant or the subgraph that a `get_attr` node names, and `None` for other nodes."""
    if node.op != "get_attr":
        return None
    return operator.attrgetter(node.target)(node.graph.owning_module)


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
        straight = [node for node in nodes[:end] if not scan.unpacks_marker(node)]
        if outputs := _stage_outputs(straight):
            block.append(_stage(straight, outputs, pending))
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


def _stage_outputs(nodes: list[fx.Node]) -> list[fx.Node]:
    """What must outlast these nodes. A later stage takes whole tensors and makes its own views of
    them, so that the compiler knows which of its tensors share memory."""
    own, needed = set(nodes), set()
    for node in nodes:
        for user in node.users.keys() - own:
            as_it_is = user.op == "output" or user.target in scan.MARKERS
            needed.add(node if as_it_is else aliasing.root(node))
    # A kernel has to return something, even if all it does is to overwrite its inputs.
    return [x for x in nodes if x in needed] or [x for x in nodes if aliasing.written(x)][-1:]


def _stage(nodes: list[fx.Node], outputs: list[fx.Node], pending: Pending) -> Stage:
    graph, own, inputs = fx.Graph(), set(nodes), list[fx.Node]()
    subgraphs: dict[str, fx.GraphModule] = {}
    copies: dict[fx.Node, fx.Node] = {}
    for x in (x for node in nodes for x in node.all_input_nodes if x not in own):
        if (root := aliasing.root(x)) not in copies and not isinstance(_held(x), fx.GraphModule):
            copies[root] = graph.placeholder(f"x{len(inputs)}")
            inputs.append(root)

    def copy(node: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        if node.op == "get_attr":
            subgraphs[name := f"subgraph{len(subgraphs)}"] = _held(node)
            copies[node] = graph.get_attr(name)
        elif node not in own and not aliasing.is_view(node):  # An earlier stage made this write.
            copies[node] = copy(aliasing.source(node) or node)
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copy)
            # The compiler may give an operator's result other strides than it was traced with.
            target = aliasing.for_any_strides(node.target)
            copies[node] = graph.call_function(target, args, kwargs)
        return copies[node]

    for node in nodes:
        copy(node)
    graph.output(tuple(copies[node] for node in outputs))
    graph.eliminate_dead_code()
    like = [node.meta["val"] for node in inputs]
    strides = [None if x.is_contiguous() else x.stride() for x in like]
    roots = collections.Counter(map(aliasing.root, outputs))
    fresh = [root in own and roots[root] == 1 for root in map(aliasing.root, outputs)]
    stage = Stage(_names(inputs), strides, _names(outputs), fresh, matmuls.gain_from_onednn(nodes))
    pending.append((stage, fx.GraphModule(subgraphs, graph), like))
    return stage


def _unpacked(marker: Any) -> list[str]:
    names = {user.args[1]: user.name for user in marker.users}
    return [names.get(i, f"{marker.name}.{i}") for i in range(len(marker.args[0]))]


def _names(nodes: Any) -> list[str]:
    return [node.name for node in nodes]
