"""What happens when torch is newer than the tested release, or a private API has gone."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

TESTED = (2, 16)
# What using an API raises once it has been removed or renamed, or takes other arguments.
GONE = (AttributeError, ImportError, TypeError)

_reported: list[Exception] = []


class CompileError(Exception):
    """The function is sound, but torch cannot compile it here, so `jit` runs it eagerly."""


@contextmanager
def as_compile_error() -> Iterator[None]:
    """Whatever goes wrong inside is the compiler's failure, and not the user's."""
    try:
        yield
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(str(error).strip().partition("\n")[0] or repr(error)) from error


def is_tested() -> bool:
    """Whether this is the release of torch that fnlab's private calls were written for."""
    major, minor = torch.__version__.split(".")[:2]
    return (int(major), int(minor)) <= TESTED


def report(error: Exception) -> None:
    """Say that a private API has gone, once in a process."""
    if not _reported:
        _reported.append(error)
        warnings.warn(
            f"torch {torch.__version__} lacks something that fnlab uses for speed ({error}), so "
            f"fnlab runs more slowly: upgrade fnlab, or install torch {TESTED[0]}.{TESTED[1]}",
            stacklevel=1,
        )


def was_reported(error: BaseException | None) -> bool:
    """Whether the message about a lost API has already named this very error."""
    return any(repr(error) == repr(earlier) for earlier in _reported)


def or_else[**P, R](fallback: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function that uses a private API, to call `fallback` if that has gone."""

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fn)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return fn(*args, **kwargs)
            except GONE as error:
                report(error)
            return fallback(*args, **kwargs)

        return guarded

    return decorate
