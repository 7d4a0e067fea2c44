"""Changes to a traced graph that Inductor would not make, or would get wrong."""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from fnlab.compile import aliasing
from fnlab.core import private, scan
from fnlab.core.private import aten

LARGE = 2**19  # Elements.
NEW_STAGE = "new_stage"  # In the meta of a node that starts one.
ENDING = "ending"  # In the meta of the nodes that `writes` appends, which keep their place.


def rewrite(graph: fx.Graph) -> None:
    """Change a graph whose inputs are written only at its end, as `writes` leaves it."""
    changing = {x for node in graph.nodes for x in aliasing.written(node) if x.op != "placeholder"}
    _select_rows(graph, changing)
    _skip_round_trips(graph, changing)
    _protect_moves(graph)
    for node in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        if node.meta["val"].is_cuda:
            node.target = private.EMBEDDING_BACKWARD
    for node in graph.nodes:
        node.target = private.STRICT_ATTENTION.get(node.target, node.target)
    graph.eliminate_dead_code(lambda x: x.is_impure() or x.target in scan.MARKERS)
    _consume_early(graph)


def _select_rows(graph: fx.Graph, changing: set[fx.Node]) -> None:
    """Rewrite `where(ok, table.index_put(i, new), table)`, which is how a step skips an update, to
    choose among the rows alone. A donated table is then written in place."""
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        ok, put, table = node.args
        puts = put.target is aten.index_put.default and len(put.args) == 3  # Not accumulating.
        if puts and put.args[0] is table and ok.meta["val"].ndim == 0:
            if any(aliasing.root(x) in changing for x in (put, *put.all_input_nodes)):
                continue
            with graph.inserting_before(node):
                old = graph.call_function(aten.index.Tensor, put.args[:2])
                rows = graph.call_function(aten.where.self, (ok, put.args[2], old))
            node.target, node.args = put.target, (*put.args[:2], rows)


def _protect_moves(graph: fx.Graph) -> None:
    """Store a value that moves from one overwritten input to another. Inductor drops a plain
    clone, and would then read the first input after it has been overwritten."""
    copies: Any = graph.find_nodes(op="call_function", target=aten.copy_.default)
    overwritten = {node.args[0] for node in copies if node.args[0].op == "placeholder"}
    for node in copies:
        target, source = node.args[:2]
        origin = source
        while isinstance(origin, fx.Node) and len(origin.all_input_nodes) == 1:
            origin = origin.all_input_nodes[0]
        if target in overwritten and origin in overwritten and origin is not target:
            with graph.inserting_before(node):
                node.update_arg(1, graph.call_function(private.STORE, (source,)))


def _skip_round_trips(graph: fx.Graph, changing: set[fx.Node]) -> None:
    """Where one 16-bit product feeds the next, view its result, and do not copy it through
    float32."""
    returned = {aliasing.root(x) for x in graph.output_node().all_input_nodes}
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if node.meta["val"].itemsize != 2 or not node.all_input_nodes or node in returned:
            continue
        views, wide = [], node.all_input_nodes[0]
        while wide.target in aliasing.REARRANGEMENTS:
            views.append(wide)
            wide = wide.all_input_nodes[0]
        widens = wide.target is aten._to_copy.default and wide.meta["val"].dtype == torch.float32
        for source in wide.all_input_nodes if widens else ():
            root = aliasing.root(source)
            if root.op != "call_function" or not changing.isdisjoint((root, wide, node)):
                continue
            if _kind(source.meta["val"]) == _kind(node.meta["val"]):
                for view in reversed(views):
                    with graph.inserting_before(node):
                        source = graph.call_function(
                            aliasing.for_any_strides(view.target), (source, *view.args[1:])
                        )
                    source.meta["val"] = view.meta["val"].to(node.meta["val"].dtype)
                node.replace_all_uses_with(source)


def _before_donation(graph: fx.Graph) -> list[fx.Node]:
    """The operators up to the copies into inputs and the views of results, which end a graph."""
    nodes = (node for node in graph.nodes if node.op == "call_function")
    return list(itertools.takewhile(lambda node: not node.meta.get(ENDING), nodes))


def _kind(x: torch.Tensor) -> tuple[torch.dtype, torch.device]:
    return x.dtype, x.device


def _consume_early(graph: fx.Graph) -> None:
    """After a weight's gradient that is far larger than its factors, as at a small batch, do all
    that can be done with it, so that it is freed before the next is made."""
    nodes = _before_donation(graph)
    products = [node for node in nodes if _expands(node)]
    if not products or any(x.target is scan.BEGIN or private.mutates(x.target) for x in nodes):
        return
    turns = {node: turn for turn, node in enumerate(products)}
    for node in nodes:
        if after := [turns[x] for x in (node, *node.all_input_nodes) if x in turns]:
            turns[node] = max(after)
    for node in reversed(nodes):  # What needs no product waits until it is needed itself.
        if node not in turns:
            turns[node] = min((turns.get(x, len(products)) for x in node.users), default=0)
    for node in nodes:  # Only tensors pass between stages.
        if node.target is operator.getitem:
            turns[node] = turns[node.all_input_nodes[0]]
    ordered, end, held = sorted(nodes, key=turns.__getitem__), nodes[-1].next, set()
    for node in nodes:
        if any(turns.get(x, len(products)) > turns[node] for x in node.users):
            own = products[turns[node] : turns[node] + 1]
            held |= {turns[node] for x in own if _bytes(node) >= _bytes(x)}
    if len(held) > len(products) / 2:  # As when all gradients are clipped together.
        return
    for node in (*graph.find_nodes(op="get_attr"), *ordered):
        end.prepend(node)
    # Within a stage, Inductor's fusions would bring the products together again.
    for before, node in itertools.pairwise(ordered):
        node.meta[NEW_STAGE] = turns[node] != turns[before]


def _bytes(node: fx.Node) -> int:
    return getattr(node.meta.get("val"), "nbytes", 0)


def _expands(node: fx.Node) -> bool:
    if node.target is not aten.mm.default:
        return False
    product, left, *right = (x.meta["val"] for x in (node, *node.all_input_nodes))
    over_the_batch = not left.is_contiguous()  # The left factor has been transposed.
    factors = sum(x.numel() for x in (left, *right))
    return over_the_batch and product.numel() >= max(LARGE, 2 * factors)
