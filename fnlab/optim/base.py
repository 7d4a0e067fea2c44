"""The `Transform` pair that every optimizer is, and the ways to combine several."""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.optim.rows import Rows

# (grads, state, params) -> (updates, state). It may also take the keyword argument `loss`.
Update = Callable[..., tuple[Tree, Tree]]


class Transform(NamedTuple):
    """A gradient transformation: a pair of pure functions, as in optax.

    A rule that needs the loss gives its `update` a keyword-only argument named `loss`. The step
    from `make_step` then passes the batch's loss, also through `chain`, `partition` and `on_rows`.
    optax calls that argument `value`.

    Attributes:
        init: `init(params) -> state`. A state is a tree of tensors, or `()` if none is needed.
        update: `update(grads, state, params) -> (updates, state)`. The updates have the structure
            of `params`, and are added to them.

    Example:
        Polyak's step size, for a loss whose minimum is 0:

        >>> import torch
        >>> from fnlab import optim, tree
        >>> def update(grads, state, params, *, loss):
        ...     size = loss / optim.global_norm(grads) ** 2
        ...     return tree.map(lambda g: -size * g, grads), state
        >>> polyak = optim.Transform(lambda params: (), update)
        >>> polyak.update(torch.tensor([2.0]), (), torch.ones(1), loss=torch.tensor(1.0))
        (tensor([-0.5000]), ())
    """

    init: Callable[[Tree], Tree]
    update: Update


def accepting_loss(update: Update) -> Update:
    """Wrap a rule's `update` to take `loss=`, and pass that on only if the rule asks for it."""
    try:
        parameter = inspect.signature(update).parameters.get("loss")
    except ValueError:  # A function written in C may have no signature.
        parameter = None
    wants_loss = parameter is not None and parameter.kind is parameter.KEYWORD_ONLY

    def wrapped(
        grads: Tree, state: Tree, params: Tree, *, loss: Tensor | None
    ) -> tuple[Tree, Tree]:
        if wants_loss and loss is not None:
            return update(grads, state, params, loss=loss)
        return update(grads, state, params)

    return wrapped


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add updates to parameters.

    Args:
        params: A tree of tensors.
        updates: A tree of the same structure, from a rule's `update`. A leaf may be `Rows`.

    Returns:
        `params + updates`, as new tensors with the dtypes of `params`.

    Example:
        >>> import torch
        >>> apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([0.5, -1.0])})
        {'w': tensor([1.5000, 0.0000])}
    """
    return tree.map(
        lambda p, u: u.added_to(p) if isinstance(u, Rows) else (u + p).to(p.dtype), params, updates
    )


def chain(*transforms: Transform) -> Transform:
    """Apply transformations in order, each to the output of the one before.

    Args:
        *transforms: Any `(init, update)` pairs.

    Returns:
        A transformation whose state is the tuple of their states.

    Example:
        >>> import torch
        >>> from fnlab import optim
        >>> rule, params = chain(optim.clip(1.0), optim.sgd(0.5)), torch.zeros(2)
        >>> rule.update(torch.tensor([4.0, -0.5]), rule.init(params), params)[0]
        tensor([-0.5000,  0.2500])
    """
    update_fns = [accepting_loss(update_fn) for _, update_fn in transforms]

    def init(params: Tree) -> Tree:
        return tuple(init_fn(params) for init_fn, _ in transforms)

    def update(
        grads: Tree, state: Tree, params: Tree = None, *, loss: Tensor | None = None
    ) -> tuple[Tree, Tree]:
        new_states = []
        for update_fn, rule_state in zip(update_fns, state, strict=True):
            grads, rule_state = update_fn(grads, rule_state, params, loss=loss)
            new_states.append(rule_state)
        return grads, tuple(new_states)

    return Transform(init, update)


def partition(rules: Mapping[str, Transform], label: Callable[[str, Tensor], str]) -> Transform:
    """Give each group of parameters a rule of its own, as torch's `param_groups` do.

    A step logs the learning rate of the first rule in `rules` that has one and has parameters.
    Unlike in `optax.partition`, the labels come from a function of each leaf, not from a tree.

    Args:
        rules: A transformation for each group's name. It sees its group as a flat dict.
        label: `label(name, leaf)` returns the group of a parameter, whose name is its path, such
            as `"blocks.0.weight"`.

    Returns:
        A transformation whose state is a dict of the groups' states.

    Raises:
        ValueError: From `init`, if a label is not a key of `rules`.

    Example:
        >>> import torch
        >>> from fnlab import optim
        >>> rules = {"matrix": optim.muon(0.02), "other": optim.adamw(1e-3)}
        >>> rule = partition(rules, lambda name, p: "matrix" if p.ndim == 2 else "other")
        >>> list(rule.init({"bias": torch.zeros(3), "weight": torch.zeros(3, 3)}))
        ['matrix', 'other']
    """
    update_fns = {group: accepting_loss(update_fn) for group, (_, update_fn) in rules.items()}

    def groups(params: Tree) -> dict[str, dict[str, Tensor]]:
        members: dict[str, dict[str, Tensor]] = {group: {} for group in rules}
        for name, leaf in tree.named_leaves(params).items():
            if (group := label(name, leaf)) not in rules:
                raise ValueError(f"{name} is labelled {group!r}, which is not in {list(rules)}")
            members[group][name] = leaf
        return {group: leaves for group, leaves in members.items() if leaves}

    def init(params: Tree) -> Tree:
        return {group: rules[group][0](members) for group, members in groups(params).items()}

    def update(
        grads: Tree, state: Tree, params: Tree, *, loss: Tensor | None = None
    ) -> tuple[Tree, Tree]:
        named_grads = gradients_by_name(grads, params)
        updates: dict[str, Tree] = {}
        new_states: dict[str, Tree] = {}
        for group, members in groups(params).items():
            group_grads = {name: named_grads[name] for name in members}
            group_updates, new_states[group] = update_fns[group](
                group_grads, state[group], members, loss=loss
            )
            updates |= group_updates
        return tree.map_named(lambda name, _: updates[name], params), new_states

    return Transform(init, update)


def gradients_by_name(grads: Tree, params: Tree) -> dict[str, Tensor | Rows]:
    """Return each parameter's gradient under the parameter's name, with `Rows` kept whole."""
    per_parameter = tree.flatten(params)[1].flatten_up_to(grads)
    return dict(zip(tree.named_leaves(params), per_parameter, strict=True))
