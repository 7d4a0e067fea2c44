"""Guards: checks that the Python values which a traced function closes over have not changed.

A trace holds the values that the function read: numbers, a module's `training` flag, and which
tensor each variable refers to. Before tracing, `Snapshot` records the values that can be reached
from the function. A variant is used only while they are the same.
"""

import collections
import dis
import functools
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fnlab.compile.module_state import ModuleCalls
from fnlab.compile.signature import tensor_metadata
from fnlab.core import attributes, tree
from fnlab.core.private import modules
from fnlab.core.private.compat import CompileError
from fnlab.core.user_code import is_users_file

# Guards are checked on every call, so large data is left out.
MAX_CONTAINER_LENGTH = 1_000
MAX_ARRAY_BYTES = 2**16
MAX_OBJECTS = 50_000

_SCALARS = (bool, int, float, complex, str, bytes, types.NoneType, np.generic)
_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_MISSING = sentinel("_MISSING")


class _Slot(NamedTuple):
    """A variable, an attribute or an item, with the value that it had before the trace."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], None] | None
    value: Any
    module_attribute: tuple[nn.Module, str] | None = None  # The module, and the attribute's name.

    def current(self) -> Any:
        try:
            return self.read()
        except LookupError, ValueError:  # The item or the variable has been deleted.
            return _MISSING


class Guards:
    """The values that one trace depends on.

    Args:
        slots: Where the values are.
        closed_over: The tensors that the trace reads. Of any other, only the metadata matters.
    """

    def __init__(self, slots: Sequence[_Slot] = (), closed_over: Iterable[Tensor] = ()) -> None:
        self.slots = slots
        self.readers = [slot.read for slot in slots]
        self.values = [slot.value for slot in slots]
        self.tensors_read = {id(x) for x in closed_over}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Guards, ()  # In the trace cache, the `cache_key` stands for the values.

    def changed(self) -> str | None:
        """Name a value that is no longer what it was when the function was traced, if any."""
        with suppress(LookupError, ValueError):  # The common case, with no Python loop.
            if all(map(operator.is_, map(operator.call, self.readers), self.values, strict=True)):
                return None
        return next((slot.name for slot in self.slots if not self._holds(slot)), None)

    def _holds(self, slot: _Slot) -> bool:
        if slot.module_attribute:
            module, name = slot.module_attribute
            if name in attributes.assigned_in_forward.get(module, ()):  # A cache or an output.
                return True
        old, new = slot.value, slot.current()
        if isinstance(old, Tensor) and isinstance(new, Tensor) and id(old) not in self.tensors_read:
            return tensor_metadata(old) == tensor_metadata(new)
        return _is_same(old, new)


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new) or not isinstance(old, _SCALARS):
        return False
    return repr(old) == repr(new) if isinstance(old, float) else bool(old == new)


class Snapshot:
    """The values that can be reached from a function, taken just before it is traced.

    The search follows closures, containers and modules. In the user's own code it also follows the
    globals, and those attributes of other objects that the code mentions by name.
    """

    def __init__(self, fn: Callable[..., Any] | None) -> None:
        self.slots: list[_Slot] = []
        self.generators: list[tuple[Any, bytes]] = []  # Each with its pickled state.
        self.names = {"__call__", "__wrapped__", "forward"}  # The names that the code mentions.
        self.pending: collections.deque[Any] = collections.deque()
        known = 0
        while known < len(self.names):  # A new name may lead further from an object already seen.
            known = len(self.names)
            self._search(fn)

    def guards(self, closed_over: Sequence[Tensor], calls: ModuleCalls) -> Guards:
        """Return the guards of the trace that has just been made.

        A value that the function itself has changed, such as a count of calls, gets no guard.

        Args:
            closed_over: The tensors that the trace reads.
            calls: Its calls of modules, as through `apply`.

        Raises:
            CompileError: If the function keeps state in Python from one call to the next.
        """
        tensors_read = {id(x) for x in closed_over}
        for slot in self._assigned_tensors():
            old_tensors = tree.split_tensors(slot.value)[0]
            if isinstance(slot.value, _SCALARS) or any(id(x) in tensors_read for x in old_tensors):
                raise CompileError(
                    f"the function assigns a tensor to {slot.name}, which outlives the call. "
                    "Return the new value, or write it in place with copy_"
                )
        if any(pickle.dumps(generator) != state for generator, state in self.generators):
            raise CompileError(
                "the function draws from a Python or numpy generator that it closes over. Draw "
                "from a key with fnlab.random, or pass the numbers in as a tensor"
            )
        slots = [slot for slot in self.slots if _is_same(slot.value, slot.current())]
        found = {slot.module_attribute for slot in slots}
        slots += (
            _module_slot(module, name)
            for module, name, _ in calls.attributes_read()
            if (module, name) not in found
        )
        if calls.modules:
            hook_ids = modules.hook_watcher(calls.modules)
            slots.append(_Slot("a module's set of hooks", hook_ids, None, hook_ids()))
        return Guards(slots, closed_over)

    @contextmanager
    def restored_on_error(self) -> Iterator[None]:
        """Undo a failed trace's draws and its assignments of fake tensors, for an eager run."""
        try:
            yield
        except BaseException:
            self._restore()
            raise

    def _restore(self) -> None:
        for slot in self._assigned_tensors():
            if slot.write:
                slot.write(slot.value)
        for generator, state in self.generators:
            if pickle.dumps(generator) != state:
                generator.__setstate__(pickle.loads(state).__getstate__())

    def _assigned_tensors(self) -> list[_Slot]:
        changed = (slot for slot in self.slots if slot.current() is not slot.value)
        return [slot for slot in changed if tree.split_tensors(slot.current())[0]]

    def _search(self, fn: Callable[..., Any] | None) -> None:
        self.slots, self.generators, self.pending = [], [], collections.deque([fn])
        seen: dict[int, Any] = {}  # Keeping the objects alive keeps their ids unique.
        while self.pending and len(seen) < MAX_OBJECTS:
            value = self.pending.popleft()
            if id(value) not in seen and not isinstance(value, (*_SCALARS, Tensor)):
                seen[id(value)] = value
                self._visit(value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self.pending += getattr(value, "__func__", None), value.__self__
        elif isinstance(value, functools.partial):
            self.pending += value.func, value.args, value.keywords
        elif isinstance(value, property):
            self.pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self.pending.append(value.__func__)
        elif isinstance(value, frozendict):
            self.pending.append(tuple(value.values()))
        elif isinstance(value, dict | list | tuple):
            if len(value) <= MAX_CONTAINER_LENGTH:
                self._visit_container(value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= MAX_ARRAY_BYTES:
                self._record("an array", value.tobytes)
        elif isinstance(value, np.random.Generator):
            self.pending.append(value.bit_generator)
        elif isinstance(value, _GENERATORS):
            if not isinstance(value, random.SystemRandom):  # That one has no state.
                self.generators.append((value, pickle.dumps(value)))
        elif not _is_from_library(value):
            self._visit_attributes(value)

    def _visit_function(self, fn: types.FunctionType) -> None:
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        slots = [_cell_slot(name, cell) for name, cell in cells.items()]
        if not is_users_file(fn.__code__.co_filename):
            # A wrapper such as `vmap` or `make_step` matters only for the functions that it wraps.
            self.pending += (
                x.value for x in slots if callable(x.value) or isinstance(x.value, tuple)
            )
            return
        global_names, mentioned = _names_in(fn.__code__)
        self.names |= mentioned
        self.slots += slots
        self.pending += *(slot.value for slot in slots), fn.__defaults__, fn.__kwdefaults__
        self._record_items(fn.__globals__, global_names)

    def _visit_container(self, container: Any) -> None:
        if isinstance(container, tuple):
            self.pending += container
            return
        self._record("the length of a dict or a list", container.__len__)
        if isinstance(container, list):
            for i in range(len(container)):
                read = functools.partial(container.__getitem__, i)
                self._record(
                    f"item {i} of a list", read, functools.partial(container.__setitem__, i)
                )
        elif self.names.isdisjoint(container):
            self._record_items(container, list(container))
        else:  # The code picks keys by name, so other numbers in the dict are free to change.
            items = list(container.items())
            keys = [key for key, x in items if key in self.names or not isinstance(x, _SCALARS)]
            self._record_items(container, keys)

    def _visit_attributes(self, owner: Any) -> None:
        table = getattr(owner, "__dict__", {})
        names = self.names.intersection(table)
        if isinstance(owner, nn.Module):
            # torch's own code, which is not searched, reads these.
            names.update(name for name in list(table) if not name.startswith("_"))
            slots = [_module_slot(owner, name) for name in names.union(_MODULE_TABLES)]
            self.slots += slots
            self.pending += (slot.value for slot in slots)
        else:
            self._record_items(table, names)
        for cls in type(owner).__mro__:
            for name in self.names.intersection(vars(cls)):
                # A default that the instance may override later, or an entry of `__slots__`.
                if isinstance(vars(cls)[name], (*_SCALARS, types.MemberDescriptorType)):
                    self._record(repr(name), functools.partial(getattr, owner, name, _MISSING))
        self.pending += owner.__bases__ if isinstance(owner, type) else [type(owner)]

    def _record_items(self, mapping: Mapping[Any, Any], keys: Iterable[Any]) -> None:
        for key in keys:
            if key in mapping:
                is_writable = isinstance(mapping, dict)  # A class's attributes are not.
                write = functools.partial(operator.setitem, mapping, key) if is_writable else None
                self._record(repr(key), functools.partial(mapping.get, key, _MISSING), write)

    def _record(
        self, name: str, read: Callable[[], Any], write: Callable[[Any], None] | None = None
    ) -> None:
        value = read()
        self.slots.append(_Slot(name, read, write, value))
        self.pending.append(value)


def _module_slot(module: nn.Module, name: str) -> _Slot:
    read = functools.partial(vars(module).get, name, _MISSING)
    write = functools.partial(operator.setitem, vars(module), name)
    return _Slot(f"{type(module).__name__}.{name}", read, write, read(), (module, name))


def _cell_slot(name: str, cell: types.CellType) -> _Slot:
    read = functools.partial(getattr, cell, "cell_contents")
    slot = _Slot(repr(name), read, functools.partial(setattr, cell, "cell_contents"), _MISSING)
    return slot._replace(value=slot.current())


def _is_from_library(value: Any) -> bool:
    """Whether the value is a Python module or a class that the user did not write."""
    if isinstance(value, type):
        value = sys.modules.get(value.__module__)
    if not isinstance(value, types.ModuleType) or value.__name__ == "__main__":
        return False
    file = vars(value).get("__file__")
    return file is None or not is_users_file(file)


@functools.cache
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that some code uses, and all the names and strings that it mentions."""
    instructions = dis.get_instructions(code)
    global_names = {x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    mentioned = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_globals, inner_mentioned = _names_in(inner)
            global_names |= inner_globals
            mentioned |= inner_mentioned
    return frozenset(global_names), frozenset(mentioned)
