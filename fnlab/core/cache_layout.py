"""The names of what fnlab keeps in its cache, which tell it from a user's files in the same folder.

A cache has one folder for each kind of entry. There, `KEY/` is an entry, `KEY.partial/` is an entry
that is being built, and `KEY.lock` lets one process build it at a time.
"""

import re
from contextlib import suppress
from pathlib import Path

from fnlab.core.files import PARTIAL, is_own

KEY = re.compile(r"[0-9a-f]{32}")
CHECKSUM = ".checksum"
LOCK = ".lock"
BOOKKEEPING = ".fnlab-usage"  # The folder that records which entries are in use, and the growth.
# Runs need this kind in order to resume, and nothing can rebuild it, so it is never evicted. The
# name explains the error if the cache has been cleared.
GIVEN_DATA = "data-given-in-memory"


def keys_in(folder: Path) -> set[str]:
    """The keys that have an entry, an unfinished entry or a lock in a folder."""
    return {path.stem for path in folder.iterdir() if has_cache_name(path)}


def has_cache_name(path: Path) -> bool:
    """Whether a path is named as an entry, an unfinished entry or a lock is."""
    return path.suffix in ("", PARTIAL, LOCK) and KEY.fullmatch(path.stem) is not None


def is_entry(path: Path) -> bool:
    """Whether a path that is named by a key is an entry, which may be damaged."""
    has_evidence = (path / CHECKSUM).is_file() or path.with_suffix(LOCK).is_file()
    return has_evidence and path.is_dir(follow_symlinks=False)


def holds_entries(folder: Path) -> bool:
    """Whether this user's fnlab, of any release, has built or begun an entry in a folder."""
    with suppress(OSError):
        return is_own(folder) and any(
            (folder / key / CHECKSUM).is_file() or (folder / f"{key}{PARTIAL}").is_dir()
            for key in keys_in(folder)
            if (folder / f"{key}{LOCK}").is_file()
        )
    return False
