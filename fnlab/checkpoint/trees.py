"""Converts between a tree and a checkpoint's header, which describes everything but array data."""

import math
import re
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from inspect import getattr_static
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from fnlab.core.tree import Tree, check_like, name

MAX_DEPTH = 64
MAX_AXES = 64
MAX_ELEMENTS = 2**48
MAX_FIELDS = 1024

Keys = tuple[Any, ...]
Array = Tensor | np.ndarray

_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "frozendict": frozendict}
_TAGS: dict[type, str] = {kind: tag for tag, kind in (*_SEQUENCES.items(), *_MAPPINGS.items())}
# A quantized tensor is more than its bytes: it has a scale and a zero point.
_TORCH_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
# Object dtypes are excluded, since bytes from a file would become pointers.
_NUMPY_DTYPE = re.compile(r"[<>|][biufcmMSU][1-9]\d*(\[\w+\])?")


@dataclass(frozen=True)
class Leaf:
    """What the header says about one array."""

    path: Keys
    dtype: torch.dtype | np.dtype
    shape: list[int]

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def encode(x: Tree, arrays: list[Array], path: Keys = ()) -> Any:
    """Return the header node that describes `x`. Its arrays are appended to `arrays` in order."""
    kind = type(x)  # Subclasses are refused, since they would be loaded as their base class.
    if len(path) > MAX_DEPTH:
        raise _save_error(path, f"it is nested more than {MAX_DEPTH} deep")
    if kind is int and not -(2**63) <= x < 2**64:
        return ["int", hex(x)]
    if kind is str and re.search("[\ud800-\udfff]", x):  # As in undecodable file names.
        return ["str", x.encode(errors="surrogatepass")]
    if x is None or kind in (bool, int, float, str):
        return x
    if kind in _MAPPINGS.values():
        for key in x:
            if type(key) not in (str, int):
                raise _save_error(path, f"its key {key!r} is neither a str nor an int")
        pairs = [[encode(key, arrays), encode(x[key], arrays, (*path, key))] for key in x]
        return [_TAGS[kind], pairs]
    if kind in (list, tuple) or optree.is_namedtuple_class(kind):
        items = [encode(item, arrays, (*path, i)) for i, item in enumerate(x)]
        if kind in _TAGS:
            return [_TAGS[kind], items]
        if len(x) > MAX_FIELDS:
            raise _save_error(path, f"it has more than {MAX_FIELDS} fields")
        return ["named_tuple", kind.__module__, kind.__qualname__, x._fields, items]
    if kind in (Tensor, torch.nn.Parameter):
        if x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_meta:
            raise _save_error(path, "it is a sparse, nested, quantized or meta tensor")
        if not _is_shape(list(x.shape)):
            raise _save_error(path, f"it has over {MAX_AXES} axes or {MAX_ELEMENTS:,} elements")
        arrays.append(x.detach())
        return ["tensor", str(x.dtype).removeprefix("torch."), list(x.shape)]
    if kind in (bytes, np.ndarray, np.memmap) or isinstance(x, np.generic):
        array = np.frombuffer(x, np.uint8) if kind is bytes else np.asarray(x)
        if not _NUMPY_DTYPE.fullmatch(array.dtype.str):
            raise _save_error(path, f"numpy's {array.dtype} is not a flat dtype")
        arrays.append(array)
        tag = "bytes" if kind is bytes else "scalar" if isinstance(x, np.generic) else "ndarray"
        return [tag, array.dtype.str, list(array.shape)]
    raise _save_error(
        path, f"a {kind.__name__} is not an array, a plain value or a plain container"
    )


