"""Writes pictures and tables into a folder that may hold the user's own files.

Each folder has a ledger, with the name and the digest of every file that fnlab wrote there. Only
such a file is ever replaced. One that the user has made or changed stays, and ours gets another
name.
"""

import itertools
from pathlib import Path
from urllib.parse import quote

import xxhash
lazy from PIL import Image

from fnlab.core.files import LEDGER, atomic_write
from fnlab.loop.console import warn

# Release 0.1.0 kept no ledger. Its pictures are known by their dpi, and its table by its header.
OLD_DPI, OLD_TABLE = 110, b"series,forecaster,mse,mae,mase,crps,"


def is_ours(path: Path) -> bool:
    """Whether fnlab wrote this file, and it has not changed since."""
    ledger = path.with_name(LEDGER)
    if path.is_symlink() or not (path.is_file() and ledger.is_file()):
        return False
    return _entry(path, path.read_bytes()) in ledger.read_bytes().splitlines()


def free_place(path: Path) -> Path:
    """Return the first of `path`, `NAME-2`, `NAME-3`, ... that is absent or is fnlab's own file."""
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    candidates = itertools.chain([path], others)
    place = next(x for x in candidates if not x.exists(follow_symlinks=False) or is_ours(x))
    if place != path:
        warn(f"{path} is not a file that fnlab wrote, so it is kept, and this goes to {place}")
    return place


def write_output(path: Path, content: bytes) -> None:
    """Write a result file without ever replacing one of the user's.

    Args:
        path: Where to write. If a file that fnlab did not write is there, the content goes to
            `NAME-2`, `NAME-3` and so on, with a warning.
        content: The whole file.
    """
    place = free_place(path)
    claim(place, content)  # This comes first, so that a kill leaves no unlisted file.
    with atomic_write(place) as file:
        file.write(content)


def claim(path: Path, content: bytes) -> None:
    """Record that a file with this name and content is fnlab's."""
    with path.with_name(LEDGER).open("ab") as ledger:
        ledger.write(_entry(path, content) + b"\n")


def claim_old_results(folder: Path) -> None:
    """Give a ledger to a run of release 0.1.0, so that a resume replaces the run's own results."""
    if (folder / LEDGER).exists():
        return
    tables = [x for x in folder.glob("backtest.csv") if x.read_bytes().startswith(OLD_TABLE)]
    for path in (*tables, *filter(_is_old_picture, folder.glob("*.png"))):
        claim(path, path.read_bytes())


def _is_old_picture(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            software, dpi = image.info.get("Software", ""), image.info.get("dpi", (0, 0))
    except OSError, Image.DecompressionBombError:
        return False
    return bool(software.startswith("Matplotlib") and round(dpi[0]) == OLD_DPI)


def _entry(path: Path, content: bytes) -> bytes:
    name = quote(path.name, errors="surrogateescape")
    return f"{xxhash.xxh3_128_hexdigest(content)} {name}".encode()
