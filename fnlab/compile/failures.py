"""Explaining an error that a traced program raises, which names no line of the user's code."""

import re
from collections.abc import Callable
from typing import NoReturn

import torch

from fnlab.compile.variant import Variant

_FAILED_INDEX_CHECK = re.compile(r"index out of bounds: .*?(?:< (\d+)|$)", re.MULTILINE)


def raise_explained(
    error: Exception, variant: Variant, run_eagerly: Callable[[], object]
) -> NoReturn:
    """Raise the error that plain PyTorch raises for the same call, which has the user's line.

    Args:
        error: What the program has raised.
        variant: The variant that the program belongs to.
        run_eagerly: Repeats the call with nothing traced.
    """
    explanation = _explain_index(str(error))
    # A second run must not repeat the function's writes, or wait for the other ranks.
    can_repeat = not (variant.mutated or variant.program.has_collectives)
    if can_repeat and not isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        try:
            run_eagerly()
        except Exception as plain_error:
            if explanation:
                plain_error.add_note(explanation)
            raise plain_error from None
    if explanation:
        raise IndexError(f"{explanation} To see the line, set FNLAB_JIT=off.") from None
    raise error


def _explain_index(message: str) -> str | None:
    if not (check := _FAILED_INDEX_CHECK.search(message)):
        return None
    axis = f"an axis of size {check[1]}" if check[1] else "its axis"
    return (
        f"An index is out of range for {axis}. Check the class labels against the number of "
        "classes, and the token ids against the size of the embedding."
    )
