"""A loop whose body `jit` compiles once, where a Python loop would be unrolled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnlab.core import markers, private, scope, tree
from fnlab.core.grad import is_differentiating
from fnlab.core.markers import Results
from fnlab.core.tree import Tree
lazy from fnlab.core import scan_grad
lazy from fnlab.core.private.isolation import is_plain_autograd

# Inside a loss, a shorter loop is unrolled, so that its backward pass need not recompute the body.
MIN_LENGTH_IN_LOSS = 16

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

    `jit` compiles the body once, so the body must do the same in every iteration. A gradient
    through the loop is a second loop, which recomputes each iteration from its carry. `jit` unrolls
    the loop where that would change the result, as when the body writes in place to a tensor that
    it did not create. Inside a loss, it also unrolls loops of fewer than 16 iterations.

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
        if not (is_differentiating() or scope.active()):
            return _trace_body_once(markers.trace_loop, body, carry, xs, count)
        if count >= MIN_LENGTH_IN_LOSS and is_plain_autograd():
            try:
                return _trace_body_once(scan_grad.trace_loop, body, carry, xs, count)
            except Exception:  # If the error is the body's own, the loop below raises it again.
                markers.request_unrolling()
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
    return not _unrolling.get()


def _flatten_output(y: Tree) -> tuple[list[Tensor], Any, list[bool]]:
    """The leaves of a body's output, their structure, and whether each one is to be summed."""

    def unwrap(fn: Callable[[Any, bool], Any]) -> Tree:
        def part(x: Any) -> Tree:
            add = isinstance(x, Sum)
            return tree.map(lambda leaf: fn(leaf, add), x.value if add else x)

        return tree.map(part, y, is_leaf=lambda x: isinstance(x, Sum))

    return *tree.flatten(unwrap(lambda x, _: x)), tree.leaves(unwrap(lambda _, add: add))


def _trace_body_once(
    trace_loop: Callable[..., Results], body: Any, carry: Tree, xs: Tree, count: int
) -> tuple[Tree, Tree]:
    """Run a loop over trees with `trace_loop`, which takes and returns lists of tensors."""
    (first, carry_spec), (scanned, xs_spec) = tree.flatten(carry), tree.flatten(xs)
    specs: list[Any] = []

    def step(old: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[bool]]:
        new, y = body(tree.unflatten(carry_spec, old), tree.unflatten(xs_spec, x))
        tree.check_like(new, carry, "the carry that scan's body returns")
        (kept, new_spec), (outputs, y_spec, summed) = tree.flatten(new), _flatten_output(y)
        specs[:] = new_spec, y_spec
        return kept, outputs, summed

    last, outputs = trace_loop(step, first, scanned, count)
    return tree.unflatten(specs[0], last), tree.unflatten(specs[1], outputs)
