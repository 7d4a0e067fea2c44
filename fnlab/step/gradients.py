"""Ways to get a batch's gradient: the replaceable part of a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnlab.core import keyed, random, tree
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
    gradient = value_and_grad(objective, has_aux=True)
    with keyed.keyed(key, keyed.BACKWARD):
        (_, (metrics, state)), grads = gradient(params, batch, key, state)
    return grads, metrics, state


def accumulate(num: int, inner: Gradient = backprop) -> Gradient:
    """The batch's gradient from `num` micro-batches, in the memory of one.

    Micro-batches count by the `"weight"` that the loss reports, or else equally.
    """
    if num < 1:
        raise ValueError(f"there must be at least 1 micro-batch, got {num}")

    def gradient(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        parts, rebuild, shared = parted(batch, state, num, "micro-batches")

        def body(shared: Tree, part: Any) -> tuple[Tree, Tree]:
            index, (tensors, own) = part
            own_key, state = random.part(key, index, num), with_own(shared, own)
            grads, metrics, state = inner(objective, params, rebuild(tensors), own_key, state)
            if not all(g.is_floating_point() for g in tree.leaves(grads)):
                raise ValueError(
                    "only dense gradients add up: write touched_rows(rows, accumulate(n))"
                )
            weight = metrics.pop("weight", torch.ones_like(metrics["loss"]))
            own = {name: state.pop(name) for name in own}
            return state, (Sum((weighted((grads, metrics), weight), weight)), own)

        indices = torch.arange(num, device=key.device)
        shared, ((totals, weight), own) = scan(body, shared, (indices, parts))
        grads, metrics = unweighted(totals, weight)
        state = with_own(shared, tree.map(lambda x: x.flatten(0, 1), own))
        return grads, metrics | {"weight": weight}, state

    return gradient if num > 1 else inner


def parted(batch: Tree, state: Tree, num: int, what: str) -> tuple[Tree, Any, Tree]:
    """The batch's tensors and the state's `PER_EXAMPLE` part, each as `[num, rows, ...]`; the way
    from such tensors to a batch; and the rest of the state."""

    def cut(name: str, x: Tensor) -> Tensor:
        if x.ndim == 0 or len(x) % num:
            raise ValueError(
                f"cannot cut batch/{name}, {list(x.shape)}, into {num} equal parts, as {what} need"
                "; a DataLoader's last batch may want drop_last=True"
            )
        return x.unflatten(0, (num, -1))

    tensors = [cut(n, x) for n, x in tree.named_leaves(batch).items() if isinstance(x, Tensor)]
    own = {}
    if isinstance(state, dict) and PER_EXAMPLE in state:
        state = dict(state)
        own = tree.map_named(cut, {PER_EXAMPLE: state.pop(PER_EXAMPLE)})
    return (tensors, own), tree.split_tensors(batch)[1], state


def with_own(shared: Tree, own: dict[str, Tree]) -> Tree:
    """The state that `parted` took apart."""
    return shared | own if own else shared


def weighted(values: Tree, weight: Tensor) -> Tree:
    """`weight * values`. A part with no weight, whose mean is 0 / 0, counts for nothing."""
    return tree.map(lambda x: torch.where(weight > 0, weight * x, 0), values)


def unweighted(totals: Tree, weight: Tensor) -> Tree:
    """The mean from a sum of `weighted` parts, and zeros if none had a weight."""
    return tree.map(lambda x: x / weight.where(weight > 0, 1), totals)
