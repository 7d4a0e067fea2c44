"""Keeping the cache under its size limit, private, and free of what killed processes leave.

Every function that takes `records` runs under the lock of `cache_usage.bookkeeping`.
"""

import math
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fnlab.core import cache_layout as layout
from fnlab.core.cache_usage import reserved
from fnlab.core.files import PARTIAL, make_private

DEFAULT_LIMIT_GB = 20
# Eviction frees this share of the limit, and runs again once as much has been added. So few builds
# pay for a scan, and data that alone exceeds the limit is not prepared anew on every run.
HEADROOM = 0.1
TIDY_EVERY_SECONDS = 3600
BLOCK_BYTES = 4096  # The least that a file or a folder takes on a usual disk.


def size_limit() -> float:
    """The cache's limit in bytes, which `$FNLAB_CACHE_GB` can change."""
    value = os.environ.get("FNLAB_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(value) >= 0:
            return float(value) * 1e9
    raise ValueError(f"FNLAB_CACHE_GB must be a number of gigabytes or inf, got {value!r}")


def make_room(records: Path, new_entry: Path, limit: float) -> None:
    """Count a new entry, and evict the least recently used ones if the cache may be too large."""
    if new_entry.parent.name == layout.GIVEN_DATA:
        return
    record, growth = records / "growth", math.inf
    with suppress(FileNotFoundError, ValueError):
        last_limit, last_growth = map(float, record.read_text().split())
        if last_limit == limit:
            growth = last_growth + _size(new_entry)
    if growth >= HEADROOM * limit:
        _evict(records, (1 - HEADROOM) * limit)
        growth = 0
    record.write_text(f"{limit} {growth}")


def tidy_if_due(records: Path) -> None:
    """Delete unfinished entries and unused locks, and close earlier releases' folders to others."""
    record = records / "tidied"
    if record.exists() and abs(time.time() - record.stat().st_mtime) < TIDY_EVERY_SECONDS:
        return
    record.touch()
    root, in_use = records.parent, reserved(records)
    folders = _cache_folders(root, in_use)
    for folder in folders:
        make_private(folder)
    for entry in _paths_of_keys(folders):
        if entry not in in_use:
            _remove_leftovers(entry)
    # A folder that also holds other files, or that is meant for all users, keeps its permissions.
    others = set(root.iterdir()) - {records, *folders}
    if not root.stat().st_mode & stat.S_ISVTX and all(map(_holds_only_leftovers, others)):
        make_private(root)


def _evict(records: Path, target: float) -> None:
    in_use = reserved(records)
    folders = [x for x in _cache_folders(records.parent, in_use) if x.name != layout.GIVEN_DATA]
    entries = []
    for entry in _paths_of_keys(folders):
        with suppress(OSError):  # Another process may be replacing it.
            if layout.is_entry(entry):
                entries.append((entry.stat().st_mtime_ns, _size(entry), entry))
    total = sum(size for _, size, _ in entries)
    for _, size, entry in sorted(entries):
        if total > target and entry not in in_use:
            shutil.rmtree(entry, ignore_errors=True)
            _remove_leftovers(entry)
            total -= size


def _cache_folders(root: Path, in_use: set[Path]) -> list[Path]:
    known = {entry.parent for entry in in_use}
    return [x for x in root.iterdir() if x in known or layout.holds_entries(x)]


def _paths_of_keys(folders: list[Path]) -> Iterator[Path]:
    return (folder / key for folder in folders for key in layout.keys_in(folder))


def _remove_leftovers(entry: Path) -> None:
    shutil.rmtree(entry.with_suffix(PARTIAL), ignore_errors=True)
    if not entry.exists():
        with suppress(OSError):
            entry.with_suffix(layout.LOCK).unlink()


def _holds_only_leftovers(folder: Path) -> bool:
    with suppress(OSError):
        return all(map(layout.has_cache_name, folder.iterdir()))
    return False


def _size(entry: Path) -> int:
    return sum(max(path.lstat().st_size, BLOCK_BYTES) for path in (entry, *entry.rglob("*")))
