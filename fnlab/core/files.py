"""The location of caches, and atomic writes of files."""

import json
import os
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


def cache_dir(kind: str) -> Path:
    """The folder for one kind of rebuildable file, under `$FNLAB_CACHE` or the user's cache."""
    folder = Path(os.environ.get("FNLAB_CACHE") or platformdirs.user_cache_dir("fnlab")) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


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
