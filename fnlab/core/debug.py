"""Looking at values inside a function that is compiled, vmapped or scanned."""

from string.templatelib import Template
from typing import Any

from fnlab.core import printing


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
        ValueError: If a value is passed that the message has no field for.

    Example:
        >>> import fnlab, torch
        >>> def double(x):
        ...     fnlab.debug.print(t"x is {x:.1f}")
        ...     return 2 * x
        >>> doubled = fnlab.jit(torch.func.vmap(double))(torch.tensor([1.0, 2.0]))
        [0] x is 1.0
        [1] x is 2.0
    """
    formatter = printing.Formatter()
    if isinstance(message, str):
        text = formatter.vformat(message, args, kwargs)
    elif isinstance(message, Template):
        formatter.check_unused_args(set(), args, kwargs)
        text = "".join(map(formatter.format_part, message))
    else:
        text = formatter.vformat("{}", (message, *args), kwargs)
    printing.emit(text, formatter.tensors)
