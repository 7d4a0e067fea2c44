"""Folders that are built once for a key, checked on every use, and built again if damaged."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

import xxhash
from filelock import FileLock

from fnlab.core.files import PARTIAL, cache_dir

CHECKSUM = ".checksum"


def cached(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build(folder)` filled for this key, built now if absent or damaged.

    Processes that ask together wait for one build. Treat the folder as read-only: its files are
    checked against a checksum on every call.
    """
    entry = cache_dir(kind) / key
    partial = entry.with_name(key + PARTIAL)
    with FileLock(entry.with_name(f"{key}.lock")):
        if _is_intact(entry):
            return entry
        for stale in (entry, partial):
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        try:
            build(partial)
            (partial / CHECKSUM).write_bytes(checksum(partial))
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return entry


def checksum(folder: Path) -> bytes:
    """The name and the hash of every file in a folder."""
    lines = []
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != CHECKSUM:
            with path.open("rb") as file:
                content = hashlib.file_digest(file, xxhash.xxh3_128)
            lines.append(f"{content.hexdigest()} {path.relative_to(folder).as_posix()}\n")
    return "".join(lines).encode()


def _is_intact(entry: Path) -> bool:
    try:
        return (entry / CHECKSUM).read_bytes() == checksum(entry)
    except OSError:
        return False
