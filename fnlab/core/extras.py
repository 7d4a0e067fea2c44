"""Optional dependencies, imported when a feature first needs them."""

import importlib
from types import ModuleType


def require(extra: str) -> ModuleType:
    """Import the package of one of fnlab's extras, or say how to install it."""
    try:
        return importlib.import_module(extra)
    except ModuleNotFoundError as error:
        raise ValueError(f"this needs the {extra} package: pip install {extra}") from error
