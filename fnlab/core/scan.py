"""A loop whose body `jit` compiles once, where a Python loop would be unrolled."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnlab.core import private, scope, tree
from fnlab.core.grad import is_differentiating
from fnlab.core.tree import Tree

_unrolling = ContextVar("unrolling", default=False)


class Sum(NamedTuple):
    """Marks a part of a `scan` body's output to be summed instead of stacked, in constant memory.

    Attributes:
        value: A tree of tensors.

    Example:
        >>> scan(lambda carry, x: (carry, Sum(x)), (), torch.arange(4))
        ((), tensor(6))
    """

    value: Tree


def scan(
    body: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    xs: Tree = None,
    length: int | None = None,
) -> tuple[Tree, Tree]:
    """Run `carry, y = body(carry, x)` along the first axis of `xs`, as `jax.lax.scan` does.

    `jit` compiles the body once. It unrolls the loop instead if a gradient is taken through the
    whole loop, or if the body writes in place to a tensor that it did not create. Gradients taken
    inside the body do not unroll it.

    Args:
        body: A function from `(carry, x)` to `(carry, y)`.
        carry: The first carry, a tree of tensors. The body must keep its shapes and dtypes.
        xs: A tree of tensors of shape `[length, ...]`, or `None`.
        length: The number of iterations. It is needed only if there is no `xs`.

    Returns:
        The last carry, and every `y` stacked along a new first axis. Parts of `y` that are wrapped
        in `Sum` are summed instead.

    Raises:
        ValueError: If the lengths disagree or are zero, or the carry changes its shape or dtype.

    Example:
        >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.arange(4))
        (tensor(6), tensor([0, 0, 1, 3]))
    """
    lengths = {len(x) for x in tree.leaves(xs)} | ({length} if length is not None else set())
    if len(lengths) != 1 or min(lengths) < 1:
        raise ValueError(f"scan needs one length of at least 1, got {sorted(lengths)}")
    (count,) = lengths
    if count > 1 and _may_trace_once():
        return _trace_body_once(body, carry, xs, count)
    outputs: list[list[Tensor]] = []
    for i in range(count):
        before = carry
        carry, y = body(carry, tree.map(lambda x, i=i: x[i], xs))
        tree.check_like(carry, before, "the carry that scan's body returns")
        flat, spec, summed = _flatten_output(y)
        outputs = outputs or [[] for _ in flat]
        for kept, value, add in zip(outputs, flat, summed, strict=True):
            kept.append(kept.pop() + value if add and kept else value)
        del y, flat
    joined = [x[0] if add else torch.stack(x) for x, add in zip(outputs, summed, strict=True)]
    return carry, tree.unflatten(spec, joined)


@contextmanager
def unrolled() -> Iterator[None]:
    """Inside the block, `jit` traces every iteration of a `scan`."""
    with _unrolling.set(True):
        yield


def _may_trace_once() -> bool:
    if torch.compiler.is_dynamo_compiling() or not private.tracing_for_jit.get():
        return False
    return not (_unrolling.get() or is_differentiating() or scope.active())


def _flatten_output(y: Tree) -> tuple[list[Tensor], Any, list[bool]]:
    """The leaves of a body's output, their structure, and whether each one is to be summed."""

    def unwrap(fn: Callable[[Any, bool], Any]) -> Tree:
        def part(x: Any) -> Tree:
            add = isinstance(x, Sum)
            return tree.map(lambda leaf: fn(leaf, add), x.value if add else x)

        return tree.map(part, y, is_leaf=lambda x: isinstance(x, Sum))

    return *tree.flatten(unwrap(lambda x, _: x)), tree.leaves(unwrap(lambda _, add: add))


def _trace_body_once(body: Any, carry: Tree, xs: Tree, count: int) -> tuple[Tree, Tree]:
    """Trace the body once between two markers, which the compiler turns into a loop."""
    axis = len(private.transforms())
    inputs, spec = tree.flatten((carry, xs))
    carried = len(tree.leaves(carry))
    inputs = private.below_vmap(lambda flat: BEGIN(flat, carried, axis, count), inputs)
    new_carry, y = body(*tree.unflatten(spec, inputs))
    tree.check_like(new_carry, carry, "the carry that scan's body returns")
    (outputs, y_spec, summed), (kept, carry_spec) = _flatten_output(y), tree.flatten(new_carry)
    results = private.below_vmap(lambda flat: END(flat, summed, axis, count), kept + outputs)
    return tree.unflatten(carry_spec, results[:carried]), tree.unflatten(y_spec, results[carried:])


def _begin(tensors: list[Tensor], carried: int, axis: int, count: int) -> list[Tensor]:
    sliced = [*tensors[:carried], *(x.select(axis, 0) for x in tensors[carried:])]
    return [x.new_empty(x.shape) for x in sliced]


def _end(tensors: list[Tensor], summed: list[bool], axis: int, count: int) -> list[Tensor]:
    kept = [True] * (len(tensors) - len(summed)) + summed
    return [
        x.new_empty(x.shape if same else (*x.shape[:axis], count, *x.shape[axis:]))
        for x, same in zip(tensors, kept, strict=True)
    ]


# The markers are only ever traced, so they define only the shapes of their results.
BEGIN = private.define(
    "scan_begin(Tensor[] xs, int carried, int axis, int count) -> Tensor[]", None, _begin
)
END = private.define(
    "scan_end(Tensor[] xs, bool[] summed, int axis, int count) -> Tensor[]", None, _end
)
MARKERS = (BEGIN, END)


def unpacks_marker(node: Any) -> bool:
    """Whether a traced node takes one tensor out of a marker's results."""
    return node.target is operator.getitem and node.args[0].target in MARKERS
