"""Caption files: `metadata.jsonl`, `metadata.csv` and the text beside an image."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

# In order of preference, spelled without case, spaces or punctuation.
FILE_COLUMNS = ("filename", "imagefilename", "filepath", "imagepath", "file", "path", "image")
TEXT_COLUMNS = ("text", "caption", "captions", "prompt", "description", "label", "class")
NO_COLUMNS = "expected the columns file_name and text (or caption, prompt, description, label)"

type Rows = Iterator[tuple[int, dict[str, Any]]]  # Each row with its line number.


def read_text(path: Path) -> str:
    """A file's text, with any line ending as a newline."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def read_metadata(path: Path) -> Iterator[tuple[int, str, str]]:
    """The line number, file name and caption of each entry. A list of captions gives one each."""
    for line, row in (_csv_rows if path.suffix.lower() == ".csv" else _jsonl_rows)(path):
        if not (columns := _columns(row)):
            raise ValueError(f"{path}, line {line}: {NO_COLUMNS}")
        name, text = (row[column] for column in columns)
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"{path}, line {line}: no file name under {columns[0]!r}")
        for caption in text if isinstance(text, list) and text else [text]:
            if not isinstance(caption, str) or not caption.strip():
                raise ValueError(f"{path}, line {line}: {name} has no caption")
            yield line, name.strip().replace("\\", "/"), caption


def _columns(names: Iterable[str]) -> tuple[str, str] | None:
    spelled = {re.sub(r"[\W_]", "", name).lower(): name for name in names}
    files = [spelled[name] for name in FILE_COLUMNS if name in spelled]
    texts = [spelled[name] for name in TEXT_COLUMNS if name in spelled]
    return (files[0], texts[0]) if files and texts else None


def _jsonl_rows(path: Path) -> Rows:
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        if not text.lstrip().startswith("{"):
            raise ValueError(f"{path}, line {line}: expected one JSON object a line")
        try:
            row = json.loads(text, parse_int=str, parse_float=str)  # A label 7 is the caption "7".
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {line}: not JSON ({error.msg})") from None
        except RecursionError:
            raise ValueError(f"{path}, line {line}: it is nested too deeply") from None
        yield line, row


def _header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The first line that names both columns, and its separator. A title above it is skipped."""
    for index, text in enumerate(lines):
        for separator in ",;\t|":
            if _columns(text.split(separator)):
                return index, separator
    raise ValueError(f"{path} has no header: {NO_COLUMNS}")


def _csv_rows(path: Path) -> Rows:
    lines = read_text(path).split("\n")
    top, separator = _header(path, lines)
    line = top + 1
    try:
        body = (f"{text.rstrip(' ')}\n" for text in lines[top:])
        # Strict, or an unclosed quote would swallow the rows after it.
        reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
        header = next(reader)
        while not header[-1].strip():  # An unnamed column would hide a caption's unquoted end.
            header.pop()
        line += 1
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                raise csv.Error(f"more cells than columns; quote a caption with {separator!r}")
            if "".join(cells).strip():
                yield line, dict(zip(header, cells + [""] * len(header), strict=False))
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}") from None
