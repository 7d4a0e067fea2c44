"""The signature of a call: all that a trace depends on. Calls with equal signatures share one."""

import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fnlab.core import settings, tree
from fnlab.core.private import tracing
from fnlab.core.tree import Tree

# These are hashed by identity like a mutable object, but they cannot change between calls.
_IMMUTABLE = (torch.dtype, type, types.FunctionType, types.NoneType)


def describe(values: Tree) -> tuple[list[Tensor], Hashable]:
    """Return the tensors among a call's arguments, and the call's signature.

    The signature covers the tree's structure, each tensor's metadata, each Python value, and the
    global settings of torch that change a trace.

    Raises:
        ValueError: If a leaf is a mutable Python object.
    """
    leaves = tree.leaves(values)
    keys = [tensor_metadata(x) if isinstance(x, Tensor) else static_key(x, values) for x in leaves]
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    torch_settings = settings.for_tracing(on_cuda=torch.cuda.is_initialized())
    return tensors, (tree.ordered_structure(values), torch_settings, *keys)


def tensor_metadata(x: Tensor) -> Hashable:
    """Return all about a tensor but its values. Strides decide whether `reshape` copies."""
    if not tracing.is_plain(x):
        return type(x), x.dtype, x.device, x.layout
    return memory_layout(x)


def memory_layout(x: Tensor) -> Hashable:
    """Return all that a kernel assumes about a strided tensor, which may be a fake one."""
    return x.shape, x.dtype, x.device, None if x.is_contiguous() else x.stride()


def static_key(leaf: Any, parent: Tree) -> tuple[type, Hashable]:
    """Return a key for a Python value that also tells 1 from 1.0, and 0.0 from -0.0.

    Raises:
        ValueError: If the value is mutable. The message gives its path in the tree `parent`.
    """
    if isinstance(leaf, float | complex):
        return type(leaf), repr(leaf)
    hashes_by_value = type(leaf).__hash__ not in (None, object.__hash__)
    if hashes_by_value and hasattr(leaf, "__dataclass_fields__"):
        return type(leaf), (leaf, repr(leaf))
    if hashes_by_value or isinstance(leaf, _IMMUTABLE):
        return type(leaf), leaf
    path = next(name for name, x in tree.named_leaves(parent).items() if x is leaf)
    raise ValueError(
        f"jit cannot pass the {type(leaf).__name__} at {path}: use tensors, numbers, strings and "
        "frozen dataclasses, in plain dicts, lists and tuples"
    )
