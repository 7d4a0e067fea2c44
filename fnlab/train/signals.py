"""Let a step finish, and be saved, when Ctrl-C or SIGTERM arrives."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives a list that holds the signal once it has come, and passes it on after the block.

    A second signal acts at once. One that the process ignores, as a background job does Ctrl-C,
    stays ignored.
    """
    received: list[int] = []
    main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    before = {
        number: old
        for number, old in handlers.items()
        if main and old not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # The handler has returned, but the work has stopped.
