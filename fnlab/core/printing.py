"""The operator behind `fnlab.debug.print`, which a traced graph keeps as one node."""

import itertools
import re
import string
from collections.abc import Mapping, Sequence
from string.templatelib import Interpolation
from typing import Any

import torch
from torch import Tensor

from fnlab.core import private, tree

_FIELD = re.compile("\0([0-9]+):([^\0]*)\0")


class _Mark(str):
    """Stands for a tensor in the text. It has no quotes, even inside a list or a dict."""

    def __repr__(self) -> str:
        return str(self)


class Formatter(string.Formatter):
    """Formats a message, but leaves a mark for each tensor, and collects those in `tensors`."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def format_part(self, part: str | Interpolation[Any]) -> str:
        """Format one part of a template string."""
        if isinstance(part, str):
            return part
        return self.format_field(self.convert_field(part.value, part.conversion), part.format_spec)

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return value if _has_tensors(value) else super().convert_field(value, conversion)

    def format_field(self, value: Any, format_spec: str) -> str:
        def mark(x: Tensor) -> _Mark:
            self.tensors.append(x)
            return _Mark(f"\0{len(self.tensors) - 1}:{format_spec}\0")

        if _has_tensors(value):
            return str(tree.map_tensors(mark, value))
        return format(value, format_spec)

    def check_unused_args(
        self, used_args: set[int | str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if len(used_args) < len(args) + len(kwargs):
            raise ValueError('each value needs a field in the message, as in print("x is {}", x)')


def _has_tensors(value: Any) -> bool:
    return any(isinstance(x, Tensor) for x in tree.leaves(value))


def emit(text: str, tensors: Sequence[Tensor]) -> None:
    """Print the text with the tensors' values, or record that in the graph that is being traced."""
    # The tracer would run an operator at once if all its tensors were constants, so one is added.
    PRINT([*(x.detach() for x in tensors), torch.empty(0)], text, 0)


def show(tensors: Sequence[Tensor], text: str, vmapped_axes: int) -> None:
    """Print one line for each position along the tensors' first `vmapped_axes` axes."""
    for index in itertools.product(*map(range, tensors[0].shape[:vmapped_axes])):
        line = _fill(text, [x[index] for x in tensors])
        print(f"{list(index)} {line}" if index else line, flush=True)


def _fill(text: str, tensors: Sequence[Tensor]) -> str:
    def value(field: re.Match[str]) -> str:
        x, spec = tensors[int(field[1])], field[2]
        return _format_each(x.tolist(), spec) if spec else format(x)

    return _FIELD.sub(value, text)


def _format_each(values: Any, spec: str) -> str:
    if isinstance(values, list):
        return f"[{', '.join(_format_each(x, spec) for x in values)}]"
    return format(values, spec)


def _vmap_rule(
    info: Any, in_dims: Any, tensors: list[Tensor], text: str, vmapped_axes: int
) -> tuple[None, None]:
    batched = [
        x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, in_dims[0], strict=True)
    ]
    PRINT(batched, text, vmapped_axes + 1)
    return None, None


PRINT = private.define(
    "print(Tensor[] tensors, str text, int vmapped_axes) -> ()", show, lambda *args: None
)
torch.library.register_vmap(PRINT, _vmap_rule)
