"""What happens when torch is newer than the tested release, or lacks a private API."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

TESTED_VERSION = (2, 16)
# The errors from using an API that has been removed or renamed, or that takes other arguments.
MISSING_API_ERRORS = (AttributeError, ImportError, TypeError)

_reported: list[Exception] = []


class CompileError(Exception):
    """The function is valid, but torch cannot compile it here, so `jit` runs it eagerly."""


class BuildError(CompileError):
    """The function was traced, but its kernels cannot be built, as without a C++ compiler."""


@contextmanager
def as_compile_error(kind: type[CompileError] = CompileError) -> Iterator[None]:
    """Turn any error inside this context into a `CompileError`, since it is not the user's."""
    try:
        yield
    except CompileError:
        raise
    except Exception as error:
        raise kind(str(error).strip().partition("\n")[0] or repr(error)) from error


def is_tested() -> bool:
    """Whether torch is no newer than the release that fnlab's private calls were written for."""
    major, minor = torch.__version__.split(".")[:2]
    return (int(major), int(minor)) <= TESTED_VERSION


def report(error: Exception) -> None:
    """Warn that a private API is missing. Only the first call in a process warns."""
    if not _reported:
        _reported.append(error)
        major, minor = TESTED_VERSION
        warnings.warn(
            f"torch {torch.__version__} lacks something that fnlab uses for speed ({error}), so "
            f"fnlab runs more slowly: upgrade fnlab, or install torch {major}.{minor}",
            stacklevel=1,
        )


def was_reported(error: BaseException | None) -> bool:
    """Whether the warning about a missing API has already named this error."""
    return any(repr(error) == repr(earlier) for earlier in _reported)


def or_else[**P, R](fallback: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function that uses a private API, to call `fallback` if the API is missing."""

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fn)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return fn(*args, **kwargs)
            except MISSING_API_ERRORS as error:
                report(error)
            return fallback(*args, **kwargs)

        return guarded

    return decorate
