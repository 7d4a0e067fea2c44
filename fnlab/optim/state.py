"""Named accessors for what an optimizer keeps in its state."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree

HYPER = "hyper"  # The key under which a rule keeps its hyperparameters.


def hyper(params: Tree, **values: float | Tensor) -> dict[str, Tensor]:
    """Turn hyperparameters into tensors, for a rule to keep in its state under the key `"hyper"`.

    In the state, a sweep can vary them, and a change needs no new compile. A resumed run takes
    them from its own `init`, not from the checkpoint.

    Args:
        params: The parameters, which decide the device and the dtype.
        **values: The hyperparameters.

    Returns:
        A scalar tensor for each name: float64 if any parameter is, and otherwise float32.

    Example:
        >>> hyper({"w": torch.zeros(3)}, decay=0.5)
        {'decay': tensor(0.5000)}
    """
    is_double = any(x.dtype == torch.float64 for x in tree.leaves(params))
    dtype, device = torch.float64 if is_double else torch.float32, device_of(params)
    return {name: torch.as_tensor(x, dtype=dtype, device=device) for name, x in values.items()}


def counter(params: Tree) -> Tensor:
    """Return a step count of zero, on the parameters' device."""
    return torch.zeros((), dtype=torch.int64, device=device_of(params))


def find(state: Tree, key: str) -> list[Tree]:
    """Collect whatever a state holds under a key, at any depth.

    Args:
        state: An optimizer's state, or the whole `opt_state` of a step.
        key: The dict key to look for.

    Returns:
        The values, in the order in which the rules were given to `chain` and `partition`.

    Example:
        >>> from fnlab import optim
        >>> find(optim.sgd(0.1, momentum=0.9).init({"w": torch.ones(2)}), "momentum")
        [{'w': tensor([0., 0.])}]
    """
    return [
        value
        for node in _outermost_dicts(state)
        for value in ([node[key]] if key in node else find(list(node.values()), key))
    ]


def rule_states(state: Tree) -> Iterator[Any]:
    """Yield the dict of each rule that has hyperparameters, in the order of the rules."""
    for node in _outermost_dicts(state):
        if _is_rule(node):
            yield node
        yield from rule_states(list(node.values()))


def group_rule_states(state: Tree, group: str) -> Iterator[Any]:
    """Yield those of `rule_states` that are in a group, whose name other keys may have too."""
    for node in _outermost_dicts(state):
        for key, child in node.items():
            is_group = key == group and not _is_rule(node)
            yield from rule_states(child) if is_group else group_rule_states(child, group)


def learning_rate(state: Tree, params: Tree) -> Tensor | None:
    """Return the rate that the first rule with an `"lr"` in its state used in its last update."""
    rates = (node.get("lr") for node in _rule_dicts(state, _parameter_names(params)))
    return next((rate for rate in rates if isinstance(rate, Tensor)), None)


def with_hyperparameters(state: Tree, source: Tree, params: Tree) -> Tree:
    """Return `state` with the hyperparameters of `source`, a state of the same structure.

    A parameter or a group of `partition` may be called `"hyper"` too. Its moments are not replaced.
    """
    names = _parameter_names(params)
    hyperparameters = {
        id(leaf)
        for node in _rule_dicts(source, names)
        if _is_hyperparameters(node.get(HYPER), names)
        for leaf in tree.leaves(node[HYPER])
    }
    return tree.map(lambda old, new: new if id(new) in hyperparameters else old, state, source)


def _is_rule(node: Mapping[str, Any]) -> bool:
    return isinstance(node.get(HYPER), Mapping) and HYPER not in node[HYPER]


def _is_hyperparameters(node: Any, parameter_names: set[str]) -> bool:
    if not isinstance(node, Mapping) or HYPER in node:
        return False
    children = _outermost_dicts(list(node.values()))
    return not any(_is_per_parameter(child, parameter_names) for child in children)


def _rule_dicts(state: Tree, parameter_names: set[str]) -> Iterator[Mapping[str, Any]]:
    """Yield the dicts of a state in order, except those whose keys are parameters' names."""
    for node in _outermost_dicts(state):
        if not _is_per_parameter(node, parameter_names):
            yield node
            yield from _rule_dicts(list(node.values()), parameter_names)


def _outermost_dicts(state: Tree) -> list[Mapping[str, Any]]:
    nodes = tree.leaves(state, is_leaf=lambda node: isinstance(node, Mapping))
    return [node for node in nodes if isinstance(node, Mapping)]


def _is_per_parameter(node: Mapping[str, Any], parameter_names: set[str]) -> bool:
    names = tree.named_leaves(node)
    return bool(names) and names.keys() <= parameter_names


def _parameter_names(params: Tree) -> set[str]:
    """A packed weight has several leaves, and a rule's state for it is named after their parent."""
    names = set(tree.named_leaves(params))
    return names | {name.rpartition("/")[0] for name in names}
