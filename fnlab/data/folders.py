"""Listing a folder of data, without hidden files and without the files that runs have written."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from fnlab.core.files import LEDGER, cache_root

SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
# The pictures and tables of a run of release 0.1.0, which has no ledger.
OLD_RESULTS = re.compile(r"backtest\.csv|(loss|sweep|accuracy|filling|forecast|calibration)\.png")
# What else a run writes, relative to its folder.
RUN_FILES = re.compile(
    r"""
    config\.json | summary\.json | metrics\.jsonl
    | checkpoints/[^/]+\.msgpack
    | set_aside_\d+/.+
    | tensorboard/events\..+
    | samples_\d{6,}\.png
    | samples/sample_\d{4,}\.(png|npy)
    """,
    re.VERBOSE,
)
# A generated sample can be saved in any subfolder of a run. A user's picture may have the same
# kind of name, so each sample has this text in its PNG header.
SAMPLE_NAME = re.compile(r"sample_\d{4,}\.(png|npy)")
SAMPLE_MARK = "fnlab sample"


def walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with the sorted names of its files, parents first and in order of name.

    Links are followed, unless they lead back up. fnlab's cache is skipped. In the folder of a run
    or a sweep, the files that it wrote are left out, and the user's own files there are kept.
    """
    cache, runs = cache_root().resolve(), set[Path]()
    above = {folder: set[Path]()}  # For each folder, the real paths of those that lead to it.
    for parent, folders, names in folder.walk(on_error=_raise, follow_symlinks=True):
        real, ancestors = parent.resolve(), above.pop(parent)
        if real in ancestors or (ancestors and real == cache):
            folders.clear()
            continue
        folders[:], names = _visible(folders), _visible(names)
        above |= {parent / name: {*ancestors, real} for name in folders}
        if is_run_folder(parent):
            runs.add(parent)
        for run in runs & {parent, *parent.parents}:
            results = _result_names(parent, is_run=parent == run)
            names = [x for x in names if x not in results and not _is_run_file(parent / x, run)]
        yield parent, names


def list_files(path: Path) -> list[Path]:
    """A file itself, or the files that `walk` finds in a folder, in one order on every system.

    A folder that links lead to more than once is listed once.
    """
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files, visited = dict[tuple[str, ...], Path](), set[Path]()
    for parent, names in walk(path):
        if (real := parent.resolve()) not in visited:
            visited.add(real)
            parts = parent.parts
            files |= {(*parts, name): parent / name for name in names}
    return [file for _, file in sorted(files.items()) if file.is_file()]


def top_files(folder: Path) -> list[Path]:
    """The files that `walk` finds directly in a folder."""
    _, names = next(walk(folder))
    return [folder / name for name in names if (folder / name).is_file()]


def is_run_folder(folder: Path) -> bool:
    """Whether a run or a sweep has written here. A `config.json` alone is not enough."""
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


def _is_run_file(path: Path, run: Path) -> bool:
    """Whether a file in a run's folder is one that every run writes, or a generated sample."""
    if RUN_FILES.fullmatch(path.relative_to(run).as_posix()):
        return True
    if not (SAMPLE_NAME.fullmatch(path.name) and path.with_suffix(".png").is_file()):
        return False
    with path.with_suffix(".png").open("rb") as file:
        return SAMPLE_MARK.encode() in file.read(100)


def _result_names(folder: Path, is_run: bool) -> set[str]:
    """The names of the pictures and tables that fnlab wrote directly in a folder."""
    if (folder / LEDGER).is_file():
        lines = (folder / LEDGER).read_bytes().splitlines()
        return {unquote(line.partition(b" ")[2], errors="surrogateescape") for line in lines}
    if is_run:
        return {path.name for path in folder.iterdir() if OLD_RESULTS.fullmatch(path.name)}
    return set()


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if name[0] != "." and name not in SYSTEM_FOLDERS)


def _raise(error: OSError) -> None:
    raise error
