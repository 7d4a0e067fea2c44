"""Data that a caller gives in memory. It is written to a file, so one reader serves both ways."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fnlab.core.cache import cached, checksum
from fnlab.core.files import cache_dir
from fnlab.data.cache import digest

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
    with tempfile.TemporaryDirectory(dir=cache_dir("given")) as folder:
        path = write(data, Path(folder))

        def move(entry: Path) -> None:
            shutil.move(path, entry)

        return cached("given", digest(checksum(Path(folder)).decode()), move) / path.name


@contextmanager
def as_path(data: Any, write: Writer) -> Iterator[Path | None]:
    """The path of `data`. Data in memory is written to a file that lasts for the `with` block."""
    if not is_in_memory(data):
        yield None if data is None else Path(data)
        return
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
