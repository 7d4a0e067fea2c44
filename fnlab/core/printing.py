"""The operator behind `fnlab.debug.print`, which a traced graph keeps as one node."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fnlab.core import private

_FIELD = re.compile("\0([0-9]+):([^\0]*)\0")


class Field:
    """Stands for a tensor while a message is formatted, and leaves a mark in the text."""

    def __init__(self, position: int) -> None:
        self.position = position

    def __format__(self, spec: str) -> str:
        return f"\0{self.position}:{spec}\0"

    def __repr__(self) -> str:
        return format(self)


def count_fields(text: str) -> int:
    """Return how many different tensors have left a mark in the text."""
    return len({position for position, _ in _FIELD.findall(text)})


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
