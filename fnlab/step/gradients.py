"""Ways to get a batch's gradient: the replaceable part of a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnlab.core import random, tree
from fnlab.core.grad import value_and_grad
from fnlab.core.scan import Sum, scan
from fnlab.core.tree import Tree

Metrics = dict[str, Tensor]
# (params, batch, key, model state) -> (what to differentiate, (metrics, new model state))
Objective = Callable[[Tree, Tree, Tensor, Tree], tuple[Tensor, tuple[Metrics, Tree]]]
# (objective, params, batch, key, model state) -> (grads, metrics, new model state)
Gradient = Callable[[Objective, Tree, Tree, Tensor, Tree], tuple[Tree, Metrics, Tree]]

# The key of the part of a model state that has the batch's first axis, and is cut where that is.
PER_EXAMPLE = "per_example"


def backprop(
    objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
) -> tuple[Tree, Metrics, Tree]:
    """One forward and backward pass over the whole batch."""
    (_, (metrics, state)), grads = value_and_grad(objective, has_aux=True)(
        params, batch, key, state
    )
    return grads, metrics, state


def accumulate(num: int, inner: Gradient = backprop) -> Gradient:
    """The batch's gradient from `num` micro-batches, in the memory of one.

    Micro-batches count by the `"weight"` that the loss reports, or else equally.
    """
    if num < 1:
        raise ValueError(f"there must be at least 1 micro-batch, got {num}")

    def cut(name: str, x: Tensor) -> Tensor:
        if x.ndim == 0 or len(x) % num:
            raise ValueError(f"cannot cut batch/{name}, {list(x.shape)}, into {num} equal parts")
        return x.unflatten(0, (num, -1))

    def gradient(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        _, with_tensors = tree.split_tensors(batch)
        parts = [cut(n, x) for n, x in tree.named_leaves(batch).items() if isinstance(x, Tensor)]

        own = {PER_EXAMPLE: state[PER_EXAMPLE]} if has_per_example(state) else {}
        shared = {name: x for name, x in state.items() if name not in own} if own else state

        def body(shared: Tree, part: Any) -> tuple[Tree, Tree]:
            tensors, key, own = part
            state = shared | own if own else shared
            grads, metrics, state = inner(objective, params, with_tensors(tensors), key, state)
            if not all(g.is_floating_point() for g in tree.leaves(grads)):
                raise ValueError(
                    "only dense gradients add up: write touched_rows(rows, accumulate(n))"
                )
            weight = metrics.pop("weight", torch.ones_like(metrics["loss"]))
            own = {name: state.pop(name) for name in own}
            return state, (Sum((weighted((grads, metrics), weight), weight)), own)

        xs = (parts, random.split(key, num), tree.map_named(cut, own))
        state, ((totals, weight), own) = scan(body, shared, xs)
        state = state | tree.map(lambda x: x.flatten(0, 1), own) if own else state
        grads, metrics = tree.map(lambda x: x / weight.where(weight > 0, 1), totals)
        return grads, metrics | {"weight": weight}, state

    return gradient if num > 1 else inner


def has_per_example(state: Tree) -> bool:
    return isinstance(state, dict) and PER_EXAMPLE in state


def weighted(values: Tree, weight: Tensor) -> Tree:
    """`weight * values`. A part with no weight, whose mean is 0 / 0, counts for nothing."""
    return tree.map(lambda x: torch.where(weight > 0, weight * x, 0), values)
