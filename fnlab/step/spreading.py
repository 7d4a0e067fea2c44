"""A batch's gradient from several ranks, each of which takes an equal part of its rows."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fnlab.core import random, tree
from fnlab.core.tree import Tree
from fnlab.distributed import ranks, shards
from fnlab.step.gradients import (
    Gradient,
    Metrics,
    Objective,
    parted,
    unweighted,
    weighted,
    with_own,
)

_reduced = ContextVar("reduced", default=False)


def across_ranks(inner: Gradient) -> Gradient:
    """Inside `ranks.spread()`, `inner` on a rank's rows, and then the weighted mean of all."""

    def gradient(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        if (count := ranks.size()) == 1:
            return inner(objective, params, batch, key, state)
        _reduced.set(True)

        def local(*args: Any) -> Any:
            with ranks.spread(False):  # A step inside the loss, as in MAML, is the rank's own.
                return objective(*args)

        with shards.differing():
            parts, rebuild, shared = parted(batch, state, count, "ranks")
            tensors, own = tree.map(lambda x: ranks.OWN(x).view(x.shape[1:]), parts)
            key = random.part(key, ranks.OWN(torch.arange(count, device=key.device))[0], count)
            grads, metrics, new = inner(local, params, rebuild(tensors), key, with_own(shared, own))
            own = {name: tree.map(ranks.joined, new.pop(name)) for name in own}
            weight = metrics.pop("weight", torch.ones_like(metrics["loss"])).float()
            # What is not a float, such as the index of `Rows`, is the same on every rank.
            floats, with_floats = tree.split_tensors(grads, floats_only=True)
            *totals, weight = ranks.summed((*weighted((floats, metrics), weight), weight))
            floats, metrics = unweighted(totals, weight)
            new = with_own(_agreed(new, shared), own)
        return with_floats(floats), metrics | {"weight": weight}, new

    return gradient


def _agreed(new: Tree, old: Tree) -> Tree:
    """Of a model's state: the mean of each float, and rank 0's value of all else that changed."""
    leaves, spec = tree.flatten(new)
    changed = [i for i, x in enumerate(tree.leaves(old)) if x is not leaves[i]]
    floats = [i for i in changed if leaves[i].is_floating_point()]
    means = [x / ranks.size() for x in ranks.summed([leaves[i] for i in floats])]
    others = [i for i in changed if i not in floats]
    firsts = [ranks.joined(leaves[i][None])[0] for i in others]
    return tree.unflatten(spec, tree.replace(leaves, floats + others, means + firsts))


def required(step: Any) -> Any:
    """`step`, refused if it would leave each rank to train by itself."""

    def checked(*args: Any) -> Any:
        _reduced.set(False)
        result = step(*args)
        if not _reduced.get():
            raise ValueError("only a step from make_step can be spread over several ranks")
        return result

    return checked
