"""Running a stage's operators one by one, with no compiler.

That needs none of the Python code of the model, of autograd or of the optimizer. The operators are
first changed so that they allocate less, and pass over memory less often.
"""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fnlab.compile import aliasing, allocator
from fnlab.compile.extraction import Extract
from fnlab.compile.matmuls import MATMULS
from fnlab.core import private
from fnlab.core.private import aten

MAX_DOT_LENGTH = 2**18  # BLAS adds in order, so a longer sum would lose digits.
# Besides the pointwise operators, these have a tensor method with the same arguments.
_METHODS = {
    *MATMULS,
    aten.t.default,
    aten.transpose.int,
    aten.permute.default,
    aten.unsqueeze.default,
    aten.reshape.default,
    aten.expand.default,
    aten.copy_.default,
    aten.sum.default,
}


class Replay:
    """A kernel that calls a stage's operators."""

    def __init__(self, stage: Extract) -> None:
        graph, self.subgraphs = stage.graph()
        mutated = {base for node in graph.nodes for base in aliasing.mutated_bases(node)}
        _merge_equal_nodes(graph, {base for base in mutated if base.op != "placeholder"})
        _simplify_overwrites(graph, mutated)
        _sum_squares_in_one_pass(graph, mutated)
        _call_methods(graph, mutated)
        code = graph.python_code("self")
        self.source = code.src
        self.globals = {name: x for name, x in code.globals.items() if not inspect.ismodule(x)}

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        with private.without_autograd():
            return self._forward(*tensors)

    @functools.cached_property
    def _forward(self) -> Callable[..., Sequence[Tensor]]:
        allocator.keep_freed_memory()
        namespace: dict[str, Any] = self.globals | {"torch": torch}
        exec(compile(self.source, "<replayed stage>", "exec"), namespace)
        return functools.partial(namespace["forward"], types.SimpleNamespace(**self.subgraphs))

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("source", "subgraphs", "globals")}


def copy_if(target: Tensor, condition: Tensor, source: Tensor) -> Tensor:
    """Do what `target.copy_(where(condition, source, target))` does, for a scalar condition."""
    return target.copy_(source) if condition else target


def sum_of_squares(x: Tensor) -> Tensor:
    """Compute `x.square().sum()` without storing the squares."""
    flat = x.reshape(-1)
    return flat.dot(flat)


def _sum_squares_in_one_pass(graph: fx.Graph, mutated: set[fx.Node]) -> None:
    sums: Any = graph.find_nodes(op="call_function", target=aten.sum.default)
    for node in sums:
        square = node.args[0]
        if square.target is not aten.pow.Tensor_Scalar or square.args[1] != 2 or node.kwargs:
            continue
        x = square.args[0]
        value, is_unchanging = x.meta["val"], mutated.isdisjoint((aliasing.base(x), square))
        if is_unchanging and value.dtype == torch.float32 and value.numel() <= MAX_DOT_LENGTH:
            node.target, node.args = sum_of_squares, (x,)
            if not square.users:
                graph.erase_node(square)


def _merge_equal_nodes(graph: fx.Graph, mutated: set[fx.Node]) -> None:
    """Compute each value once. A step and its optimizer both take the gradient's norm."""
    first: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if not (aliasing.is_pointwise(node) or node.target is aten.sum.default):
            continue
        if any(aliasing.base(x) in mutated for x in (node, *node.all_input_nodes)):
            continue
        equal = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if equal is not node:
            node.replace_all_uses_with(equal)
            graph.erase_node(node)


def _simplify_overwrites(graph: fx.Graph, mutated: set[fx.Node]) -> None:
    """Overwrite an input with one copy, where the trace selects, clones and copies."""

    def is_unchanging(node: fx.Node) -> bool:
        return aliasing.base(node) not in mutated

    copies: Any = graph.find_nodes(op="call_function", target=aten.copy_.default)
    for node in copies:
        target, clone = node.args[:2]
        if getattr(clone, "target", None) is not aten.clone.default or len(clone.users) > 1:
            continue
        if not (is_unchanging(clone) and is_unchanging(source := clone.args[0])):
            continue
        node.update_arg(1, source)
        graph.erase_node(clone)
        if source.target is not aten.where.self or len(source.users) > 1 or len(node.args) > 2:
            continue
        condition, new, old = source.args
        values = [x.meta["val"] for x in (condition, new, target)]
        is_selection = old is target and not values[0].ndim and values[1].dtype == values[2].dtype
        # Reading the condition would make a GPU wait.
        if is_selection and values[0].is_cpu and is_unchanging(condition) and is_unchanging(new):
            node.target, node.args = copy_if, (target, condition, new)
            graph.erase_node(source)


def _call_methods(graph: fx.Graph, mutated: set[fx.Node]) -> None:
    """Call `x.add(y)` and not `torch.ops.aten.add`, which is slower, or `x.add_(y)` if `x` dies."""
    order = {node: i for i, node in enumerate(graph.nodes)}
    # A view could outlive its base, and an unknown operator could return its argument.
    reusable = {
        node
        for node in graph.nodes
        if (aliasing.is_pointwise(node) or node.target in MATMULS)
        and node not in mutated
        and all(map(_only_reads, node.users))
    }
    for node in list(graph.nodes):
        if not (aliasing.is_pointwise(node) or node.target in _METHODS):
            continue
        name, first = str(node.target).split(".")[1], node.args[0]
        takes_self = private.schema(node.target).arguments[0].name == "self"
        if not (takes_self and isinstance(first, fx.Node) and _is_method(name)):
            continue
        is_last_use = first in reusable and max(first.users, key=order.__getitem__) is node
        if is_last_use and aliasing.is_pointwise(node) and _is_method(f"{name}_"):
            name += "_" if _layout(first) == _layout(node) else ""
        with graph.inserting_before(node):
            method = graph.call_method(name, node.args, node.kwargs)
        method.meta, order[method] = node.meta, order[node]
        reusable |= {method} if node in reusable else set()
        node.replace_all_uses_with(method)
        graph.erase_node(node)


def _only_reads(node: fx.Node) -> bool:
    is_known = node.target in (*MATMULS, aten.sum.default, sum_of_squares)
    return is_known or aliasing.is_pointwise(node)


def _is_method(name: str) -> bool:
    """Some methods are written in Python, with other arguments than their operator's."""
    return not name.startswith("_") and type(getattr(Tensor, name, None)) is type(torch.Tensor.add)


def _layout(node: fx.Node) -> Hashable:
    value = node.meta["val"]
    return (value.shape, value.stride(), value.dtype, value.device)