def decode(node: Any, fetch: Callable[[Leaf], Any], path: Keys = ()) -> Tree:
    """Undo `encode`, calling `fetch` for each array in order. `fetch` may give `None`."""
    if len(path) > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")

    def children(items: list[Any]) -> list[Tree]:
        return [decode(item, fetch, (*path, i)) for i, item in enumerate(items)]

    match node:
        case None | int() | float() | str():
            return node
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["str", bytes(data)]:
            return data.decode(errors="surrogatepass")
        case ["list" | "tuple" as tag, list(items)]:
            return _SEQUENCES[tag](children(items))
        case ["dict" | "ordered_dict" | "frozendict" as tag, list(pairs)]:
            mapping = {}
            for key_node, value in pairs:
                key = decode(key_node, fetch, (*path, "(key)"))
                if type(key) not in (str, int):
                    raise ValueError(f"a bad key in {name(path)}")
                mapping[key] = decode(value, fetch, (*path, key))
            return _MAPPINGS[tag](mapping)
        case ["named_tuple", str(module), str(qualname), list(fields), list(items)] if (
            len(fields) == len(items) <= MAX_FIELDS
        ):
            # Bypassing the class's own `__new__` keeps a file from running any code.
            return tuple.__new__(_named_tuple(module, qualname, tuple(fields)), children(items))
        case ["tensor", str(dtype), list(shape)] if dtype in _TORCH_DTYPES and _is_shape(shape):
            return fetch(Leaf(path, _TORCH_DTYPES[dtype], shape))
        case ["ndarray" | "scalar" | "bytes" as tag, str(dtype), list(shape)] if (
            _NUMPY_DTYPE.fullmatch(dtype) and _is_shape(shape)
        ):
            if 0 in shape:
                np.empty(shape, dtype)  # If the dtype is too large, this reports it early.
            array = fetch(Leaf(path, np.dtype(dtype), shape))
            if array is None or tag == "ndarray":
                return array
            return array[()] if tag == "scalar" else array.tobytes()
    raise ValueError(f"an unknown kind of value at {name(path)}")


def shaped_like(tree: Tree, like: Tree, what: str) -> Tree:
    """Put the leaves of `tree` in the containers of `like`. `what` names the tree in an error."""
    check_like(tree, like, what)
    accessors, found, _ = optree.tree_flatten_with_accessor(tree)
    saved = {at.path: (at, leaf) for at, leaf in zip(accessors, found, strict=True)}

    def pick(at: optree.PyTreeAccessor, expected: Any) -> Any:
        # `check_like` compares paths as text, which misses a key's type and a named tuple's fields.
        where = f"{what} differs at {name(at.path)}"
        if at.path not in saved:
            raise ValueError(f"{where}: the keys {list(at.path)} are not in the file")
        saved_at, leaf = saved[at.path]
        for ours, theirs in zip(at, saved_at, strict=True):
            if (
                hasattr(ours, "field")
                and (got := getattr(theirs, "field", ours.field)) != ours.field
            ):
                raise ValueError(f"{where}: expected the field {ours.field}, got {got}")
        if isinstance(leaf, np.ndarray):
            a, b = (f"{x.dtype}{list(x.shape)}" for x in (expected, leaf))
            if a != b:
                raise ValueError(f"{where}: expected {a}, got {b}")
        return leaf

    return optree.tree_map_with_accessor(pick, like)


def _is_shape(shape: list[Any]) -> bool:
    if len(shape) > MAX_AXES or not all(type(size) is int and size >= 0 for size in shape):
        return False
    # The file's size does not limit the axes of an empty array, but its strides must not overflow.
    return math.prod(size or 1 for size in shape) <= MAX_ELEMENTS


def _named_tuple(module: str, qualname: str, fields: tuple[str, ...]) -> Any:
    """Return the saved class if it is imported and has these fields, and otherwise a stand-in."""
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr_static(found, part, None)  # `getattr` could set off a lazy import.
    if optree.is_namedtuple_class(found) and found._fields == fields:
        return found
    return _stand_in(module, qualname, fields)


@cache  # One class for each description, so that two loads have the same tree structure.
def _stand_in(module: str, qualname: str, fields: tuple[str, ...]) -> Any:
    kind = namedtuple("NamedTuple", fields, rename=True, module=module)  # type: ignore[misc]
    kind.__name__, kind.__qualname__ = qualname.rpartition(".")[2], qualname
    return kind


def _save_error(path: Keys, reason: str) -> ValueError:
    return ValueError(f"cannot save {name(path)}: {reason}")
