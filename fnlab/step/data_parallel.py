"""Data parallelism: each rank computes the gradient of an equal part of the batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fnlab.core import random, tree
from fnlab.core.tree import Tree
from fnlab.distributed import ranks, shards
from fnlab.step.gradients import (
    Gradient,
    Metrics,
    Objective,
    merge_state,
    split_batch,
    weighted,
    weighted_mean,
)

NUM_RANKS = "num_ranks"  # The metric by which a step reports that it averaged over the ranks.


def across_ranks(inner: Gradient) -> Gradient:
    """Inside `ranks.spread()`, run `inner` on this rank's rows and average over the ranks."""

    def gradient(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        if (count := ranks.size()) == 1:
            return inner(objective, params, batch, key, state)

        def local_objective(
            params: Tree, batch: Tree, key: Tensor, state: Tree
        ) -> tuple[Tensor, tuple[Metrics, Tree]]:
            with ranks.spread(False):  # A step inside the loss, as in MAML, stays on this rank.
                return objective(params, batch, key, state)

        with shards.rank_local_values():
            parts, rebuild_batch, shared = split_batch(batch, state, count, "ranks")
            tensors, per_example = tree.map(lambda x: ranks.LOCAL_SHARD(x).view(x.shape[1:]), parts)
            key = random.part(
                key, ranks.LOCAL_SHARD(torch.arange(count, device=key.device))[0], count
            )
            grads, metrics, new_state = inner(
                local_objective,
                params,
                rebuild_batch(tensors),
                key,
                merge_state(shared, per_example),
            )
            per_example = {
                name: tree.map(ranks.all_gather_rows, new_state.pop(name)) for name in per_example
            }
            weight = metrics.pop("weight", torch.ones_like(metrics["loss"])).float()
            # What is not a float, such as the index of `Rows`, is the same on every rank.
            floats, rebuild_grads = tree.split_tensors(grads, floats_only=True)
            *totals, weight = ranks.all_reduce_tree((*weighted((floats, metrics), weight), weight))
            floats, metrics = weighted_mean(totals, weight)
            new_state = merge_state(_synchronize(new_state, shared), per_example)
        metrics |= {"weight": weight, NUM_RANKS: torch.full((), count, device=key.device)}
        return rebuild_grads(floats), metrics, new_state

    return gradient


def _synchronize(new: Tree, old: Tree) -> Tree:
    """Give all ranks one model state: the mean of each changed float, and rank 0's other leaves."""
    leaves, spec = tree.flatten(new)
    changed = [i for i, x in enumerate(tree.leaves(old)) if x is not leaves[i]]
    floats = [i for i in changed if leaves[i].is_floating_point()]
    means = [x / ranks.size() for x in ranks.all_reduce_tree([leaves[i] for i in floats])]
    others = [i for i in changed if i not in floats]
    from_rank_0 = [ranks.all_gather_rows(leaves[i][None])[0] for i in others]
    return tree.unflatten(spec, tree.replace(leaves, floats + others, means + from_rank_0))


def require_data_parallel(
    step: Callable[[Tree, Tree, Tree], tuple[Tree, Tree, Metrics]],
) -> Callable[[Tree, Tree, Tree], tuple[Tree, Tree, Metrics]]:
    """Wrap `step` so that it raises if it leaves each rank to train a model of its own."""

    def checked(params: Tree, opt_state: Tree, batch: Tree) -> tuple[Tree, Tree, Metrics]:
        params, opt_state, metrics = step(params, opt_state, batch)
        if NUM_RANKS not in metrics:
            raise ValueError(
                "only a step from make_step can be spread over several ranks, and a wrapper around "
                f"one must pass on its metric {NUM_RANKS}"
            )
        return params, opt_state, {name: x for name, x in metrics.items() if name != NUM_RANKS}

    return checked
