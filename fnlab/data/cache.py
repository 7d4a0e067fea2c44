"""Helpers for prepared data on disk: cache keys, content hashes, and writing in chunks."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

CHUNK_BYTES = 1 << 24


def fingerprint(files: Iterable[Path], **settings: object) -> str:
    """A cache key that changes with any file or setting, found without reading the files.

    The change time catches an edit that keeps the size and restores the modification time. Settings
    count by their `repr`, so pass a large array as its `digest`.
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


def row_chunks(array: Any) -> Iterator[Any]:
    """Slice an array or tensor into chunks of 16 MiB, so that it is never copied whole."""
    rows = max(1, CHUNK_BYTES // max(1, array[:1].nbytes))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def save_rows(path: Path, count: int, batches: Iterable[np.ndarray]) -> None:
    """Write batches to one `.npy` file. Together they must have `count` rows.

    With plain writes a full disk is an `OSError`. With a writable memory map it would be SIGBUS.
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
