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
    said = isinstance(error, RuntimeError) and re.search("memory|bad_alloc", str(error).lower())
    return isinstance(error, MemoryError) or bool(said)
