"""torch's switch for deterministic kernels, which all threads share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from fnlab.core import settings
from fnlab.core.private import compat

_options: Any = torch.utils.deterministic


class _Deterministic:
    """The first thread to enter turns determinism on, and the last to leave puts it back."""

    def __init__(self) -> None:
        self.depth = 0  # How many contexts are open, in all threads.
        self.before = (False, False, True)

    def __enter__(self) -> None:
        with settings.lock:
            if not self.depth:
                self.before = enabled, warn_only, _ = _get()
                _set(enabled=True, warn_only=warn_only or not enabled, fill_memory=False)
            self.depth += 1

    def __exit__(self, *error: object) -> None:
        with settings.lock:
            self.depth -= 1
            if not self.depth:
                _set(*self.before)


_deterministic = _Deterministic()


def deterministic() -> _Deterministic:
    """Return a context in which torch uses its deterministic kernels.

    An operator that has no such kernel warns, unless the user has asked torch for an error.
    """
    return _deterministic


@contextmanager
def exactly(enabled: bool) -> Iterator[None]:
    """Turn determinism off, or on without `warn_only`. This blocks other threads, so be brief."""
    with settings.lock:
        before = _get()
        _set(enabled, warn_only=False, fill_memory=False)
        try:
            yield
        finally:
            _set(*before)


def _get() -> tuple[bool, bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        _options.fill_uninitialized_memory,
    )


def _set(enabled: bool, warn_only: bool, fill_memory: bool) -> None:
    _switch(enabled, warn_only=warn_only)
    _options.fill_uninitialized_memory = fill_memory


@compat.or_else(torch.use_deterministic_algorithms)
def _switch(mode: bool, *, warn_only: bool = False) -> None:
    """Do what `torch.use_deterministic_algorithms` does, without its slow import of Inductor."""
    torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)
