"""What every optimizer is made of: a pair of pure functions, with its numbers in its state."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.optim.rows import Rows


class Transform(NamedTuple):
    """optax's pair: `state = init(params)`, `updates, state = update(grads, state, params)`.

    Updates are added to the parameters. A state is a tree of tensors, or `()` for none.
    """

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


def hyper(params: Tree, **values: float | Tensor) -> dict[str, Tensor]:
    """Hyperparameters as tensors, to keep in a state under the key `"hyper"`.

    There a sweep can vary them and a change needs no new compile. A resumed run takes them from
    its own `init`, not from the checkpoint.
    """
    wide = any(x.dtype == torch.float64 for x in tree.leaves(params))
    dtype, device = torch.float64 if wide else torch.float32, device_of(params)
    return {name: torch.as_tensor(x, dtype=dtype, device=device) for name, x in values.items()}


def counter(params: Tree) -> Tensor:
    """A step count of zero, on the parameters' device."""
    return torch.zeros((), dtype=torch.int64, device=device_of(params))


def require(ok: Any, name: str, expected: str, value: object) -> None:
    """Refuse a Python number that is out of range. A tensor is taken on trust."""
    if not isinstance(value, Tensor) and not ok:
        raise ValueError(f"{name} must be {expected}, got {value}")


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, in the parameters' dtypes."""
    return tree.map(
        lambda p, u: u.added_to(p) if isinstance(u, Rows) else (p + u).to(p.dtype), params, updates
    )


def chain(*transforms: Transform) -> Transform:
    """Apply transformations in order, each to what the one before gave."""

    def init(params: Tree) -> Tree:
        return tuple(start(params) for start, _ in transforms)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        states = []
        for (_, transform), own in zip(transforms, state, strict=True):
            grads, own = transform(grads, own, params)
            states.append(own)
        return grads, tuple(states)

    return Transform(init, update)


def partition(rules: Mapping[str, Transform], label: Callable[[str, Tensor], str]) -> Transform:
    """A rule for each group of parameters. `label(name, leaf)` names a leaf's group.

    >>> from fnlab import optim
    >>> rules = {"matrix": optim.muon(0.02), "other": optim.adamw(1e-3)}
    >>> both = partition(rules, lambda name, p: "matrix" if p.ndim == 2 else "other")
    """

    def groups(params: Tree) -> dict[str, dict[str, Tensor]]:
        found: dict[str, dict[str, Tensor]] = {}
        for name, leaf in tree.named_leaves(params).items():
            if (group := label(name, leaf)) not in rules:
                raise ValueError(f"{name} is labelled {group!r}, which is not in {list(rules)}")
            found.setdefault(group, {})[name] = leaf
        return found

    def init(params: Tree) -> Tree:
        return {group: rules[group][0](members) for group, members in groups(params).items()}

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        named: dict[str, Any] = {}
        tree.map_named(lambda name, _, g: named.update({name: g}), params, grads)
        states = {}
        for group, members in groups(params).items():
            own = {name: named[name] for name in members}
            updates, states[group] = rules[group][1](own, state[group], members)
            named |= updates
        return tree.map_named(lambda name, _: named[name], params), states

    return Transform(init, update)


def find(state: Tree, key: str) -> list[Tree]:
    """Whatever a state holds under `key`, at any depth, in order."""

    def holds(node: Any) -> bool:
        return isinstance(node, dict) and key in node

    return [node[key] for node in tree.leaves(state, is_leaf=holds) if holds(node)]
