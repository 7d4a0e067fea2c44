"""Numbers inside a step that may differ between the members of one compiled sweep."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

Reader = Callable[[str, float], Tensor | float]

_reader = ContextVar[Reader | None]("reader", default=None)


def knob(name: str, value: float) -> Any:
    """Mark a number in a loss as one that a vmapped sweep can vary between its members.

    Call it inside the loss. An optimizer's hyperparameters need no knob, since they are tensors in
    its state.

    Args:
        name: The name that identifies the number in all members.
        value: This member's value.

    Returns:
        `value`, or in a sweep a scalar tensor that holds each member's own value.

    Example:
        >>> knob("penalty", 0.1)
        0.1
    """
    reader = _reader.get()
    return value if reader is None else reader(name, value)


def are_read() -> bool:
    """Whether the caller is inside `reading`."""
    return _reader.get() is not None


@contextmanager
def reading(reader: Reader) -> Iterator[None]:
    """Inside the block, `knob(name, value)` returns `reader(name, value)`."""
    with _reader.set(reader):
        yield
