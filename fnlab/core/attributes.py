"""Finding and undoing what a module's forward pass assigns to its plain Python attributes.

Parameters and buffers are swapped in and out for each call. Anything else that a module assigns,
such as a rotary cache, an auxiliary loss or a step counter, would stay on it.
"""

import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fnlab.core import private, tree
from fnlab.core.private import modules

type Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]

ABSENT = sentinel("ABSENT")  # The value of an attribute or a key that does not exist.
ALL_ITEMS = sentinel("ALL_ITEMS")  # The key of a write to a list, a set or a deque.
MAX_DEPTH = 3  # How far the search goes into the containers and objects that a module holds.
MAX_ITEMS = 64  # The items of a larger container, such as a vocabulary, are not searched.

_CONTAINERS = (dict, list, set, deque)
_ATOMS = frozenset({int, float, bool, str, types.NoneType})
_OPAQUE = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)

# For each submodule, the names of the attributes that its forward pass has been seen to assign.
assigned_in_forward = WeakKeyDictionary[nn.Module, set[str]]()


@dataclass(frozen=True, eq=False)
class Write:
    """One change to an attribute, or to a container or an object that the attribute holds.

    Attributes:
        owner: The submodule that has the attribute.
        attribute: The attribute's name.
        container: What was changed. For an assignment to an attribute, that is a `__dict__`.
        key: The key that was changed, or `ALL_ITEMS`.
        old: The value before the change, or for `ALL_ITEMS` a list of the items.
        new: The value after it.
    """

    owner: nn.Module
    attribute: str
    container: Any
    key: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        """The attribute as messages spell it, such as `Rotary.cos_cached`."""
        return f"{type(self.owner).__name__}.{self.attribute}"

    @property
    def is_torchs_own(self) -> bool:
        """Whether this is torch's own list of a recurrent layer's current weights."""
        return isinstance(self.owner, nn.RNNBase) and self.attribute in modules.RNN_WEIGHT_LISTS

    def current(self) -> Any:
        """The value that is in the written place now."""
        if self.key is ALL_ITEMS:
            return list(self.container)
        return self.container.get(self.key, ABSENT)

    def undo(self) -> None:
        """Put the old value back, unless other code has since put a real value of its own there."""
        now = self.current()
        unchanged = _same_items(now, self.new) if self.key is ALL_ITEMS else now is self.new
        if not (unchanged or any(map(modules.is_traced, tensors_in(now)))):
            return
        if self.key is ALL_ITEMS:
            self.container.clear()
            refill = "update" if isinstance(self.container, set) else "extend"
            getattr(self.container, refill)(self.old)
        elif self.old is ABSENT:
            self.container.pop(self.key, None)
        else:
            self.container[self.key] = self.old


