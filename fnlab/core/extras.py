"""Optional dependencies, imported when a feature first needs them."""

import importlib
import re
from types import ModuleType


def require(extra: str) -> ModuleType:
    """Import the package of one of fnlab's extras, or say how to install it."""
    try:
        return importlib.import_module(extra)
    except ModuleNotFoundError as error:
        raise ValueError(f"this needs the {extra} package: pip install {extra}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocators have no common exception."""
    phrases = "(out of|not enough|allocate) memory|bad_alloc|alloc_failed"
    said = isinstance(error, RuntimeError) and re.search(phrases, str(error).lower())
    return isinstance(error, MemoryError) or bool(said)
