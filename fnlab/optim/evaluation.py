"""The weights to evaluate, where an optimizer takes its gradients at other ones."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.optim.state import rule_states

EVAL_PARAMS = "eval_params"  # The key under which a rule keeps the weights to evaluate.


def eval_params(params: Tree, opt_state: Tree) -> Tree:
    """Return the weights to validate, sample and export with.

    They are `params`, except for the leaves that a schedule-free rule updates. `fit` and the
    commands call this themselves, and calling it again on the result changes nothing.

    Args:
        params: The parameters that the step takes and returns.
        opt_state: The `opt_state` of a step, or the state of the optimizer alone.

    Returns:
        A tree with the structure and the dtypes of `params`.

    Raises:
        ValueError: If it is unclear to which part of `params` a schedule-free rule belongs.

    Example:
        >>> import torch
        >>> from fnlab import optim
        >>> optimizer, params = optim.schedule_free_adamw(0.1), torch.zeros(1)
        >>> state = optimizer.init(params)
        >>> for _ in range(2):
        ...     updates, state = optimizer.update(torch.ones(1), state, params)
        ...     params = optim.apply_updates(params, updates)
        >>> params, eval_params(params, state)
        (tensor([-0.1550]), tensor([-0.1500]))
    """
    found = {
        prefix + name: x
        for prefix, rule in schedule_free_rules(params, opt_state)
        for name, x in tree.named_leaves(rule[EVAL_PARAMS]).items()
    }
    if not found:
        return params
    return tree.map_named(lambda name, p: found[name].to(p) if name in found else p, params)


def schedule_free_rules(params: Tree, opt_state: Tree) -> Iterator[tuple[str, Any]]:
    """Yield the state of each schedule-free rule, after the path of its part of `params`."""
    for rule in rule_states(opt_state):
        if EVAL_PARAMS in rule:
            yield _prefix(tree.named_leaves(rule[EVAL_PARAMS]), tree.named_leaves(params)), rule


def _prefix(weights: Mapping[str, Tensor], params: Mapping[str, Tensor]) -> str:
    """Find the path of the subtree that a rule was given, such as one network of a GAN."""
    paths = {name[: i + 1] for name in params for i, letter in enumerate(name) if letter == "/"}
    shapes = {name: p.shape for name, p in params.items()}
    matches = [
        path
        for path in ("", *paths)
        if all(shapes.get(path + name) == x.shape for name, x in weights.items())
    ]
    if "" not in matches and len(matches) != 1:
        raise ValueError(
            f"{len(matches)} parts of the parameters match the weights of a schedule-free rule: "
            "give the optimizer all of them, and choose the rule's part with optim.partition"
        )
    return matches[0]
