"""Numbers inside a step that the members of one compiled sweep may differ in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

Reader = Callable[[str, float], Tensor | float]

_reader = ContextVar[Reader | None]("reader", default=None)


def knob(name: str, value: float) -> Any:
    """`value`, or in a sweep a tensor with no axes that holds each member's own.

    Call it inside the loss. An optimizer's numbers need none, since they are in its state.

    >>> knob("penalty", 0.1)
    0.1
    """
    reader = _reader.get()
    return value if reader is None else reader(name, value)


def are_read() -> bool:
    return _reader.get() is not None


@contextmanager
def reading(reader: Reader) -> Iterator[None]:
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)
