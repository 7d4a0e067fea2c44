"""How a question or an answer is written, and how that turns into rows of symbols and back."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

type Rows = list[list[Any]]  # Symbols, with None for padding.

SEPARATORS = (", ", ",", ";", "|", "\t", " ")
MAX_WORDS = 256  # With more distinct words than this, a text is read character by character.
NUMBER = re.compile(r"([0-9]+)")
FORMS = {
    "text": "a string",
    "lines": "a string with a line for each row",
    "list": "a list",
    "lists": "a list of rows",
    "strings": "a list with a string for each row",
}


@dataclass(frozen=True)
class Spelling:
    """The way in which all of a file's questions, or all of its answers, are written.

    Attributes:
        form: A key of `FORMS`.
        separator: What stands between the symbols of a string. If empty, each is one character.
        digits: For strings with numbers of several lengths, the most digits of each number.
            Numbers are padded on the left to these, so that their last digits line up.
    """

    form: Literal["text", "lines", "list", "lists", "strings"]
    separator: str = ""
    digits: tuple[int, ...] = ()

    @classmethod
    def of(cls, values: Sequence[Any]) -> Spelling:
        """Find the spelling of these values."""
        lists = [x for x in map(_as_list, values) if x is not None]
        if 2 * len(lists) > len(values):
            items = [item for x in lists for item in x]
            if items and isinstance(items[0], list):
                return cls("lists")
            are_rows = all(isinstance(x, str) and len(x) > 2 for x in items)
            are_rows = are_rows and all(len(set(map(len, x))) == 1 for x in lists)
            return cls("strings" if are_rows else "list")
        lines = [line for value in values for line in _lines(value)]
        separator = next((x for x in SEPARATORS if _separates(x, lines)), "")
        return cls("lines" if len(lines) > len(values) else "text", separator)

    def with_aligned_numbers(self, values: Sequence[Any]) -> Spelling:
        """Line numbers up, if all values have the same characters between their numbers."""
        if self != Spelling("text"):
            return self
        parts = [NUMBER.split(str(value)) for value in values]
        if len({tuple(x[::2]) for x in parts}) > 1:
            return self
        lengths = [
            set(map(len, numbers)) for numbers in zip(*(x[1::2] for x in parts), strict=True)
        ]
        vary = any(len(x) > 1 for x in lengths)
        return replace(self, digits=tuple(map(max, lengths))) if vary else self

    def read(self, value: Any) -> Rows:
        """The symbols of a value, row by row. A sequence is one row."""
        if self.form in ("text", "lines"):
            is_text = isinstance(value, str | int | float)
            rows: Any = [self._cells(line) for line in _lines(value)] if is_text else None
        else:
            rows = _as_list(value)
            if self.form == "list":
                rows = [rows]
            elif self.form == "strings" and rows:
                rows = [list(row) if isinstance(row, str) else None for row in rows]
        if not (rows and all(isinstance(row, list) and row for row in rows)):
            raise ValueError(f"is {str(value)[:40]!r}, where the others are {FORMS[self.form]}")
        if not self.digits and any(None in row for row in rows):
            raise ValueError("has a cell that is null")
        if len(lengths := set(map(len, rows))) > 1:
            raise ValueError(f"has rows of {min(lengths)} and of {max(lengths)} cells")
        return [list(map(_whole, row)) if float in map(type, row) else row for row in rows]

    def write(self, rows: Rows) -> Any:
        """The value that `read` turns into these rows."""
        if self.form in ("list", "lists"):
            return rows if self.form == "lists" else [x for row in rows for x in row]
        lines = [self.separator.join(map(str, row)) for row in rows]
        if self.form == "strings":
            return lines
        return ("\n" if self.form == "lines" else self.separator).join(lines)

    def _cells(self, line: str) -> list[Any]:
        if self.separator:
            return [cell.strip() for cell in line.split(self.separator.strip() or None)]
        parts = NUMBER.split(line) if self.digits else [line]
        cells: list[Any] = list(parts[0])
        for i, (number, after) in enumerate(zip(parts[1::2], parts[2::2], strict=True)):
            most = self.digits[i] if i < len(self.digits) else 0
            cells += [*[None] * (most - len(number)), *number, *after]
        return cells


def folded(rows: Rows, width: int | Literal["square"]) -> Rows:
    """Cut a sequence into rows of this width. A width of 0, or a grid, changes nothing."""
    if not width or len(rows) > 1:
        return rows
    (cells,) = rows
    step = math.isqrt(len(cells)) if width == "square" else width
    if len(cells) % step or (width == "square" and step**2 != len(cells)):
        shape = "a square" if width == "square" else f"rows of {width}"
        raise ValueError(f"has {len(cells):,} cells, which do not make {shape}")
    return [cells[i : i + step] for i in range(0, len(cells), step)]


def _as_list(value: Any) -> list[Any] | None:
    """A list, also if a table holds it as JSON. Brackets alone are symbols, not a list."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.strip("[], "):
        with suppress(ValueError, RecursionError):  # pandas writes strings in single quotes.
            return json.loads(value if '"' in value else value.replace("'", '"'))
    return value if isinstance(value, list) else None


def _whole(cell: Any) -> Any:
    """1.0 is the symbol 1, since questions often come as floats and answers as integers."""
    if not isinstance(cell, float):
        return cell
    if not math.isfinite(cell):
        raise ValueError(f"has a cell that is {cell}")
    return int(cell) if cell.is_integer() else cell


def _lines(value: Any) -> list[str]:
    return str(value).strip("\r\n").splitlines()


def _separates(separator: str, lines: Sequence[str]) -> bool:
    if 2 * sum(separator in line for line in lines) <= len(lines):
        return False
    words: set[str] = set()
    for line in lines:
        words.update(line.split(separator))
        if "" in words or len(words) > MAX_WORDS:
            return False
    return True
