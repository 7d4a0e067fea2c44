"""Changes to a traced graph that Inductor would not make, or would get wrong."""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from fnlab.compile import aliasing
from fnlab.compile.matmuls import MATMULS
from fnlab.core import markers, private
from fnlab.core.cpu import cpu_has_bf16
from fnlab.core.private import aten, lstm

LARGE_GRADIENT = 2**19  # A weight gradient with fewer elements is not worth freeing early.

# Keys in a node's `meta`.
STARTS_STAGE = "starts_stage"  # The graph is cut before this node.
IN_EPILOGUE = "in_epilogue"  # `writes` appended this node, and it must stay at the graph's end.


def rewrite(graph: fx.Graph) -> None:
    """Apply every rewrite to a graph that writes to its inputs only in its epilogue."""
    _drop_aliases(graph)
    mutated = {
        base
        for node in graph.nodes
        for base in aliasing.mutated_bases(node)
        if base.op != "placeholder"
    }
    _select_among_rows(graph, mutated)
    _skip_float32_round_trips(graph, mutated)
    if not cpu_has_bf16():
        _multiply_bfloat16_as_float32(graph)
    _clone_inputs_late(graph)
    _copy_before_overwriting(graph)
    _use_deterministic_kernels(graph)
    lstm.wrap_kernels(graph)
    graph.eliminate_dead_code(lambda x: x.is_impure() or x.target in markers.BETWEEN_STAGES)
    _free_gradients_early(graph)


def add_call(graph: fx.Graph, op: Any, *args: Any) -> fx.Node:
    """Insert a node, with the fake tensor that tracing would have given it."""
    node = graph.call_function(op, args)
    node.meta["val"] = op(*fx.map_arg(args, lambda x: x.meta["val"]))
    return node


def _drop_aliases(graph: fx.Graph) -> None:
    """Remove what is left of each `detach`, of which autograd makes one for every saved tensor."""
    for op in (aten.alias.default, aten.detach.default):
        for node in graph.find_nodes(op="call_function", target=op):
            if not node.meta.get(IN_EPILOGUE) and not node.meta.get(STARTS_STAGE):
                node.replace_all_uses_with(node.all_input_nodes[0], lambda x: x.op != "output")


def _select_among_rows(graph: fx.Graph, mutated: set[fx.Node]) -> None:
    """Turn `where(ok, table.index_put(i, new), table)` into `table.index_put(i, where(ok, ...))`.

    The first form is how a step skips an update that is not finite. The second touches only the
    indexed rows, so a donated table is written in place.
    """
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        condition, put, table = node.args
        # A fourth argument would be `accumulate`.
        replaces_rows = put.target is aten.index_put.default and len(put.args) == 3
        if not (replaces_rows and put.args[0] is table and condition.meta["val"].ndim == 0):
            continue
        if any(aliasing.base(x) in mutated for x in (put, *put.all_input_nodes)):
            continue
        _, indices, new_rows = put.args
        with graph.inserting_before(node):
            old_rows = add_call(graph, aten.index.Tensor, table, indices)
            rows = add_call(graph, aten.where.self, condition, new_rows, old_rows)
        node.target, node.args = put.target, (table, indices, rows)


def _skip_float32_round_trips(graph: fx.Graph, mutated: set[fx.Node]) -> None:
    """Turn `view(x.float()).to(x.dtype)` into `view(x)`, where `x` has 16 bits.

    Mixed precision makes this pattern wherever one matrix product feeds the next.
    """
    returned = {aliasing.base(x) for x in graph.output_node().all_input_nodes}
    for downcast in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        result = downcast.meta["val"]
        if result.itemsize != 2 or not downcast.all_input_nodes or downcast in returned:
            continue
        views, upcast = [], downcast.all_input_nodes[0]
        while upcast.target in aliasing.REARRANGEMENTS:
            views.append(upcast)
            upcast = upcast.all_input_nodes[0]
        is_cast = upcast.target is aten._to_copy.default and upcast.all_input_nodes
        if not is_cast or upcast.meta["val"].dtype != torch.float32:
            continue
        source = upcast.all_input_nodes[0]
        base, original = aliasing.base(source), source.meta["val"]
        if base.op != "call_function" or not mutated.isdisjoint((base, upcast, downcast)):
            continue
        if (original.dtype, original.device) != (result.dtype, result.device):
            continue
        for view in reversed(views):
            op = aliasing.for_any_strides(view.target)
            with graph.inserting_before(downcast):
                source = graph.call_function(op, (source, *view.args[1:]))
            source.meta["val"] = view.meta["val"].to(result.dtype)
        downcast.replace_all_uses_with(source)


def _multiply_bfloat16_as_float32(graph: fx.Graph) -> None:
    """Turn a CPU's `mm(a, b)` in bfloat16 into `mm(a.float(), b.float()).bfloat16()`.

    bf16 instructions compute just that, since they sum in float32. Without them torch's own loop
    is up to 15 times slower, which a run would meet when it is resumed on an older processor.
    """

    def cast(x: fx.Node, dtype: torch.dtype) -> fx.Node:
        node = graph.call_function(aten._to_copy.default, (x,), {"dtype": dtype})
        node.meta["val"] = x.meta["val"].to(dtype)
        return node

    for node in [node for node in graph.nodes if node.target in MATMULS]:
        result = node.meta.get("val")
        if result is None or not result.is_cpu or result.dtype != torch.bfloat16:
            continue
        with graph.inserting_before(node):
            factors = fx.map_arg(node.args, lambda x: cast(x, torch.float32))
            product = graph.node_copy(node)
            product.args, product.meta["val"] = factors, result.float()
        node.target, node.args = aten._to_copy.default, (product,)
        node.kwargs = {"dtype": torch.bfloat16}