def undo(writes: Sequence[Write]) -> None:
    """Undo writes that are listed in the order in which they were made."""
    for write in reversed(writes):
        write.undo()


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a value, which may be a container, also one whose keys cannot be sorted."""
    if isinstance(value, Mapping):
        value = list(value.values())
    return [x for x in tree.leaves(value) if isinstance(x, Tensor)]


class Snapshot:
    """Shallow copies of the attributes of a module and its submodules, taken before a call.

    While `jit` traces, the tables of hooks are copied too. transformers installs hooks on the first
    call and sets a flag, and undoing only the flag would install them twice.
    """

    def __init__(self, module: nn.Module) -> None:
        skipped = modules.BASE_ATTRIBUTES if observer.get() is None else frozenset()
        self._places = _containers_of(module, skipped)
        self._containers = [container for _, _, container in self._places]
        self._copies = [dict(x) if isinstance(x, dict) else [*x] for x in self._containers]
        # These views are live. An empty container needs none, since its size shows any change.
        self._views = [x for x in self._containers if x]
        self._views += [x.values() for x in self._views if isinstance(x, dict)]
        self._sizes, self._items = list(map(len, self._containers)), [*chain(*self._views)]

    def is_current(self) -> bool:
        """Whether nothing has changed. This is much quicker than taking a new snapshot."""
        return list(map(len, self._containers)) == self._sizes and all(
            map(is_, chain(*self._views), self._items, strict=False)
        )

    def writes(self) -> list[Write]:
        """Everything that has changed since the snapshot was taken."""
        if self.is_current():
            return []
        found = []
        for (owner, name, container), before in zip(self._places, self._copies, strict=True):
            if not isinstance(before, dict):
                if not _same_items(container, before):
                    found.append(Write(owner, name, container, ALL_ITEMS, before, [*container]))
            elif not (
                _same_items(container.values(), before.values()) and _same_items(container, before)
            ):
                for key in before | container:
                    old, new = before.get(key, ABSENT), container.get(key, ABSENT)
                    if old is not new:
                        found.append(Write(owner, name or key, container, key, old, new))
        for write in found:
            assigned_in_forward.setdefault(write.owner, set()).add(write.attribute)
        return found

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return types.NoneType, ()  # A copy of the module has other containers.


def _same_items(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(is_, a, b, strict=False))


def _containers_of(module: nn.Module, skipped: frozenset[str]) -> list[tuple[nn.Module, str, Any]]:
    """Each container, with its submodule and the attribute that holds it.

    The attribute is `""` where the container's keys are the attributes.
    """
    found, seen = list[tuple[nn.Module, str, Any]](), set[int]()
    for owner in module.modules():
        found.append((owner, "", vars(owner)))
        for table in modules.member_tables(owner):
            seen.add(id(table))
            found.append((owner, "", table))
        for name, value in vars(owner).items():
            if name not in skipped and type(value) not in _ATOMS:
                found += ((owner, name, x) for x in _containers_in(value, seen, MAX_DEPTH))
    return found


def _containers_in(value: Any, seen: set[int], depth: int) -> Iterator[Container]:
    if not depth or id(value) in seen or isinstance(value, _OPAQUE):
        return
    seen.add(id(value))
    if not isinstance(value, (*_CONTAINERS, tuple)):
        value = getattr(value, "__dict__", ())
    if isinstance(value, _CONTAINERS):
        yield value
    if len(value) <= MAX_ITEMS:
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from _containers_in(item, seen, depth - 1)


class Observer(Protocol):
    """What `jit` learns about each call of `apply` while it traces."""

    def before_call(self, module: nn.Module, constants: Sequence[Tensor]) -> None:
        """`constants` are the tensors from which the module may compute a cache."""

    def after_call(self, writes: Sequence[Write]) -> None:
        """It is called even if the module raised an error."""


observer = ContextVar[Observer | None]("observer", default=None)


class InferenceCaches:
    """Drops the tensors that a submodule stored in `eval()` mode, once its parameters change.

    Some layers, such as LeViT's attention, compute a table from their parameters at the first call
    in `eval()` mode and keep it. `apply` may get other parameters on every call.
    """

    def __init__(self) -> None:
        # For each submodule: its parameters' names, their fingerprints, and what it assigned.
        self._stored: dict[nn.Module, tuple[list[str], list[Any], list[Write]]] = {}

    def add(
        self, writes: Sequence[Write], params: Mapping[str, Tensor], names: Mapping[int, str]
    ) -> None:
        """Note the writes of a call on `params`. `names` maps a parameter's id to its name."""
        writes = [x for x in writes if x.key is not ALL_ITEMS and not x.is_torchs_own]
        for owner in {x.owner for x in writes if tensors_in(x.new)} - self._stored.keys():
            if own := [names[id(p)] for p in owner.parameters() if id(p) in names]:
                self._stored[owner] = own, [_fingerprint(params[name]) for name in own], []
        for write in writes:
            if write.owner in self._stored:
                _merge(self._stored[write.owner][2], write)

    def drop_stale(self, params: Mapping[str, Tensor]) -> None:
        """Undo the writes that were made with other parameters than these."""
        for owner, (names, fingerprints, writes) in list(self._stored.items()):
            if [_fingerprint(params[name]) for name in names] != fingerprints:
                undo(writes)
                del self._stored[owner]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return InferenceCaches, ()


def _merge(writes: list[Write], new: Write) -> None:
    """Keep one write for each place, so that the values in between can be freed."""
    for i, first in enumerate(writes):
        if first.container is new.container and first.key == new.key:
            writes[i] = Write(new.owner, new.attribute, new.container, new.key, first.old, new.new)
            return
    writes.append(new)


def _fingerprint(x: Tensor) -> tuple[float, ...]:
    """Compiled steps update parameters in place, so compare their values where those are known."""
    if private.is_tracing() or private.transforms() or x.is_meta:
        return id(x), modules.version(x)
    return tuple(torch.stack([x.detach().float().sum(), x.detach().float().norm()]).tolist())
