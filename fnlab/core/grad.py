"""Gradients that take no more memory than autograd's, and still nest."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fnlab.core import private, tree
from fnlab.core.tree import Tree

_inside = ContextVar("inside_grad", default=False)


def is_differentiating() -> bool:
    """Whether the caller runs inside a gradient transform, fnlab's or `torch.func`'s."""
    return _inside.get() or not {"Grad", "Jvp"}.isdisjoint(private.transforms())


def value_and_grad(fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives `fn`'s result and its gradient by the first argument, a tree.

    With `has_aux`, `fn` returns `(loss, anything)`. Unlike `torch.func.grad`, the backward pass
    is recorded only inside another gradient transform, which halves the memory. A leaf that is
    not a float gets zeros.

    >>> value_and_grad(lambda x: (x**2).sum())(torch.tensor([1.0, 2.0]))
    (tensor(5.), tensor([2., 4.]))
    """

    def transformed(params: Tree, /, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        leaves, spec = tree.flatten(params)
        if any(x.is_complex() for x in leaves):
            raise ValueError("complex parameters are not supported: use torch.view_as_real")
        chosen = [i for i, x in enumerate(leaves) if x.is_floating_point()]
        results: list[Any] = []

        def flat(floats: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            result = fn(tree.unflatten(spec, tree.replace(leaves, chosen, floats)), *args, **kwargs)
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
        backward = _by_vjp if nested or private.transforms() else _by_autograd
        token = _inside.set(True)
        try:
            tensors, grads = backward(flat, [leaves[i] for i in chosen], nested)
        finally:
            _inside.reset(token)
        zeros = [x if x.is_floating_point() else torch.zeros_like(x) for x in leaves]
        result = results[0](tensors if nested else [x.detach() for x in tensors])
        return result, tree.unflatten(spec, tree.replace(zeros, chosen, grads))

    return transformed


def grad(fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """Like `value_and_grad`, giving the gradient alone, or `(gradient, anything)`."""

    def transformed(*args: Any, **kwargs: Any) -> Any:
        result, grads = value_and_grad(fn, has_aux=has_aux)(*args, **kwargs)
        return (grads, result[1]) if has_aux else grads

    return transformed


def _by_vjp(fn: Any, leaves: list[Tensor], nested: bool) -> tuple[Any, Any]:
    loss, pull_back, tensors = torch.func.vjp(fn, leaves, has_aux=True)  # type: ignore[misc]
    with torch.set_grad_enabled(nested):
        (grads,) = pull_back(torch.ones_like(loss), retain_graph=nested, create_graph=nested)
    return tensors, grads


def _by_autograd(fn: Any, leaves: list[Tensor], nested: bool) -> tuple[Any, Any]:
    """Faster than `torch.func` when eager, and it takes any `autograd.Function`."""
    leaves = [x.detach().requires_grad_() for x in leaves]
    with torch.enable_grad():
        loss, tensors = fn(leaves)
    if not loss.requires_grad:
        return tensors, tree.zeros_like(leaves)
    return tensors, torch.autograd.grad(loss, leaves, materialize_grads=True)
