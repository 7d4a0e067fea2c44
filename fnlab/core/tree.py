"""Helpers for pytrees: nested dicts, lists, tuples and named tuples of leaves.

`map`, `leaves`, `flatten` and `unflatten` are optree's functions. As in JAX, they visit a dict's
keys in sorted order, and `None` is an empty tree.

Example:
    >>> map(lambda x: 2 * x, {"a": 1, "b": [2, 3]})
    {'a': 2, 'b': [4, 6]}
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from fnlab.core import settings

Tree = Any

map: Callable[..., Tree] = optree.tree_map
"""`map(fn, tree, *rest)` applies `fn` to each leaf, with the matching leaves of `rest`."""
leaves: Callable[..., list[Any]] = optree.tree_leaves
"""`leaves(tree)` lists the leaves."""
flatten: Callable[..., tuple[list[Any], Any]] = optree.tree_flatten
"""`flatten(tree)` returns the list of leaves, and the tree's structure."""
unflatten: Callable[..., Tree] = optree.tree_unflatten
"""`unflatten(structure, leaves)` builds the tree that `flatten` took apart."""


def name(path: Sequence[object]) -> str:
    """Spell a leaf's path as error messages and masks see it.

    Args:
        path: The keys and indices that lead to the leaf.

    Returns:
        The parts joined by slashes, or `"(root)"` for an empty path.

    Example:
        >>> name(["params", "blocks.0.weight"])
        'params/blocks.0.weight'
    """
    return "/".join(str(part) for part in path) or "(root)"


