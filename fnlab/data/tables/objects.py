"""Tables in JSON: one value a line, or one document that holds all the rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnlab.data.tables.files import format_suffix, open_text

ROW_LISTS = ("data", "rows", "records", "items", "results", "observations")


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its line, or with its position in a document."""
    with open_text(path) as file:
        # Files that were joined by `cat` keep their byte-order marks.
        texts = (text.removeprefix("\ufeff").strip() for text in file)
        lines = ((line, text) for line, text in enumerate(texts, 1) if text)
        if format_suffix(path) == ".json" and not _has_a_value_a_line(path):
            rows: Iterator[tuple[int, Any]] = enumerate(_rows_of(_parse(file.read(), 1)), 1)
        else:
            rows = ((line, _parse(text, line)) for line, text in lines)
        for line, row in rows:
            yield line, row if isinstance(row, dict) else {"value": row}


def _has_a_value_a_line(path: Path) -> bool:
    """Whether the first line is a whole value with more below it, as in JSON Lines."""
    with open_text(path) as file:
        lines = filter(str.strip, file)
        first = next(lines, "")
        try:
            return not first or (any(lines) and _parse(first, 1) is not None)
        except ValueError:
            return False


def _parse(text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {line + error.lineno - 1}: not JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"line {line}: it is nested too deeply") from None


def _rows_of(document: Any) -> list[Any]:
    """The rows of a list, of an object that wraps a list or has a list a column, or of one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    for key in ROW_LISTS:
        if isinstance(rows := document.get(key), list):
            if not (names := document.get("columns")):
                return rows
            if "index" in document:  # As pandas writes a table that is split into its parts.
                names = ["index", *names]
                rows = [[label, *row] for label, row in zip(document["index"], rows, strict=True)]
            return [dict(zip(names, row, strict=True)) for row in rows]
    columns = list(document.values())
    are_lists = all(isinstance(column, list) for column in columns)
    # A list of objects is more likely to be one row's messages than a column.
    if are_lists and not any(isinstance(cell, dict) for column in columns for cell in column[:1]):
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if columns and all(isinstance(column, dict) for column in columns):  # As pandas writes them.
        if all(map(str.isdecimal, document)) and not any(map(str.isdecimal, columns[0])):
            return [{"index": key} | row for key, row in document.items()]
        return [
            {"index": key} | {name: column.get(key) for name, column in document.items()}
            for key in columns[0]
        ]
    return [document]
