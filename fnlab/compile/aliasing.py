"""Which values of a traced graph share memory, and which of them an operator writes to."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from fnlab.core import private
from fnlab.core.private import aten

# The views that only reshape. Unlike `reshape`, they need their input to have suitable strides.
RESHAPES = (aten.view.default, aten._unsafe_view.default)
# The views that keep every element, and so only change a tensor's shape or the order of its axes.
REARRANGEMENTS = (*RESHAPES, aten.transpose.int, aten.permute.default, aten.t.default)


def for_any_strides(op: Any) -> Any:
    """Return `reshape` in place of a view that needs suitable strides, and otherwise `op`."""
    return aten.reshape.default if op in RESHAPES else op


def storage_address(x: Tensor) -> int:
    """Return a number that is the same for all tensors that share a storage."""
    return x.untyped_storage().data_ptr()


def is_item(node: fx.Node) -> bool:
    """Whether the node takes one of the results of an operator that has several."""
    return node.target is operator.getitem


def is_pointwise(node: fx.Node) -> bool:
    """Whether the node makes one new tensor, each element from the same elements of its inputs."""
    return _is_pointwise(node.target)


@functools.cache
def _is_pointwise(op: Any) -> bool:
    tags = getattr(op, "tags", ())
    if torch.Tag.pointwise not in tags and op is not aten._to_copy.default:
        return False
    results = private.schema(op).returns
    is_pure = torch.Tag.nondeterministic_seeded not in tags and not private.mutates(op)
    return is_pure and len(results) == 1 and results[0].alias_info is None


def is_view(node: Any) -> bool:
    """Whether the node is a view of its first argument, or one item of a list of such views."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target in RESHAPES


def aliased_input(node: Any) -> fx.Node | None:
    """Return the argument that a view is taken of, or that an in-place operator returns."""
    if is_view(node):
        return node.args[0]
    call, index = node.args if node.target is operator.getitem else (node, 0)
    if not private.mutates(call.target):
        return None
    results = private.schema(call.target).returns
    if len(results) <= index or not results[index].is_write or (call is node and len(results) > 1):
        return None
    return _written_arguments(call)[index]


def base(node: fx.Node) -> fx.Node:
    """Return the node that allocated this node's memory, which may be the node itself."""
    while parent := aliased_input(node):
        node = parent
    return node


def view_chain(node: fx.Node) -> list[fx.Node]:
    """Return the views that lead from `base(node)` to this node, in the order they are taken."""
    views = []
    while parent := aliased_input(node):
        if is_view(node):
            views.append(node)
        node = parent
    return views[::-1]


def mutated_bases(node: fx.Node) -> list[fx.Node]:
    """Return the base of each tensor that this node writes to in place."""
    return [base(x) for x in _written_arguments(node)] if private.mutates(node.target) else []


def _written_arguments(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(private.written_arguments(node.target, node.args, node.kwargs), found.append)
    return found
