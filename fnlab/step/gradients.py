"""Ways to compute a batch's gradient, for the `gradient` argument of `make_step`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fnlab.core import keyed, random, tree
from fnlab.core.grad import value_and_grad
from fnlab.core.ranges import require_at_least
from fnlab.core.scan import Sum, scan
from fnlab.core.tree import Tree

Metrics = dict[str, Tensor]
# (params, batch, key, model state) -> (what to differentiate, (metrics, new model state))
Objective = Callable[[Tree, Tree, Tensor, Tree], tuple[Tensor, tuple[Metrics, Tree]]]
# (objective, params, batch, key, model state) -> (grads, metrics, new model state)
Gradient = Callable[[Objective, Tree, Tree, Tensor, Tree], tuple[Tree, Metrics, Tree]]

# Under this key, a model state has one row for each example. It is split whenever the batch is.
PER_EXAMPLE = "per_example"


def backprop(
    objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
) -> tuple[Tree, Metrics, Tree]:
    """Compute the gradient in one forward and backward pass. This is `make_step`'s default.

    A function with the same signature can take its place, or wrap it as in the example.

    Args:
        objective: `objective(params, batch, key, state) -> (loss, (metrics, state))`, which
            `make_step` builds from the loss.
        params: The parameters to differentiate with respect to.
        batch: The batch.
        key: The step's random key.
        state: The model state, or `()`.

    Returns:
        The gradients, with the structure of `params`; the metrics; and the new model state.

    Example:
        >>> import fnlab
        >>> def signed(objective, params, batch, key, state):
        ...     grads, metrics, state = backprop(objective, params, batch, key, state)
        ...     return fnlab.tree.map(torch.sign, grads), metrics, state
        >>> loss_fn = lambda params, batch, key: (params @ batch, {})
        >>> init, step = fnlab.make_step(loss_fn, fnlab.optim.sgd(1.0), gradient=signed)
        >>> params = torch.zeros(2)
        >>> step(params, init(params, fnlab.random.key(0)), torch.tensor([7.0, -3.0]))[0]
        tensor([-1.,  1.])
    """
    gradient = value_and_grad(objective, has_aux=True)
    with keyed.keyed(key, keyed.BACKWARD):
        (_, (metrics, state)), grads = gradient(params, batch, key, state)
    return grads, metrics, state


def accumulate(num: int, inner: Gradient = backprop) -> Gradient:
    """Accumulate a batch's gradient over micro-batches, in the memory that one of them needs.

    The step still takes the whole batch and updates once, unlike with `optax.MultiSteps`. Each
    micro-batch counts by the `"weight"` that the loss reports, and otherwise all count equally.

    Args:
        num: The number of micro-batches. It must divide the first axis of each tensor in the batch.
        inner: How each micro-batch's gradient is computed.

    Returns:
        A function for the `gradient` argument of `make_step`.

    Example:
        >>> import fnlab
        >>> loss_fn = lambda params, batch, key: ((params * batch).mean(), {})
        >>> init, step = fnlab.make_step(loss_fn, fnlab.optim.sgd(1.0), gradient=accumulate(2))
        >>> params = torch.zeros(1)
        >>> step(params, init(params, fnlab.random.key(0)), torch.tensor([1.0, 2.0, 3.0, 4.0]))[0]
        tensor([-2.5000])
    """
    require_at_least(1, num=num)

    def gradient(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        parts, rebuild_batch, shared = split_batch(batch, state, num, "micro-batches")

        def body(shared: Tree, micro_batch: Tree) -> tuple[Tree, Tree]:
            index, (tensors, per_example) = micro_batch
            micro_key, state = random.part(key, index, num), merge_state(shared, per_example)
            grads, metrics, state = inner(
                objective, params, rebuild_batch(tensors), micro_key, state
            )
            if not all(g.is_floating_point() for g in tree.leaves(grads)):
                raise ValueError(
                    "only dense gradients add up: write touched_rows(rows, accumulate(n))"
                )
            weight = metrics.pop("weight", torch.ones_like(metrics["loss"]))
            per_example = {name: state.pop(name) for name in per_example}
            return state, (Sum((weighted((grads, metrics), weight), weight)), per_example)

        indices = torch.arange(num, device=key.device)
        shared, ((totals, weight), per_example) = scan(body, shared, (indices, parts))
        grads, metrics = weighted_mean(totals, weight)
        state = merge_state(shared, tree.map(lambda x: x.flatten(0, 1), per_example))
        return grads, metrics | {"weight": weight}, state

    return gradient if num > 1 else inner


def split_batch(
    batch: Tree, state: Tree, num: int, purpose: str
) -> tuple[tuple[list[Tensor], dict[str, Tree]], Callable[[Sequence[Tensor]], Tree], Tree]:
    """Cut a batch, and the per-example part of a model state, into `num` equal parts.

    Args:
        batch: A tree whose tensors have the shape `[rows, ...]`.
        state: The model state, which may have the key `PER_EXAMPLE`.
        num: The number of parts.
        purpose: What the parts are for, to name in an error.

    Returns:
        The batch's tensors and the per-example state, each as `[num, rows / num, ...]`; a function
        that builds a batch from one part's tensors; and the state that all parts share.
    """

    def cut(name: str, x: Tensor) -> Tensor:
        if x.ndim == 0 or len(x) % num:
            raise ValueError(
                f"cannot cut batch/{name}, {list(x.shape)}, into {num} equal parts, as {purpose} "
                "need; a DataLoader's last batch may want drop_last=True"
            )
        return x.unflatten(0, (num, -1))

    tensors = [cut(n, x) for n, x in tree.named_leaves(batch).items() if isinstance(x, Tensor)]
    per_example = {}
    if isinstance(state, dict) and PER_EXAMPLE in state:
        state = dict(state)
        per_example = tree.map_named(cut, {PER_EXAMPLE: state.pop(PER_EXAMPLE)})
    return (tensors, per_example), tree.split_tensors(batch)[1], state


def merge_state(shared: Tree, per_example: dict[str, Tree]) -> Tree:
    """Put together the model state that `split_batch` took apart."""
    return shared | per_example if per_example else shared


def weighted(values: Tree, weight: Tensor) -> Tree:
    """Return `weight * values`. With a weight of 0 that is 0, even if a value is NaN."""
    return tree.map(lambda x: torch.where(weight > 0, weight * x, 0), values)


def weighted_mean(totals: Tree, weight: Tensor) -> Tree:
    """Divide a sum of `weighted` values by their total weight. With no weight, return zeros."""
    return tree.map(lambda x: x / weight.where(weight > 0, 1), totals)