def _copy_before_overwriting(graph: fx.Graph) -> None:
    """Force a real copy of a value that moves from one overwritten input to another.

    Inductor removes a plain `clone`, and would then read the first input after overwriting it.
    """
    copies: Any = graph.find_nodes(op="call_function", target=aten.copy_.default)
    overwritten = {node.args[0] for node in copies if node.args[0].op == "placeholder"}
    for node in copies:
        target, source = node.args[:2]
        origin = source
        while isinstance(origin, fx.Node) and len(origin.all_input_nodes) == 1:
            origin = origin.all_input_nodes[0]
        if target in overwritten and origin in overwritten and origin is not target:
            with graph.inserting_before(node):
                node.update_arg(1, add_call(graph, private.STORE, source))


def _clone_inputs_late(graph: fx.Graph) -> None:
    """Move each copy of an input to its first use.

    `apply` copies all of a module's buffers before it runs. BatchNorm then writes to the copies,
    and no stage could begin between a copy and its write.
    """
    order = {node: i for i, node in enumerate(_before_epilogue(graph))}
    if any(node.target is markers.BEGIN for node in order):  # A copy must not move into a loop.
        return
    for node in order:
        is_copy = node.target is aten.clone.default and node.all_input_nodes[0].op == "placeholder"
        if is_copy and (users := node.users.keys() & order):
            min(users, key=order.__getitem__).prepend(node)


def _use_deterministic_kernels(graph: fx.Graph) -> None:
    """On CUDA, keep the backward passes of embeddings and attention fast and deterministic."""
    for node in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        if node.meta["val"].is_cuda:
            node.target = private.EMBEDDING_BACKWARD
    for node in graph.nodes:
        node.target = private.STRICT_ATTENTION.get(node.target, node.target)


def _free_gradients_early(graph: fx.Graph) -> None:
    """Reorder a step so that each large weight gradient is used and freed before the next is made.

    At a small batch size, such gradients take far more memory than the activations. The nodes are
    put into phases, one for each gradient, and each phase becomes a stage.
    """
    nodes = _before_epilogue(graph)
    gradients = [node for node in nodes if _is_large_weight_gradient(node)]
    has_order = any(x.target in markers.BETWEEN_STAGES or private.mutates(x.target) for x in nodes)
    if has_order or not gradients:
        return
    phases = _assign_phases(nodes, gradients)
    if _count_phases_that_keep_memory(nodes, gradients, phases) > len(gradients) / 2:
        return  # Little would be saved, as when all the gradients are clipped together.
    ordered, epilogue = sorted(nodes, key=phases.__getitem__), nodes[-1].next
    for node in (*graph.find_nodes(op="get_attr"), *ordered):
        epilogue.prepend(node)
    # Within one stage, Inductor's fusions would bring the gradients together again.
    for previous, node in itertools.pairwise(ordered):
        node.meta[STARTS_STAGE] = phases[node] != phases[previous]


def _before_epilogue(graph: fx.Graph) -> list[fx.Node]:
    nodes = (node for node in graph.nodes if node.op == "call_function")
    return list(itertools.takewhile(lambda node: not node.meta.get(IN_EPILOGUE), nodes))


def _is_large_weight_gradient(node: fx.Node) -> bool:
    """Whether the node is a product like `x.T @ grad` that is much larger than its factors."""
    if node.target is not aten.mm.default:
        return False
    factors = [x.meta["val"] for x in node.all_input_nodes]
    is_transposed = not factors[0].is_contiguous()
    factor_size = sum(x.numel() for x in factors)
    return is_transposed and node.meta["val"].numel() >= max(LARGE_GRADIENT, 2 * factor_size)


def _assign_phases(nodes: list[fx.Node], gradients: list[fx.Node]) -> dict[fx.Node, int]:
    """Put each node right after the last gradient that it needs, or else just before its users."""
    phases = {node: phase for phase, node in enumerate(gradients)}
    for node in nodes:
        if needed := [phases[x] for x in (node, *node.all_input_nodes) if x in phases]:
            phases[node] = max(needed)
    for node in reversed(nodes):
        if node not in phases:
            phases[node] = min((phases.get(x, len(gradients)) for x in node.users), default=0)
    for node in nodes:  # Only tensors pass between stages, so a tuple is unpacked where it is made.
        if node.target is operator.getitem:
            phases[node] = phases[node.all_input_nodes[0]]
    return phases


def _count_phases_that_keep_memory(
    nodes: list[fx.Node], gradients: list[fx.Node], phases: dict[fx.Node, int]
) -> int:
    """Count the phases that pass on a tensor at least as large as their gradient."""
    found, last_phase = set(), len(gradients)
    for node in nodes:
        phase = phases[node]
        is_used_later = any(phases.get(user, last_phase) > phase for user in node.users)
        if is_used_later and _bytes(node) >= _bytes(gradients[phase]):
            found.add(phase)
    return len(found)


def _bytes(node: fx.Node) -> int:
    return getattr(node.meta.get("val"), "nbytes", 0)
