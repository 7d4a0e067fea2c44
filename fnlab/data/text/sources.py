"""Choosing which files of a folder make a corpus, and how each is read."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fnlab.data.shards import is_documentation, split_of, split_shards
from fnlab.data.tables import format_suffix, is_table, natural_key, open_text
from fnlab.data.tables.files import PARQUET, naming_errors
from fnlab.data.text.files import table_texts
from fnlab.data.text.token_arrays import is_array

JSON_LINES = (".jsonl", ".ndjson")
SCRIPTS = (".py", ".sh", ".ipynb")


class Sources(NamedTuple):
    """The files of a corpus. Those in `tables` are read by rows, and others whole."""

    train: list[Path]
    held_out: list[Path]
    tables: set[Path]


def choose_sources(
    source: Path | None, files: list[Path], field: str | None, legacy: bool
) -> Sources:
    """Choose among the `files` of `source`. `legacy` is as for `load_text`."""
    if source is None:  # The built-in text.
        return Sources([], [], set())
    if source.is_file():
        is_rows = source.suffix.lower() in (*JSON_LINES, ".json") if legacy else is_table(source)
        return Sources(files, [], {source} if is_rows or field else set())
    if legacy:
        texts = [file for file in files if _is_text(file) and b"\0" not in _first_bytes(file)]
        return Sources(texts, [], {file for file in texts if file.suffix.lower() in JSON_LINES})
    data = [file for file in files if not is_documentation(file)]
    tables = {file for file in data if format_suffix(file) in JSON_LINES or _has_rows(file, field)}
    texts = [file for file in files if file in tables or _is_text(file)]
    # A data set may come with the scripts that made it. A folder of code outweighs its data.
    scripts = {file for file in data if file.suffix in SCRIPTS}
    binary = [x for x in data if format_suffix(x) in PARQUET or (is_array(x) and split_of(x.name))]
    if _size({*tables, *binary}) > _size(scripts):
        texts = [file for file in texts if file not in scripts and not is_documentation(file)]
    prose = [file for file in texts if not is_table(file) and not is_documentation(file)]
    if prose:  # Among prose or code, a table that has no field of text is one more document.
        data = [file for file in texts if not is_documentation(file)]
        named = [x for x in data if x not in scripts and split_of(x.relative_to(source))]
        train, held_out = split_shards(source, data) if 2 * len(named) > len(data) else (data, [])
        return Sources(train if held_out or tables else texts, held_out, tables)
    shards = (
        [file for file in data if file in tables]
        or sorted(filter(is_array, data), key=natural_key)
        or list(filter(is_table, data))  # Reading one says which fields it has instead.
        or ([] if data else texts)
    )
    if not shards:
        found = f", but only {name_files(source, data)}" if data else ""
        raise ValueError(f"{source} has no UTF-8 text, tables or token arrays{found}")
    return Sources(*split_shards(source, shards), set(filter(is_table, shards)))


def name_files(folder: Path, files: list[Path]) -> str:
    """Name the first few files, for a message."""
    more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
    return ", ".join(file.relative_to(folder).as_posix() for file in files[:3]) + more


def _size(files: set[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _has_rows(path: Path, field: str | None) -> bool:
    with suppress(ValueError):
        return is_table(path) and bool(next(table_texts(path, field), ""))
    return False


def _is_text(path: Path) -> bool:
    """Whether a file has no NUL near its start, which is git's rule."""
    # An exported model can begin with its tokenizer, which is a long text with no NUL.
    if is_array(path) or path.suffix.lower() == ".msgpack":
        return False
    with suppress(ValueError), naming_errors(path), open_text(path, errors="replace") as file:
        return "\0" not in file.read(8000)
    return False


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8000)
