"""Other references that a module keeps to its own parameters and buffers.

`functional_call` swaps only registered attributes. A parameter in a plain list, in a closure or
behind a stored view would keep its first value and get no gradient.
"""

import gc
import itertools
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fnlab.core.keyed import Keyed
from fnlab.core.private import modules

MAX_DEPTH = 5  # Enough for a table of hooks, a hook, its closure, a cell and a list.


class Aliases:
    """The trainable parameters and buffers that a module can reach in another way than by name."""

    def __init__(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        names = {id(x): name for name, x in tensors.items()}
        # Each alias, with the name of the tensor that it stands for, and that tensor.
        self._found: list[tuple[Tensor, str, Tensor]] = []
        self._detached: set[int] = set()
        by_storage = _by_storage(tensors)
        for x in _reachable_tensors(module):
            if name := names.get(id(x)) or names.get(id(modules.base(x))):
                self._found.append((x, name, tensors[name]))
                continue
            for name, own in by_storage.get(_storage(x), ()):  # It may be `own.detach()`.
                if x.dtype == own.dtype and _contains(own, x):
                    self._found.append((x, name, own))
                    self._detached.add(id(x))
                    break

    def __bool__(self) -> bool:
        return bool(self._found)

    @contextmanager
    def redirected(self, tensors: Mapping[str, Tensor | None], mode: Keyed) -> Iterator[None]:
        """Inside, a torch function that is given an alias gets the tensor from `tensors`."""
        redirected = []
        for alias, name, own in self._found:
            given = tensors[name]
            if given is not None and given is not own and id(alias) not in mode.replaced:
                source = given.detach() if id(alias) in self._detached else given
                mode.replace(alias, _same_view(alias, own, source))
                redirected.append(id(alias))
        try:
            yield
        finally:
            for alias_id in redirected:
                del mode.replaced[alias_id]


def refuse_shared_memory(trainable: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> None:
    """Refuse a trainable parameter that overlaps another tensor: their copies would drift apart."""
    for group in _by_storage({**trainable, **others}).values():
        for (first, a), (second, b) in itertools.combinations(group, 2):
            if first in trainable and _overlap(a, b):
                raise ValueError(
                    f"{first} and {second} are different tensors that share their memory, and "
                    "fnlab would separate them. To tie them, use one Parameter in both places, or "
                    "transpose or slice it in the forward pass. Otherwise, clone one of them"
                )


def _storage(x: Tensor) -> torch.UntypedStorage | None:
    """The memory of a plain tensor, or `None` if it has none."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested
    if not is_plain or x.is_meta or not x.numel() or torch.func.debug_unwrap(x) is not x:
        return None
    return x.untyped_storage()


def _by_storage(tensors: Mapping[str, Tensor]) -> dict[object, list[tuple[str, Tensor]]]:
    groups: dict[object, list[tuple[str, Tensor]]] = {}
    for name, x in tensors.items():
        if (storage := _storage(x)) is not None:
            groups.setdefault(storage, []).append((name, x))
    return groups


def _span(x: Tensor) -> range:
    """The bytes of its storage from a tensor's first element to its last."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.storage_offset() * x.itemsize, (x.storage_offset() + length) * x.itemsize)


def _contains(outer: Tensor, inner: Tensor) -> bool:
    """Whether `outer` has no gaps, and holds every element of `inner`. They share a storage."""
    a, b = _span(outer), _span(inner)
    return len(a) == outer.nbytes and a.start <= b.start and b.stop <= a.stop


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one storage share an element. Slices of columns only interleave."""
    first, second = _span(a), _span(b)
    if first.stop <= second.start or second.stop <= first.start:
        return False
    if a.itemsize != b.itemsize:
        return True
    marks = torch.zeros(max(first.stop, second.stop) // a.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def _same_view(view: Tensor, base: Tensor, other: Tensor) -> Tensor:
    """The elements of `other` at the positions that `view` shows of `base`."""
    offset = view.storage_offset() - base.storage_offset()
    if (view.shape, view.stride(), offset) == (base.shape, base.stride(), 0):
        return other
    by_memory_order = sorted(range(base.ndim), key=lambda axis: -base.stride()[axis])
    positions = torch.arange(base.numel(), device=other.device)
    index = positions.as_strided(view.shape, view.stride(), offset)
    return other.permute(by_memory_order).flatten()[index]


def _reachable_tensors(module: nn.Module) -> Iterator[Tensor]:
    """The tensors that plain attributes and hooks lead to, without passing through a module."""
    level = []
    for owner in module.modules():
        tables = [id(table) for table in modules.member_tables(owner)]
        level += [
            value
            for name, value in vars(owner).items()
            if id(value) not in tables and name not in modules.RNN_WEIGHT_LISTS
        ]
    seen: dict[int, object] = {}
    for _ in range(MAX_DEPTH + 1):
        values, level = level, []
        for value in values:
            if id(value) in seen or isinstance(value, nn.Module | type | types.ModuleType):
                continue
            seen[id(value)] = value
            if isinstance(value, Tensor):
                yield value
            elif isinstance(value, types.FunctionType):  # Its globals lead to the whole program.
                level += [value.__closure__, value.__defaults__]
            else:
                level += gc.get_referents(value)
