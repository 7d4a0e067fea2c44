"""Gradient transforms that use no more memory than autograd, and can still be nested."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Importing `cond` and `seeding` redirects torch's functions for the code that runs inside.
from fnlab.core import cond, keyed, private, seeding, tree  # noqa: F401
from fnlab.core.binding import ForwardCalls
from fnlab.core.checkpointing import backward_transforms
from fnlab.core.tree import Tree

_inside = ContextVar("inside_grad", default=False)


def is_differentiating() -> bool:
    """Whether the caller runs inside a gradient transform, fnlab's or `torch.func`'s."""
    return _inside.get() or not {"Grad", "Jvp"}.isdisjoint(private.transforms())


def value_and_grad(fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """Make a function that returns `fn`'s result and its gradient.

    Unlike `torch.func.grad`, it records the backward pass only inside another gradient transform,
    which halves the memory.

    Args:
        fn: A function whose first argument is a tree of tensors, and which returns a scalar tensor.
        has_aux: Whether `fn` returns `(loss, anything)` instead.

    Returns:
        A function with `fn`'s arguments that returns `(result, grads)`. `grads` has the structure
        and shapes of the first argument, with zeros for leaves that are not floating-point. It
        raises a `ValueError` if the loss is not a scalar or a leaf is complex.

    Example:
        >>> value_and_grad(lambda x: (x**2).sum())(torch.tensor([1.0, 2.0]))
        (tensor(5.), tensor([2., 4.]))
    """

    def transformed(params: Tree, /, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        leaves, spec = tree.flatten(params)
        if any(x.is_complex() for x in leaves):
            raise ValueError("complex parameters are not supported: use torch.view_as_real")
        float_positions = [i for i, x in enumerate(leaves) if x.is_floating_point()]
        results: list[Any] = []

        def flat(floats: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            result = fn(
                tree.unflatten(spec, tree.replace(leaves, float_positions, floats)), *args, **kwargs
            )
            if has_aux and not (isinstance(result, tuple) and len(result) == 2):
                raise ValueError("with has_aux, the function must return (loss, anything)")
            loss = result[0] if has_aux else result
            if not isinstance(loss, Tensor) or loss.ndim:
                got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss)
                raise ValueError(f"the loss must be a tensor with no axes, got {got}")
            tensors, rebuild = tree.split_tensors(result)
            results.append(rebuild)
            return loss, tensors

        nested = is_differentiating()
        with _inside.set(True), ForwardCalls.current.set(ForwardCalls()):
            if nested:
                backward = _nested_grad
            else:
                backward = _vmapped_grad if private.transforms() else _autograd_grad
            tensors, grads = backward(flat, [leaves[i] for i in float_positions])
        zeros = [x if x.is_floating_point() else torch.zeros_like(x) for x in leaves]
        result = results[0](tensors if nested else [x.detach() for x in tensors])
        return result, tree.unflatten(spec, tree.replace(zeros, float_positions, grads))

    return transformed


def grad(fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """Make a function that returns the gradient of `fn`. See `value_and_grad` for the details.

    Args:
        fn: A function whose first argument is a tree of tensors, and which returns a scalar tensor.
        has_aux: Whether `fn` returns `(loss, anything)` instead.

    Returns:
        A function with `fn`'s arguments that returns `grads`, or `(grads, anything)`.

    Example:
        >>> grad(grad(lambda x: x**3))(torch.tensor(2.0))
        tensor(12.)
    """

    def transformed(*args: Any, **kwargs: Any) -> Any:
        result, grads = value_and_grad(fn, has_aux=has_aux)(*args, **kwargs)
        return (grads, result[1]) if has_aux else grads

    return transformed


FlatLoss = Callable[[list[Tensor]], tuple[Tensor, list[Tensor]]]  # Returns the loss and outputs.
Results = tuple[list[Tensor], Sequence[Tensor]]  # The outputs and the gradients.


def _nested_grad(fn: FlatLoss, leaves: list[Tensor]) -> Results:
    """Record the backward pass, so that the transform around this one can differentiate it."""
    with backward_transforms.set(()):
        loss, vjp_fn, tensors = torch.func.vjp(fn, leaves, has_aux=True)  # type: ignore[misc]
    with torch.enable_grad():
        backward = partial(vjp_fn, torch.ones_like(loss), retain_graph=True, create_graph=True)
        return tensors, _calls().during_backward(backward)[0]


def _autograd_grad(fn: FlatLoss, leaves: list[Tensor]) -> Results:
    """Use plain autograd, which is faster than `torch.func` and takes any `autograd.Function`."""
    leaves = [x.detach().requires_grad_() for x in leaves]
    tensors, grads = _forward_and_backward(fn, leaves)
    # Code inside may call `backward()` itself, as a reversible layer does, which fills `.grad`.
    return tensors, [
        g if x.grad is None else g + x.grad for x, g in zip(leaves, grads, strict=True)
    ]


def _vmapped_grad(fn: FlatLoss, leaves: list[Tensor]) -> Results:
    """Run the backward pass inside the transform, where a checkpoint can recompute."""

    def inside(leaves: list[Tensor]) -> tuple[Tensor, Results]:
        tensors, grads = _forward_and_backward(fn, leaves)
        return torch.zeros(()), ([x.detach() for x in tensors], list(grads))

    return torch.func.vjp(inside, leaves, has_aux=True)[2]  # type: ignore[misc]


def _forward_and_backward(fn: FlatLoss, leaves: list[Tensor]) -> Results:
    with torch.enable_grad(), backward_transforms.set(private.transforms()):
        loss, tensors = fn(leaves)
        if not loss.requires_grad:
            return tensors, tree.zeros_like(leaves)
        backward = partial(torch.autograd.grad, loss, leaves, materialize_grads=True)
        return tensors, _calls().during_backward(backward)


def _calls() -> ForwardCalls:
    calls = ForwardCalls.current.get()
    assert calls is not None
    return calls
