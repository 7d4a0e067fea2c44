"""Optional dependencies, imported when a feature first needs them."""

import importlib
import re
from types import ModuleType

# The first major version that does not work. tokenizers 1 has no trainers and another interface.
TOO_NEW = {"tokenizers": 1}


def require(extra: str) -> ModuleType:
    """Import the package of one of fnlab's extras, or say how to install it."""
    limit = TOO_NEW.get(extra)
    command = f'pip install "{extra}<{limit}"' if limit else f"pip install {extra}"
    try:
        module = importlib.import_module(extra)
    except ModuleNotFoundError as error:
        raise ValueError(f"this needs the {extra} package: {command}") from error
    if limit and int(module.__version__.partition(".")[0]) >= limit:
        raise ValueError(f"this does not work with {extra} {module.__version__}: {command}")
    return module


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error is a failed allocation. torch's allocators share no exception type."""
    phrases = "(out of|not enough|allocate) memory|bad_alloc|alloc_failed"
    said = isinstance(error, RuntimeError) and re.search(phrases, str(error).lower())
    return isinstance(error, MemoryError) or bool(said)
