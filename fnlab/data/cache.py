"""Helpers for prepared data on disk: cache keys, content hashes, and writing in chunks."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from fnlab.core.cache import cached, hash_file

CHUNK_BYTES = 1 << 24
# File times advance in ticks of up to 2 seconds, so a file this new can change and keep its times.
TICK_NS = 2 * 10**9
HASHES = "hashes.json"
OUTDATED = "source-changed"  # Marks an entry whose files changed while it was being built.

# What tells that a file is unchanged without reading it: its inode, its size and two times. The
# time of the last change catches an edit that keeps the size and restores the modification time.
type Stamp = tuple[int, int, int, int]


def prepared(
    kind: str, files: Sequence[Path], build: Callable[[Path], None], /, **settings: object
) -> Path:
    """The cache entry that `build(folder)` makes from these files and settings.

    Files count by their paths and content, so touching one builds nothing. Settings count by their
    `repr`, so pass a large array as its `digest`.
    """
    paths = [os.fspath(file.absolute()) for file in files]
    now, stamps, listing = time.time_ns(), _stamps(paths), digest("\0".join(paths))
    hashes = _content_hashes(listing, paths, stamps, now) if files else []

    def build_and_check(folder: Path) -> None:
        build(folder)
        if _stamps(paths) != stamps:  # The entry may not match the content that names it.
            (folder / OUTDATED).touch()

    key = digest(ascii(sorted(settings.items())), listing, "\0".join(hashes))
    return cached(kind, key, build_and_check, lambda entry: (entry / OUTDATED).exists())


def _stamps(paths: list[str]) -> list[Stamp]:
    return [(x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(os.stat, paths)]


def _content_hashes(key: str, paths: list[str], stamps: list[Stamp], now: int) -> list[str]:
    """Each file's hash. The hashes are cached, and a file is read only if its stamp is new."""
    known: dict[str, str] = {}
    entry = cached("file_hashes", key, lambda folder: None)
    with suppress(FileNotFoundError):
        known = json.loads((entry / HASHES).read_bytes())
    hashes, settled = list[str](), dict[str, str]()
    for index, (inode, size, modified, changed) in enumerate(stamps):
        name = f"{index} {inode} {size} {modified} {changed}"
        content = known.get(name) or _hash_if_readable(Path(paths[index]))
        hashes.append(content or name)
        if content and abs(now - modified) >= TICK_NS and abs(now - changed) >= TICK_NS:
            settled[name] = content

    def write(folder: Path) -> None:
        (folder / HASHES).write_text(json.dumps(settled))

    if settled != known:
        cached("file_hashes", key, write, is_outdated=lambda entry: True)
    return hashes


def _hash_if_readable(path: Path) -> str | None:
    """A pipe can be read only once, and an unreadable file is for its reader to report."""
    with suppress(OSError):
        return hash_file(path) if path.is_file() else None
    return None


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
