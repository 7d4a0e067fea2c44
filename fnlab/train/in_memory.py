"""Data that a caller gives in memory. It is written to a file, so one reader serves both ways."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fnlab.core.cache import cached, checksum, scratch_folder
from fnlab.core.cache_layout import GIVEN_DATA
from fnlab.data.cache import digest
from fnlab.train.values import checked_path

type Writer = Callable[[Any, Path], Path]  # As `System.write_data`.

LONGEST_PATH = 1000  # A longer string is the data itself, as is one with a line break.
NAME = "the given data"


def is_in_memory(data: object) -> bool:
    """Whether `data` is the data itself, and neither a path nor `None`."""
    if isinstance(data, str):
        return "\n" in data or len(data) > LONGEST_PATH
    return not (data is None or isinstance(data, os.PathLike))


def cached_file(data: object, write: Writer) -> Path:
    """Write `data` to the cache, named by its content, so a run can be resumed and scored later."""
    _refuse_paths(data)
    with scratch_folder(GIVEN_DATA) as folder:
        path = write(data, folder)

        def move(entry: Path) -> None:
            shutil.move(path, entry)

        return cached(GIVEN_DATA, digest(checksum(folder).decode()), move) / path.name


@contextmanager
def as_path(data: Any, write: Writer) -> Iterator[Path | None]:
    """The path of `data`. Data in memory is written to a file that lasts for the `with` block."""
    if not is_in_memory(data):
        yield None if data is None else Path(checked_path("the data", data))
        return
    _refuse_paths(data)
    with tempfile.TemporaryDirectory() as folder:
        path = write(data, Path(folder))
        with without_path_in_errors(path):
            yield path


@contextmanager
def without_path_in_errors(path: Path) -> Iterator[None]:
    """Keep a file that the caller never saw out of the messages about bad input."""
    try:
        yield
    except ValueError as error:
        if str(path) in str(error):
            error.args = (str(error).replace(str(path), NAME),)
        raise


def _refuse_paths(data: object) -> None:
    """A list of files would otherwise be learned as documents that hold the files' names."""
    if not isinstance(data, list | tuple | set) or not data:
        return
    # `os.path.isfile` answers False where a long document is no valid name of a file.
    if all(isinstance(x, str | os.PathLike) and os.path.isfile(x) for x in data):  # noqa: PTH113
        raise ValueError(
            "the data is a list of files: give one path, which may be a folder that holds them"
        )
