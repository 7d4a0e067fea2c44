"""Helpers for pytrees: nested dicts, lists, tuples and named tuples of leaves."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from fnlab.core import settings

Tree = Any

map: Callable[..., Tree] = optree.tree_map
leaves: Callable[..., list[Any]] = optree.tree_leaves
flatten: Callable[..., tuple[list[Any], Any]] = optree.tree_flatten
unflatten: Callable[..., Tree] = optree.tree_unflatten


def name(path: Sequence[object]) -> str:
    """Spell a path as messages and masks see it, such as `params/blocks.0.weight`."""
    return "/".join(str(part) for part in path) or "(root)"


def named_leaves(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Every leaf under the name of its path."""
    paths, found, _ = optree.tree_flatten_with_path(tree, is_leaf)
    return {name(path): leaf for path, leaf in zip(paths, found, strict=True)}


def ordered_structure(tree: Tree) -> Any:
    """A hashable structure in which, unlike in `flatten`'s, the order of a dict's keys counts."""
    # optree's setting is shared by all threads, and one that leaves the context turns it off.
    with settings.lock, optree.dict_insertion_ordered(True, namespace="fnlab"):
        return optree.tree_structure(tree, namespace="fnlab")


def map_named(fn: Callable[..., Any], tree: Tree, *rest: Tree, **options: Any) -> Tree:
    """Like `map`, with the leaf's name as the first argument of `fn`."""
    return optree.tree_map_with_path(lambda path, *xs: fn(name(path), *xs), tree, *rest, **options)


def map_tensors(fn: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """Apply `fn` to the tensors and keep the other leaves."""
    return map(lambda x: fn(x) if isinstance(x, Tensor) else x, tree)


def map_floats(fn: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Apply `fn` to the floating-point tensors and keep the other leaves."""
    return map_tensors(lambda x: fn(x) if x.is_floating_point() else x, tree)


def replace(items: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """A copy of a list of leaves with `values` at `positions`."""
    result = list(items)
    for position, value in zip(positions, values, strict=True):
        result[position] = value
    return result


def split_tensors(
    tree: Tree, floats_only: bool = False
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tree]]:
    """The tensors, and a function that builds the same tree around other tensors."""
    found, spec = flatten(tree)
    positions = [
        i
        for i, x in enumerate(found)
        if isinstance(x, Tensor) and (not floats_only or x.is_floating_point() or x.is_complex())
    ]
    rest = replace(found, positions, [None] * len(positions))
    return [found[i] for i in positions], partial(_rebuild, spec, rest, positions)


def _rebuild(spec: Any, rest: list[Any], positions: list[int], tensors: Sequence[Tensor]) -> Tree:
    return unflatten(spec, replace(rest, positions, tensors))


def stack(trees: Sequence[Tree]) -> Tree:
    """Join trees along a new first axis, ready for `vmap`."""
    return map(lambda *xs: torch.stack(xs), *trees)


def unstack(tree: Tree) -> list[Tree]:
    """Undo `stack`."""
    found, spec = flatten(tree)
    return [unflatten(spec, member) for member in zip(*(x.unbind() for x in found), strict=True)]


def zeros_like(tree: Tree) -> Tree:
    """A tree of zeros with the same shapes, dtypes and devices."""
    return map(torch.zeros_like, tree)


def to(tree: Tree, device: torch.device | str) -> Tree:
    """Move the tensors to a device."""
    return map_tensors(lambda x: x.to(device), tree)


def size(tree: Tree) -> int:
    """The number of elements in the tensors."""
    return sum(x.numel() for x in leaves(tree) if isinstance(x, Tensor))


def check_like(tree: Tree, like: Tree, what: str) -> None:
    """Raise a `ValueError` that names the first leaf whose path, shape or dtype differs."""
    got, expected = named_leaves(tree), named_leaves(like)
    for path in (*expected, *got):
        a, b = (_describe(side[path]) if path in side else "nothing" for side in (expected, got))
        if a != b:
            raise ValueError(f"{what} differs at {path}: expected {a}, got {b}")


def _describe(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return f"a Python {type(leaf).__name__}"