def named_leaves(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """List the leaves by the names of their paths.

    Args:
        tree: Any tree.
        is_leaf: Says which subtrees to treat as leaves.

    Returns:
        A flat dict from names to leaves.

    Example:
        >>> named_leaves({"a": [1, 2]})
        {'a/0': 1, 'a/1': 2}
    """
    paths, found, _ = optree.tree_flatten_with_path(tree, is_leaf)
    return {name(path): leaf for path, leaf in zip(paths, found, strict=True)}


def ordered_structure(tree: Tree) -> Any:
    """Describe a tree's structure, including the order of each dict's keys.

    Args:
        tree: Any tree.

    Returns:
        A hashable structure. Unlike `flatten`'s, it differs between dicts in different orders.

    Example:
        >>> ordered_structure({"a": 1}) == ordered_structure({"a": 2})
        True
    """
    # optree's setting is shared by all threads, and one that leaves the context turns it off.
    with settings.lock, optree.dict_insertion_ordered(True, namespace="fnlab"):
        return optree.tree_structure(tree, namespace="fnlab")


def map_named(fn: Callable[..., Any], tree: Tree, *rest: Tree, **options: Any) -> Tree:
    """Apply a function to each leaf and its name.

    Args:
        fn: Called as `fn(name, leaf, *other_leaves)`.
        tree: The tree to map over.
        *rest: More trees with the same structure.
        **options: Options of `optree.tree_map_with_path`, such as `is_leaf`.

    Returns:
        A tree of the results.

    Example:
        >>> map_named(lambda name, x: name.endswith("bias"), {"bias": 0, "weight": 0})
        {'bias': True, 'weight': False}
    """
    return optree.tree_map_with_path(lambda path, *xs: fn(name(path), *xs), tree, *rest, **options)


def map_tensors(fn: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """Apply a function to the tensors, and keep the other leaves.

    Args:
        fn: Called on each tensor.
        tree: Any tree.

    Returns:
        A tree with the same structure.

    Example:
        >>> map_tensors(torch.sum, [torch.ones(2), "label"])
        [tensor(2.), 'label']
    """
    return map(lambda x: fn(x) if isinstance(x, Tensor) else x, tree)


def map_floats(fn: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Apply a function to the floating-point tensors, and keep the other leaves.

    Args:
        fn: Called on each floating-point tensor.
        tree: Any tree.

    Returns:
        A tree with the same structure.

    Example:
        >>> map_floats(torch.neg, [torch.tensor(1.0), torch.tensor(1)])
        [tensor(-1.), tensor(1)]
    """
    return map_tensors(lambda x: fn(x) if x.is_floating_point() else x, tree)


def replace(items: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """Copy a list of leaves, with other values at some positions.

    Args:
        items: The leaves.
        positions: The indices to replace.
        values: One new value for each position.

    Returns:
        A new list.

    Example:
        >>> replace(["a", "b", "c"], [1], ["x"])
        ['a', 'x', 'c']
    """
    result = list(items)
    for position, value in zip(positions, values, strict=True):
        result[position] = value
    return result


def split_tensors(
    tree: Tree, floats_only: bool = False
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tree]]:
    """Separate the tensors of a tree from everything else in it.

    Args:
        tree: Any tree.
        floats_only: Take out only floating-point and complex tensors.

    Returns:
        A list of the tensors, and a function that builds the same tree around other tensors.

    Example:
        >>> tensors, rebuild = split_tensors({"x": torch.tensor(1), "label": "cat"})
        >>> rebuild([tensors[0] + 1])
        {'x': tensor(2), 'label': 'cat'}
    """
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
    """Join trees along a new first axis, ready for `vmap`.

    Args:
        trees: Trees of tensors with the same structure and shapes.

    Returns:
        One tree, whose leaves have shape `[len(trees), ...]`.

    Example:
        >>> stack([{"x": torch.tensor(1)}, {"x": torch.tensor(2)}])
        {'x': tensor([1, 2])}
    """
    return map(lambda *xs: torch.stack(xs), *trees)


def unstack(tree: Tree) -> list[Tree]:
    """Split a tree along the first axis of its tensors. This undoes `stack`.

    Args:
        tree: A tree whose leaves have shape `[n, ...]`.

    Returns:
        A list of `n` trees of views.

    Example:
        >>> unstack({"x": torch.tensor([1, 2])})
        [{'x': tensor(1)}, {'x': tensor(2)}]
    """
    found, spec = flatten(tree)
    return [unflatten(spec, member) for member in zip(*(x.unbind() for x in found), strict=True)]


def zeros_like(tree: Tree) -> Tree:
    """Make a tree of zeros.

    Args:
        tree: A tree of tensors.

    Returns:
        A tree with the same shapes, dtypes and devices.

    Example:
        >>> zeros_like({"x": torch.ones(2)})
        {'x': tensor([0., 0.])}
    """
    return map(torch.zeros_like, tree)


def to(tree: Tree, device: torch.device | str) -> Tree:
    """Move the tensors of a tree to a device.

    Args:
        tree: Any tree.
        device: The device.

    Returns:
        A tree with the same structure.

    Example:
        >>> to([torch.ones(2)], "meta")[0].device
        device(type='meta')
    """
    return map_tensors(lambda x: x.to(device), tree)


def size(tree: Tree) -> int:
    """Count the elements of all the tensors in a tree.

    Args:
        tree: Any tree.

    Returns:
        The count, which for `params` is the number of parameters.

    Example:
        >>> size({"weight": torch.ones(2, 3), "bias": torch.ones(2)})
        8
    """
    return sum(x.numel() for x in leaves(tree) if isinstance(x, Tensor))


def check_like(tree: Tree, like: Tree, what: str) -> None:
    """Check that a tree has the paths, shapes and dtypes of another.

    Args:
        tree: The tree to check.
        like: The tree that it should resemble.
        what: What the error message calls `tree`.

    Raises:
        ValueError: Names the first leaf that differs.

    Example:
        >>> check_like({"x": torch.ones(2)}, {"x": torch.ones(3)}, "the batch")
        Traceback (most recent call last):
        ValueError: the batch differs at x: expected float32[3], got float32[2]
    """
    got, expected = named_leaves(tree), named_leaves(like)
    for path in (*expected, *got):
        a, b = (_describe(side[path]) if path in side else "nothing" for side in (expected, got))
        if a != b:
            raise ValueError(f"{what} differs at {path}: expected {a}, got {b}")


def _describe(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return f"a Python {type(leaf).__name__}"
