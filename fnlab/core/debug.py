"""Looking at values inside a function that is compiled, vmapped or scanned."""

from string.templatelib import Template, convert
from typing import Any

from torch import Tensor

from fnlab.core import printing, tree


def print(message: str | Template, /, *args: Any, **kwargs: Any) -> None:
    """Print a message with the values of tensors, each time that this line is reached.

    Under `jit`, Python's own `print` runs only once, and sees tensors that have no values. This one
    prints on every call, in every iteration of a `scan`, and for every member of a `vmap`.

    Args:
        message: A template string, such as `t"loss {loss:.3f}"`, or a string for `str.format`. An
            f-string does not work, because Python fills it in at once.
        *args: The values for the string's fields. They may be tensors, trees or anything else.
        **kwargs: The values for its named fields.

    Raises:
        ValueError: If a tensor is passed that the message has no field for.

    Example:
        >>> import fnlab, torch
        >>> def double(x):
        ...     fnlab.debug.print(t"x is {x:.1f}")
        ...     return 2 * x
        >>> doubled = fnlab.jit(torch.func.vmap(double))(torch.tensor([1.0, 2.0]))
        [0] x is 1.0
        [1] x is 2.0
    """
    tensors: list[Tensor] = []

    def with_fields(value: Any) -> Any:
        def to_field(x: Tensor) -> printing.Field:
            tensors.append(x)
            return printing.Field(len(tensors) - 1)

        return tree.map_tensors(to_field, value)

    args, kwargs = with_fields((args, kwargs))
    if isinstance(message, Template):
        text = "".join(
            part
            if isinstance(part, str)
            else format(convert(with_fields(part.value), part.conversion), part.format_spec)
            for part in message
        )
    elif isinstance(message, str):
        text = message.format(*args, **kwargs)
    else:
        text = str(with_fields(message))
    if printing.count_fields(text) < len(tensors):
        raise ValueError('each tensor needs a field in the message, as in print("x is {}", x)')
    printing.emit(text, tensors)
