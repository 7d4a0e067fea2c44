"""What a trace depends on: calls with the same signature can share one."""

import dataclasses
import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fnlab.core import settings, tree

# Compared by identity, and yet they cannot change between calls.
_FIXED = (torch.dtype, type, types.FunctionType, types.NoneType)


def describe(values: Any) -> tuple[list[Tensor], Hashable]:
    """The tensors, and all else that a trace depends on."""
    leaves = tree.leaves(values)
    described = [layout(x) if isinstance(x, Tensor) else constant(x, values) for x in leaves]
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    ambient = settings.for_tracing(torch.cuda.is_initialized())
    return tensors, (tree.ordered_structure(values), ambient, *described)


def layout(x: Tensor) -> Hashable:
    """All about a tensor but its values. Strides decide, for one, whether `reshape` copies."""
    if x.layout is not torch.strided:
        return x.shape, x.dtype, x.device, x.layout
    return x.shape, x.dtype, x.device, x.is_contiguous() or x.stride()


def constant(leaf: Any, within: Any) -> tuple[type, Any]:
    """What tells a Python value from all that could give another result, as 1.0 from 1."""
    if isinstance(leaf, float | complex):
        return type(leaf), repr(leaf)
    if dataclasses.is_dataclass(leaf) and type(leaf).__hash__ not in (None, object.__hash__):
        return type(leaf), (leaf, repr(leaf))
    if isinstance(leaf, _FIXED) or type(leaf).__hash__ not in (None, object.__hash__):
        return type(leaf), leaf
    path = next(name for name, x in tree.named_leaves(within).items() if x is leaf)
    raise ValueError(
        f"jit cannot pass the {type(leaf).__name__} at {path}: use tensors, numbers, strings and "
        "frozen dataclasses, in plain dicts, lists and tuples"
    )
