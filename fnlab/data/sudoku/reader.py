"""Reading puzzle files. A grid is known by its form, so columns may have any names or order."""

import os
import re
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from fnlab.data.sudoku.puzzles import Puzzles
from fnlab.data.sudoku.rules import describe_violation, repeats

MAX_BYTES = 1 << 31
MAX_LINES = 10_000_000
MAX_LINE = 10_000  # Characters.

EXPECTED = "expected 81 cells in one piece, with 0 or . for a blank"
CELLS = "0123456789."
VALUES = bytes.maketrans(CELLS.encode(), bytes([*range(10), 0]))
GRID = re.compile(r"[0-9.]{81}")
SEPARATORS = str.maketrans(dict.fromkeys(",;:|=\"'\ufeff", " "))
COMMENT = re.compile(r'[\s"\ufeff]*(//|#(?!\d{1,9}[\s",;:]))')  # But `#12` numbers a puzzle.
ROUNDED = re.compile(r"\d[\d.,]{0,20}[eE]\+[4-8]\d\b")
AS_NUMBER = re.compile(r"\d{1,3}(\.\d{3}){21,}|\d{81}\.0+")
GROUPED = re.compile(r"(\d{3}[,\s']){20}")


def read_puzzles(path: str | os.PathLike[str]) -> Puzzles:
    """Read a file's puzzles, with any solutions that it gives. Nothing is solved.

    Args:
        path: UTF-8 text with one puzzle on each line: 81 cells in a row, with `0` or `.` for a
            blank. A second, full grid on the line is the solution, and other columns are ignored.

    Returns:
        The puzzles in the file's order, including any duplicates.

    Raises:
        ValueError: If a puzzle is damaged, or its clues clash. The message names the line.

    Example:
        >>> read_puzzles("puzzles.txt").grids.shape  # doctest: +SKIP
        (20000, 81)
    """
    path = checked_file(path)
    cells, answers, numbers, answered = bytearray(), bytearray(), array("q"), array("q")
    for number, line in _lines(path):
        try:
            found = _parse(line, above_puzzles=not numbers)
        except ValueError as error:
            raise line_error(path, number, str(error)) from None
        if len(found) == 2:
            answers += found[1]
            answered.append(len(numbers))
        if found:
            cells += found[0]
            numbers.append(number)
    if not numbers:
        raise ValueError(f"{path} has no puzzles; {EXPECTED}")

    grids, lines = np.frombuffer(cells, np.uint8).reshape(-1, 81), np.array(numbers)
    for row in np.flatnonzero(repeats(grids).any(1)):
        raise line_error(
            path, lines[row], f"the puzzle {describe_violation(grids[row], grids[row])}"
        )
    if not answered:
        return Puzzles(grids, None, lines)
    solutions = np.zeros_like(grids)
    solutions[answered] = np.frombuffer(answers, np.uint8).reshape(-1, 81)
    for row in np.flatnonzero(grids.all(1) & ~solutions.any(1)):
        raise line_error(path, lines[row], "there is a solution, but its puzzle is missing")
    return Puzzles(grids, solutions, lines)


def holds_puzzles(path: str | os.PathLike[str]) -> bool:
    """Tell a file of puzzles from a file of text.

    Args:
        path: Any path. It need not exist.

    Returns:
        Whether it is a file in which most of the first lines that have a digit have a grid.

    Example:
        >>> holds_puzzles(__file__)
        False
    """
    if not Path(path).is_file():
        return False
    with Path(path).open(encoding="utf-8", errors="replace") as file:
        lines = [line for line in file.read(MAX_LINE).splitlines() if re.search(r"\d", line)]
    return 2 * sum(bool(GRID.search(line)) for line in lines) > len(lines)


def checked_file(path: str | os.PathLike[str]) -> Path:
    """The path, if there is a file at it that is small enough to read."""
    path = Path(path)
    if path.is_dir() or not path.exists():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise ValueError(f"{path} {cause}; expected a file of puzzles")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB; use a part of it")
    return path


def line_error(path: Path, line: int, cause: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {cause}")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not comments, with their numbers."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if "\0" in line:
                raise line_error(path, number, "not UTF-8 text (it has a NUL); save it as UTF-8")
            if len(line.rstrip("\n")) > MAX_LINE:
                cause = f"over the limit of {MAX_LINE:,} characters; expected one puzzle a line"
                raise line_error(path, number, cause)
            if number > MAX_LINES:
                raise ValueError(f"{path} is over the limit of {MAX_LINES:,} lines; use a part")
            if not COMMENT.match(line):
                yield number, line


def _parse(line: str, *, above_puzzles: bool) -> list[bytes]:
    """A line's puzzle and then its solution, as far as it has them."""
    if "+" in line and (number := ROUNDED.search(line)):
        raise ValueError(
            f"{number[0]} is a grid that a spreadsheet rounded; import the original as text"
        )
    grids, fields = [], line.translate(SEPARATORS).split()
    if len(fields) > 20 and GROUPED.search(line):
        raise ValueError(f"a grid is cut into groups of three digits; {EXPECTED}")
    for field in fields:
        if len(field) > 40:  # More than half of a grid.
            if GRID.fullmatch(field):
                grids.append(field.encode().translate(VALUES))
            else:
                _refuse_damaged(field)
    # A title may have a date in it. Further down, a line with digits is a row that lost its grid.
    if not grids and sum(map(line.count, CELLS)) > 40 * above_puzzles and re.search(r"\d", line):
        raise ValueError(f"no puzzle in {line.strip()[:40]!r}; {EXPECTED}, or # before a comment")
    if len(grids) > 2:
        raise ValueError(
            f"{len(grids)} grids; expected one puzzle a line, and perhaps its solution"
        )
    if len(grids) == 2:
        if 0 in grids[1]:
            grids.reverse()
        if 0 in grids[1]:
            raise ValueError("both grids have blanks; expected a puzzle and its full solution")
    return grids


def _refuse_damaged(field: str) -> None:
    """Raise if a long field was meant as a grid. A hash or an address has many other letters."""
    if AS_NUMBER.fullmatch(field):
        raise ValueError("a spreadsheet formatted a grid as a number; import the original as text")
    foreign_chars = set(field).difference(CELLS)
    if not foreign_chars:
        lost_zeros = len(field) < 81 and field.isdigit() and field[0] != "0"
        hint = " (a spreadsheet may have dropped leading zeros)" if lost_zeros else ""
        raise ValueError(f"a grid has {len(field)} cells{hint}; {EXPECTED}")
    if len(field) > 70 and len(foreign_chars) <= 3 and sum(map(str.isdigit, field)) >= 9:
        cell = min(map(field.index, foreign_chars))
        raise ValueError(f"a grid has {field[cell]!r} in cell {cell + 1}; {EXPECTED}")
