"""Let a step finish, and be saved, when Ctrl-C or SIGTERM arrives."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn, Self


class Signals:
    """A context that decides when Ctrl-C and SIGTERM reach the process's own handlers.

    A signal that the process ignores, as a background job does Ctrl-C, stays ignored.

    Attributes:
        received: The signals that have arrived.
        defers_first: Whether the first signal waits for `deliver`. Otherwise it acts at once, as a
            second one always does.
        delivered: Whether a signal has been passed on to its handler.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self.defers_first = self.delivered = False
        self._blocked = self._pending = False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @contextmanager
    def blocked(self) -> Iterator[None]:
        """Hold back all signals inside the block. One that was due is delivered afterwards."""
        self._blocked = True
        try:
            yield
        finally:
            self._blocked = False
        if self._pending:
            self.deliver()

    def ignore_further(self) -> None:
        """Hold back all further signals, so that a run that is stopping can return its results."""
        self._blocked = True

    def deliver(self) -> NoReturn:
        """Pass the latest signal on to its handler. If none has arrived, act as on Ctrl-C."""
        number = self.received[-1] if self.received else signal.SIGINT
        self.delivered, self._pending = True, False
        if self.received and callable(handler := self._handlers[number]):
            handler(number, None)
        elif self.received:
            signal.raise_signal(number)
        # The handler has returned, but the work has stopped.
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        for other, handler in self._handlers.items():
            if not callable(handler):  # The default action kills even a process that is stuck.
                signal.signal(other, handler)
        if self.defers_first and len(self.received) == 1:
            return
        if self._blocked:
            self._pending = True
        else:
            self.deliver()
