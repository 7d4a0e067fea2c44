"""The one walk over a folder of data. It leaves out hidden files, and what runs have written."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from fnlab.core.files import cache_dir

CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
# A run records its pictures and tables here, each on a line as its digest and its quoted name.
LEDGER = ".fnlab-files"
# Those of a run of release 0.1.0, which has no ledger.
OLD_RESULTS = re.compile(
    r"backtest\.csv|(loss|sweep|accuracy|filling|forecast|calibration|samples_\d{6,})\.png"
)
# What else a run writes, relative to its folder.
RUN_FILES = re.compile(
    r"""
    config\.json | summary\.json | metrics\.jsonl
    | checkpoints/[^/]+\.msgpack
    | set_aside_\d+/.+
    | tensorboard/events\..+
    | samples/sample_\d{4,}\.(png|npy)
    """,
    re.VERBOSE,
)


def walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with the sorted names of its files, parents first and in the order of names.

    Links are followed, unless they lead back up. The folders of runs and sweeps are skipped, and
    so is fnlab's cache. If `folder` is itself a run's, only the files that the run wrote are.
    """
    is_run = is_run_folder(folder)
    results = _results(folder) if is_run else set()
    for parent, names in _walk(folder, (), cache_dir("").resolve()):
        if is_run:
            place = parent.relative_to(folder)
            paths = {(place / name).as_posix(): name for name in names}
            names = [paths[x] for x in paths if x not in results and not RUN_FILES.fullmatch(x)]
        yield parent, names


def list_files(folder: Path) -> list[Path]:
    """The files that `walk` finds, in the same order on every system.

    A folder that links lead to more than once is listed once.
    """
    files: list[Path] = []
    visited = set[Path]()
    for parent, names in walk(folder):
        if (real := parent.resolve()) not in visited:
            visited.add(real)
            files += (parent / name for name in names)
    return sorted(filter(Path.is_file, files), key=lambda file: file.parts)


def top_files(folder: Path) -> list[Path]:
    """The files that `walk` finds directly in a folder."""
    _, names = next(walk(folder))
    return [folder / name for name in names if (folder / name).is_file()]


def is_run_folder(folder: Path) -> bool:
    """Whether a run or a sweep has written here. A `config.json` alone does not show that."""
    config = folder / "config.json"
    if not config.is_file():
        return False
    # A run that is only just starting has its lock, and nothing else yet.
    if any((folder / name).exists() for name in (".lock", "metrics.jsonl", "checkpoints")):
        return True
    try:
        return isinstance(json.loads(config.read_bytes())["sweep"], dict)
    except OSError, ValueError, KeyError, TypeError, RecursionError:
        return False


def _results(run: Path) -> set[str]:
    """The names of a run's pictures and tables. A user's own `loss.png` is not among them."""
    if not (run / LEDGER).is_file():
        return {path.name for path in run.iterdir() if OLD_RESULTS.fullmatch(path.name)}
    lines = (run / LEDGER).read_bytes().splitlines()
    return {unquote(line.partition(b" ")[2], errors="surrogateescape") for line in lines}


def _walk(folder: Path, above: tuple[Path, ...], cache: Path) -> Iterator[tuple[Path, list[str]]]:
    if (real := folder.resolve()) in above or (above and real == cache):
        return
    with os.scandir(folder) as scan:
        entries = sorted((entry.name, entry.is_dir()) for entry in scan if _is_visible(entry.name))
    yield folder, [name for name, is_dir in entries if not is_dir]
    for name, is_dir in entries:
        if is_dir and not is_run_folder(folder / name):
            yield from _walk(folder / name, (*above, real), cache)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in CLUTTER
