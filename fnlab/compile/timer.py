"""Measuring how long `jit` spends tracing and compiling."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_running = ContextVar[tuple["CompileTimer", ...]]("running_compile_timers", default=())


@dataclass
class CompileTimer:
    """Adds up the time that `jit` spends tracing and compiling in this thread, while running."""

    seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count the compilations inside this context. Several timers may run at once."""
        with _running.set((*_running.get(), self)):
            yield


@contextmanager
def timed_compilation() -> Iterator[None]:
    """Add the time spent inside this context to every running timer."""
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds = time.perf_counter() - start
        for timer in _running.get():
            timer.seconds += seconds
