"""Other references that a module keeps to its own parameters and buffers.

`functional_call` swaps only registered attributes. A parameter in a plain list, in a closure or
behind a stored view would keep its first value and get no gradient.
"""

import gc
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
        for x in _reachable_tensors(module):
            if name := names.get(id(x)) or names.get(id(modules.base(x))):
                self._found.append((x, name, tensors[name]))

    def __bool__(self) -> bool:
        return bool(self._found)

    @contextmanager
    def redirected(self, tensors: Mapping[str, Tensor | None], mode: Keyed) -> Iterator[None]:
        """Inside, a torch function that is given an alias gets the tensor from `tensors`."""
        redirected = []
        for alias, name, own in self._found:
            given = tensors[name]
            if given is not None and given is not own and id(alias) not in mode.replaced:
                mode.replace(alias, given if alias is own else _same_view(alias, own, given))
                redirected.append(id(alias))
        try:
            yield
        finally:
            for alias_id in redirected:
                del mode.replaced[alias_id]


def _same_view(view: Tensor, base: Tensor, other: Tensor) -> Tensor:
    """The elements of `other` at the positions that `view` shows of `base`."""
    by_memory_order = sorted(range(base.ndim), key=lambda axis: -base.stride()[axis])
    offset = view.storage_offset() - base.storage_offset()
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
