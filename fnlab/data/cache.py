"""Prepared data on disk: what it was made from, what it holds, and when to make it again."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from fnlab.core.files import PARTIAL, cache_dir

CHECKSUM = ".checksum"
CHUNK_BYTES = 1 << 24


def fingerprint(files: Iterable[Path], **settings: object) -> str:
    """A cache key that changes with any file or setting, found without reading the files.

    The change time catches an edit that keeps the size and restores the modification time.
    Settings count by their `repr`, so pass a large array as its `digest`.
    """
    hasher = xxhash.xxh3_128(ascii(sorted(settings.items())).encode())
    for file in files:
        stat = file.stat()
        stamp = (os.fspath(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        hasher.update(ascii(stamp).encode())
    return hasher.hexdigest()


def digest(*parts: np.ndarray | str) -> str:
    """A hash of content alone, which stays the same when the data is moved or touched."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, str):
            hasher.update(f"{len(part)}:{part}".encode(errors="surrogatepass"))
            continue
        hasher.update(f"{part.dtype.str}{part.shape}".encode())
        for chunk in row_chunks(np.atleast_1d(part)):
            hasher.update(chunk.tobytes())
    return hasher.hexdigest()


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
            (partial / CHECKSUM).write_bytes(_checksum(partial))
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return entry


def row_chunks(array: Any) -> Iterator[Any]:
    """An array or tensor in slices of a few megabytes, so that a mapped one is never all copied."""
    rows = max(1, CHUNK_BYTES // max(1, array[:1].nbytes))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def save_rows(path: Path, count: int, batches: Iterable[np.ndarray]) -> None:
    """Stream batches of `count` rows in all into a `.npy` file.

    Plain writes make a full disk an `OSError`, where a writable memory map dies of SIGBUS.
    """
    written = 0
    with path.open("wb") as file:
        for batch in batches:
            if not written:
                shape = (count, *batch.shape[1:])
                header = {"descr": batch.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(batch.tobytes())
            written += len(batch)
    assert written == count > 0


def _checksum(folder: Path) -> bytes:
    lines = []
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != CHECKSUM:
            with path.open("rb") as file:
                content = hashlib.file_digest(file, xxhash.xxh3_128)
            lines.append(f"{content.hexdigest()} {path.relative_to(folder).as_posix()}\n")
    return "".join(lines).encode()


def _is_intact(entry: Path) -> bool:
    try:
        return (entry / CHECKSUM).read_bytes() == _checksum(entry)
    except OSError:
        return False
