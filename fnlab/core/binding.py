"""Binding a module to other tensors and attributes for the length of a call."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fnlab.core import keyed, scope
from fnlab.core.attributes import ABSENT
from fnlab.core.private import modules

Tensors = dict[str, Any]  # By name. A buffer may be None.
Attributes = Mapping[nn.Module, Mapping[str, Any]]

_active = ContextVar[tuple[tuple["Binding", Attributes], ...]]("active_bindings", default=())
_registry_lock = threading.Lock()
_submodule_locks = WeakKeyDictionary[nn.Module, Any]()
_module_locks = WeakKeyDictionary[nn.Module, list[Any]]()


@contextmanager
def locked(*roots: nn.Module) -> Iterator[None]:
    """Keep other threads from binding these modules, or any that shares a submodule with them."""
    with _registry_lock:
        for module in roots:
            if module not in _module_locks:
                new = threading.RLock()
                locks = {
                    _submodule_locks.setdefault(submodule, new) for submodule in module.modules()
                }
                _module_locks[module] = list(locks)
        needed = {lock for module in roots for lock in _module_locks[module]}
    with ExitStack() as stack:
        for lock in sorted(needed, key=id):  # One order for all threads, which prevents deadlock.
            stack.enter_context(lock)
        yield


class Binding:
    """`functional_call` with one name for each tensor, even a tied or reused one."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._caller = module, _Caller(module)
        names = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
        self.buffer_names = {name for name, _ in module.named_buffers()}
        # Each attribute that holds a tensor is listed once. If `functional_call` swapped one twice,
        # it would not restore the original.
        self._places: dict[str, str] = {}
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        for prefix, submodule in self._caller.named_modules():
            for members in (submodule.named_parameters, submodule.named_buffers):
                for attribute, x in members(recurse=False, remove_duplicate=False):
                    self._places[f"{prefix}.{attribute}"] = names[id(x)]
                    self._owners[names[id(x)]] = submodule, attribute
        self._snapshots = WeakKeyDictionary[keyed.Keyed, dict[str, tuple[Any, int, Tensor]]]()

    def __call__(self, tensors: Tensors, attributes: Attributes, fn: Callable[[], Any]) -> Any:
        """Run `fn` while the module holds `tensors` and `attributes`.

        If the module assigns another tensor to one of the names, `tensors` is updated with it.
        """
        placed = {place: tensors[name] for place, name in self._places.items() if name in tensors}
        active = (*_active.get(), (self, attributes))
        with locked(self.module), _with_attributes(attributes), _active.set(active):
            output = torch.func.functional_call(self._caller, placed, fn, tie_weights=False)
        names = self._places
        tensors |= {names[at]: x for at, x in placed.items() if x is not tensors[names[at]]}
        return output

    def owner_of(self, name: str) -> nn.Module:
        """The submodule that has the parameter or buffer of this name."""
        return self._owners[name][0]

    def snapshot(self, mode: keyed.Keyed) -> Tensors:
        """The tensors that the module holds now. Buffers are copied, as they may change later."""
        tensors = {name: getattr(*owner) for name, owner in self._owners.items()}
        # A model's checkpoints share one copy of each buffer that has not changed between them.
        snapshots = self._snapshots.setdefault(mode, {})
        for name in self.buffer_names:
            if (x := mode.current(tensors[name])) is not None:
                source, version, _ = snapshots.get(name, (None, 0, None))
                if source is not x or version != modules.version(x):
                    snapshots[name] = x, modules.version(x), x.clone()
                tensors[name] = snapshots[name][2]
        return tensors

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return Binding, (self.module,)


class _Caller(nn.Module):
    """Lets `functional_call` run any function, and not only the module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def __call__(self, fn: Callable[[], Any]) -> Any:
        return fn()  # As `forward`, it would also run the hooks that are set for all modules.


@contextmanager
def _with_attributes(attributes: Attributes) -> Iterator[None]:
    before = [
        (vars(submodule), name, vars(submodule).get(name, ABSENT))
        for submodule, values in attributes.items()
        for name in values
    ]
    for submodule, values in attributes.items():
        vars(submodule).update(values)
    try:
        yield
    finally:
        for table, name, value in before:
            if value is ABSENT:
                table.pop(name, None)
            else:
                table[name] = value


def replayer(
    mode: keyed.Keyed, extra: Binding | None = None
) -> Callable[[Callable[[], Any], Tensors], Any]:
    """Capture the active scopes and bound modules, so that a function can be recomputed later.

    Returns:
        `replay(fn, tensors)`, which calls `fn` with everything as it is now, and with `extra`
        holding `tensors`. Changes that this call makes to buffers are discarded.
    """
    bound = list(_active.get())
    if extra:
        bound.append((extra, {x: {"training": x.training} for x in extra.module.modules()}))
    snapshots = [(binding, binding.snapshot(mode), attributes) for binding, attributes in bound]

    def replay(fn: Callable[[], Any], own: Tensors) -> Any:
        for binding, tensors, attributes in reversed(snapshots):
            buffers = (name for name in binding.buffer_names if tensors[name] is not None)
            copies = {name: tensors[name].clone() for name in buffers}
            fn = partial(
                binding, tensors | copies | (own if binding is extra else {}), attributes, fn
            )
        return fn()

    return scope.replaying(replay)


def is_any_bound() -> bool:
    """Whether the caller runs inside a module that holds other tensors than its own."""
    return bool(_active.get())


def in_user_code() -> bool:
    """Whether the caller is inside `apply`, a step's loss or one of fnlab's gradients."""
    return keyed.innermost() is not None or ForwardCalls.current.get() is not None


class ForwardCalls:
    """The calls of `apply` within one gradient computation.

    The backward pass binds each module again as the forward pass did, because a hook or a
    hand-written checkpoint may read the module's weights there.
    """

    current = ContextVar["ForwardCalls | None"]("calls", default=None)

    def __init__(self) -> None:
        self.latest: dict[Binding, tuple[Tensors, Attributes]] = {}
        self.had_dropout = False

    def during_backward[T](self, fn: Callable[[], T]) -> T:
        """Run the backward pass `fn` with every module bound as in its latest call."""
        if not self.latest:
            return fn()
        for binding, (tensors, attributes) in self.latest.items():
            fn = partial(binding, tensors, attributes, fn)
        # The locks belong to this thread, so the backward pass must run on it.
        with (
            locked(*(binding.module for binding in self.latest)),
            torch.autograd.set_multithreading_enabled(False),
            keyed.keyed(None, dropout="refused" if self.had_dropout else "off"),
        ):
            return fn()
