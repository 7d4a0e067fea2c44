"""The step of a schedule-free optimizer, which averages its iterates in place of a decay."""

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.ranges import require_that
from fnlab.core.tree import Tree
from fnlab.optim.arithmetic import at_least_float32, float_copy, moved_towards
from fnlab.optim.base import Transform
from fnlab.optim.evaluation import EVAL_PARAMS, schedule_free_rules
from fnlab.optim.schedules import Rate
from fnlab.optim.state import HYPER, hyper
from fnlab.optim.transforms import scale_by_learning_rate


def schedule_free_step(lr: Rate, b1: float = 0.9) -> Transform:
    """End a chain as `scale_by_learning_rate` does, and make it schedule-free.

    ```text
    z = z - lr * g
    x = x + c * (z - x)              # c = w / sum(w), where w = max(lr so far) ** 2
    p = b1 * x + (1 - b1) * z
    ```

    Gradients are taken at `p`, and `eval_params` returns the average `x`.

    Args:
        lr: The learning rate. It should warm up, and need not decay.
        b1: The weight of `x` in `p`, which takes the place of momentum.

    Returns:
        A transformation whose state holds `x` and `z` in at least float32.

    Example:
        >>> rule, params = schedule_free_step(0.5), torch.zeros(1)
        >>> rule.update(torch.ones(1), rule.init(params), params)[0]
        tensor([-0.5000])
    """
    require_that(lambda x: 0 < x < 1, "above 0 and below 1", {"b1": b1})
    rate = scale_by_learning_rate(lr)

    def init(params: Tree) -> Tree:
        return {
            HYPER: hyper(params, gain1=1 - b1),
            **hyper(params, max_lr=0, weight_sum=0, last_gain=0),
            "rate": rate.init(params),
            "z": float_copy(params),
            EVAL_PARAMS: float_copy(params),
        }

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        steps, rate_state = rate.update(grads, state["rate"])
        gain, max_lr = state[HYPER]["gain1"], state["max_lr"].maximum(rate_state["lr"])
        weight_sum = state["weight_sum"] + max_lr.square()
        share = max_lr.square() / weight_sum.clamp_min(torch.finfo(max_lr.dtype).tiny)
        # `x` is recovered from the parameters, so that a change that others made to them is kept.
        params, back = tree.map(at_least_float32, params), 1 - 1 / (1 - state["last_gain"])
        x = tree.map(lambda p, z: moved_towards(p, z, back), params, state["z"])
        z = tree.map(torch.add, state["z"], steps)
        x = tree.map(lambda x, z: moved_towards(x, z, share), x, z)
        updates = tree.map(lambda p, x, z: moved_towards(x, z, gain) - p, params, x, z)
        sums = {"max_lr": max_lr, "weight_sum": weight_sum, "last_gain": gain.clone()}
        return updates, state | sums | {"rate": rate_state, "z": z, EVAL_PARAMS: x}

    return Transform(init, update)


def from_eval_params(weights: Tree, opt_state: Tree) -> tuple[Tree, Tree]:
    """Return the `(params, opt_state)` to train on with, whose `eval_params` are these weights.

    Where the weights differ from a schedule-free rule's `x`, its `z` moves by as much.
    """
    opt_state = tree.map(lambda x: x, opt_state)  # New containers, which are changed below.
    leaves = tree.named_leaves(weights)
    for prefix, rule in schedule_free_rules(weights, opt_state):
        xs, zs = tree.named_leaves(rule[EVAL_PARAMS]), tree.named_leaves(rule["z"])
        for name, old in list(xs.items()):
            given = leaves[prefix + name]
            xs[name] = torch.where(given == old.to(given), old, given)  # `given` may be rounded.
            zs[name] = zs[name] + (xs[name] - old)
            leaves[prefix + name] = moved_towards(xs[name], zs[name], rule["last_gain"]).to(given)
        rule[EVAL_PARAMS], rule["z"] = _filled(rule[EVAL_PARAMS], xs), _filled(rule["z"], zs)
    return _filled(weights, leaves), opt_state


def _filled(structure: Tree, leaves: dict[str, Tensor]) -> Tree:
    return tree.map_named(lambda name, _: leaves[name], structure)
