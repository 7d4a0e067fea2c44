"""Which cache entries running processes use, so that eviction can leave them alone.

Each process lists its entries in a file of its own, and holds a lock beside it. The operating
system frees that lock however the process ends.
"""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from fnlab.core.cache_layout import BOOKKEEPING, LOCK
from fnlab.core.files import cache_dir

LISTING = ".entries"


class _Reservations:
    """The entries that this process uses in one cache."""

    def __init__(self, folder: Path) -> None:
        self.names = set[str]()
        self.listing = folder / f"{uuid4().hex}{LISTING}"
        self.lock = FileLock(self.listing.with_suffix(LOCK), thread_local=False)
        self.listing.touch()
        self.lock.acquire()

    def add(self, name: str) -> None:
        if name not in self.names:
            with self.listing.open("a", encoding="utf-8") as file:
                file.write(f"{name}\n")
            self.names.add(name)

    def close(self) -> None:
        self.lock.release()
        _remove(self.listing)


_reservations: dict[tuple[int, Path], _Reservations] = {}  # By process id, for the sake of forks.


@contextmanager
def bookkeeping() -> Iterator[Path]:
    """Lock the cache's records against other threads and processes, and give their folder."""
    folder = cache_dir(BOOKKEEPING).absolute()
    with FileLock(folder / f"records{LOCK}", poll_interval=0.002):
        yield folder


def reserve(records: Path, kind: str, key: str) -> None:
    """Keep an entry until this process ends. `records` comes from `bookkeeping`."""
    owner = os.getpid(), records
    if owner in _reservations and not _reservations[owner].listing.exists():
        _reservations.pop(owner).close()  # The cache has been deleted in the meantime.
    if owner not in _reservations:
        _reservations[owner] = _Reservations(records)
    _reservations[owner].add(f"{kind}/{key}")


def reserved(records: Path) -> set[Path]:
    """The entries that running processes use. The lists of all other processes are deleted."""
    entries = set[Path]()
    for listing in records.glob(f"*{LISTING}"):
        try:
            with FileLock(listing.with_suffix(LOCK), timeout=0):
                pass
        except Timeout:
            with suppress(FileNotFoundError):  # The process has just ended.
                entries |= {records.parent / x for x in listing.read_text("utf-8").splitlines()}
        else:
            _remove(listing)
    return entries


def _remove(listing: Path) -> None:
    for path in (listing.with_suffix(LOCK), listing):
        with suppress(OSError):
            path.unlink()


@atexit.register
def _close_reservations() -> None:
    for (process, _), reservations in list(_reservations.items()):
        if process == os.getpid():
            reservations.close()
