"""Folders that are built once for a key, checked on every use, and built again if damaged."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import xxhash
from filelock import FileLock

from fnlab.core.cache_cleanup import make_room, size_limit, tidy_if_due
from fnlab.core.cache_layout import CHECKSUM, KEY, LOCK
from fnlab.core.cache_usage import bookkeeping, reserve
from fnlab.core.files import PARTIAL, PRIVATE, cache_dir, require_own


def cached(
    kind: str,
    key: str,
    build: Callable[[Path], None],
    is_outdated: Callable[[Path], bool] = lambda entry: False,
) -> Path:
    """The folder that `build(folder)` filled for this key, built now if absent or damaged.

    Threads and processes that ask together wait for one build. Treat the folder as read-only: its
    files are checked against a checksum on every call. It is not evicted while this process runs.

    Args:
        kind: The name of the cache's subfolder.
        key: Identifies the entry among those of its kind.
        build: Fills an empty folder.
        is_outdated: Says whether an intact entry must be built again all the same.
    """
    limit, entry = size_limit(), _reserved_entry(kind, key)
    with FileLock(entry.with_suffix(LOCK)):
        if entry.exists():
            require_own(entry)
        if is_built := not _is_intact(entry) or is_outdated(entry):
            shutil.rmtree(entry, ignore_errors=True)
            with _unfinished(entry) as folder:
                build(folder)
                (folder / CHECKSUM).write_bytes(checksum(folder))
                folder.rename(entry)
        with suppress(OSError):
            os.utime(entry, ns=(time.time_ns(),) * 2)  # Eviction reads this as the last use.
    if is_built:
        with suppress(OSError), bookkeeping() as records:
            make_room(records, entry, limit)
    return entry


@contextmanager
def scratch_folder(kind: str) -> Iterator[Path]:
    """A temporary folder beside the entries of a kind. It is removed even after a crash."""
    with _unfinished(_reserved_entry(kind, uuid4().hex)) as folder:
        yield folder


def hash_file(path: Path) -> str:
    """A hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def checksum(folder: Path) -> bytes:
    """The name and the hash of every file in a folder."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != CHECKSUM)
    return "".join(f"{hash_file(x)} {x.relative_to(folder).as_posix()}\n" for x in files).encode()


def _reserved_entry(kind: str, key: str) -> Path:
    """An entry's path. From now on, no cleanup touches the entry, its lock or its build."""
    if not KEY.fullmatch(key):  # Cleanup knows fnlab's own files by the form of their names.
        key = xxhash.xxh3_128_hexdigest(key.encode())
    entry = cache_dir(kind) / key
    with suppress(OSError), bookkeeping() as records:  # A full disk can still be read.
        reserve(records, kind, key)
        tidy_if_due(records)
    return entry


@contextmanager
def _unfinished(entry: Path) -> Iterator[Path]:
    folder = entry.with_suffix(PARTIAL)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(PRIVATE)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_intact(entry: Path) -> bool:
    try:
        return (entry / CHECKSUM).read_bytes() == checksum(entry)
    except OSError:
        return False
