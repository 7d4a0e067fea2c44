"""The location of caches, and atomic writes of files."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

import platformdirs

PARTIAL = ".partial"
PARTIAL_WRITES = f".*.{'[0-9a-f]' * 8}{PARTIAL}"  # Matches what a killed `atomic_write` leaves.
# A run lists the pictures and tables that it wrote here, each as its digest and its quoted name.
LEDGER = ".fnlab-files"
PRIVATE = 0o700  # The mode of a folder that only its owner can enter.


def cache_root() -> Path:
    """The cache's folder, which is `$FNLAB_CACHE` or else lies in the user's cache folder."""
    return Path(os.environ.get("FNLAB_CACHE") or platformdirs.user_cache_dir("fnlab"))


def cache_dir(kind: str) -> Path:
    """The private folder for one kind of cache entry, which is made if it is missing.

    Raises:
        ValueError: If another user owns this folder or the cache.
    """
    root = cache_root()
    root.mkdir(PRIVATE, parents=True, exist_ok=True)
    if root.stat().st_uid != 0:  # The administrator's folders, such as /tmp, can be trusted.
        require_own(root.resolve())
    folder = root / kind
    folder.mkdir(PRIVATE, exist_ok=True)
    require_own(folder)
    make_private(folder)
    return folder


def is_own(path: Path) -> bool:
    """Whether this user owns a path and, if it is a link, also its target."""
    return sys.platform == "win32" or path.lstat().st_uid == path.stat().st_uid == os.geteuid()


def require_own(path: Path) -> None:
    """Refuse a part of the cache that another user could have filled."""
    if not is_own(path):
        raise ValueError(
            f"{path} belongs to another user, and the cache holds code that fnlab runs: "
            "set FNLAB_CACHE to a folder of your own"
        )


def make_private(folder: Path) -> None:
    """Close a folder to other users, where the file system has permissions."""
    if folder.stat().st_mode & 0o777 != PRIVATE:
        with suppress(OSError):
            folder.chmod(PRIVATE)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once the block has ended without an error.

    The file is synced before it is renamed. After an error, `path` is left as it was.
    """
    partial = path.with_name(f".{path.name}.{uuid4().hex[:8]}{PARTIAL}")
    if hasattr(os, "posix_fadvise") and path.is_file():
        # Release the old file's page cache, so that the new file can reuse that memory.
        with suppress(OSError), path.open("rb") as old:
            os.posix_fadvise(old.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write text as UTF-8, atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())


def to_json(value: object, indent: int | None = None) -> str:
    """Serialize as strict JSON, in which paths become strings, and NaN and infinity `null`."""
    plain = json.loads(json.dumps(value, default=os.fspath), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent) + "\n"
