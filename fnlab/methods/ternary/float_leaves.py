"""Trains the leaves that are not packed with an ordinary optimizer, beside the ternary one."""

from torch import Tensor

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.methods.ternary.packing import is_packed
from fnlab.optim.base import Transform, accepting_loss


def with_float_leaves(updater: Transform, optimizer: Transform) -> Transform:
    """Give the packed weights to `updater`, and the other leaves to `optimizer`.

    It is like `optim.partition`, which would see a packed weight as two leaves. Each rule sees its
    leaves as a flat dict by name, and the state is the pair of their states.
    """
    update_fns = [accepting_loss(update_fn) for _, update_fn in (updater, optimizer)]

    def split(params: Tree, values: Tree) -> tuple[Tree, Tree]:
        """The entries of `values` that belong to packed weights, and then the others."""
        leaves, spec = tree.named_leaves(params, is_packed), tree.flatten(params, is_packed)[1]
        packed: dict[str, Tree] = {}
        floats: dict[str, Tree] = {}
        for (name, leaf), value in zip(leaves.items(), spec.flatten_up_to(values), strict=True):
            (packed if is_packed(leaf) else floats)[name] = value
        return packed, floats

    def init(params: Tree) -> Tree:
        packed, floats = split(params, params)
        if not floats:
            raise ValueError("float_optimizer has no leaves: choose some with pack's keep_float")
        return updater[0](packed), optimizer[0](floats)

    def update(
        grads: Tree, state: Tree, params: Tree, *, loss: Tensor | None = None
    ) -> tuple[Tree, Tree]:
        groups = zip(update_fns, split(params, grads), state, split(params, params), strict=True)
        (packed, floats), states = zip(*(fn(*args, loss=loss) for fn, *args in groups), strict=True)
        updates = packed | floats
        return tree.map_named(lambda name, _: updates[name], params, is_leaf=is_packed), states

    return Transform(init, update)
