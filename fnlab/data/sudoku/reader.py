"""Reading files of puzzles: one puzzle on a line or in a table's row, or nine lines to a puzzle."""

import os
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from fnlab.data.arrays import load_arrays
from fnlab.data.shards import data_files
from fnlab.data.sudoku.puzzles import Puzzles
from fnlab.data.sudoku.rules import describe_violation, repeats
from fnlab.data.sudoku.spelling import (
    BETWEEN_CELLS,
    COMMENT,
    EXPECTED,
    GRID,
    MARKS,
    parse_grids,
    parse_row,
    to_values,
)
from fnlab.data.tables import format_suffix, is_table, open_text, read_rows
from fnlab.data.tables.files import CSV, naming_errors

MAX_LINE = 10_000  # Characters.
SAMPLED_LINES = 100
# Runs of cells that no prose has, as in a smaller or larger Sudoku, an ARC task or a maze.
OTHER_CELLS = re.compile(
    r"[\d._*]{16,}|(?:[\d.][ ,]){6,}|^(?:[0-4.] ?){4}$|[\dA-G.]{256}|#[#SGEo*. ]{5,}#"
)
TITLE = re.compile(r"[^0-9.]*(?:[0-9.][^0-9.]*){,40}")  # At most 40 digits and dots.
ONLY_SUDOKU = (
    "puzzles other than 9x9 Sudoku need their answers, in the columns question and answer; to "
    "learn data as plain text, put it in a .txt file and give --task text"
)


def read_puzzles(path: str | os.PathLike[str]) -> Puzzles:
    """Read puzzles, with any solutions that are given. Nothing is solved.

    Args:
        path: A text file, a table, or a folder of them. A puzzle is 81 cells on a line, or nine
            lines of nine. A full grid beside it is its solution, and other columns are ignored.

    Returns:
        The puzzles in the file's order, including any duplicates.

    Raises:
        ValueError: If a puzzle is damaged, or its clues clash. The message names the line.

    Example:
        >>> read_puzzles("puzzles.txt").grids.shape  # doctest: +SKIP
        (20000, 81)
    """
    return Puzzles.join([_read_file(file) for file in puzzle_files(path)])


def holds_puzzles(path: str | os.PathLike[str]) -> bool:
    """Tell puzzles from text.

    Args:
        path: Any path. It need not exist.

    Returns:
        Whether over a third of its first lines hold grids, of 9x9 Sudoku or of any other puzzle.

    Example:
        >>> holds_puzzles(__file__)
        False
    """
    lines: list[str] = []
    with suppress(ValueError):  # The reader of text reports what cannot be read.
        for file in puzzle_files(path)[:SAMPLED_LINES]:
            with suppress(ValueError):
                lines += (line for _, line in islice(_lines(file), SAMPLED_LINES))
    others = [line for line in lines if not _has_cells(line)]
    worded = sum(any(map(str.isalnum, line)) and not COMMENT.match(line) for line in others)
    return 2 * (len(lines) - len(others)) > worded  # Each puzzle may have a title.


def puzzle_files(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the files in a folder without its README, licence and scripts."""
    if not (files := [x for x in data_files(Path(path)) if x.suffix != ".py"]):
        raise ValueError(f"{path} has no files of puzzles")
    return files


def line_error(path: Path, line: int, cause: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {cause}")


def _has_cells(line: str) -> bool:
    cells = BETWEEN_CELLS.sub("", line)
    is_grid_or_row = len(cells) in (9, 81, 162) and len(set(cells) - set("0123456789")) <= 1
    is_mostly_cells = 2 * sum(map(len, OTHER_CELLS.findall(line))) > len(line)
    has_form = is_grid_or_row or is_mostly_cells or GRID.search(line) or parse_row(line)
    return bool(has_form and re.search(r"[\d#]", line))


def _read_file(path: Path) -> Puzzles:
    cells, answers, numbers = bytearray(), bytearray(), array("q")
    for number, found in _entries(path):
        cells += found[0]
        answers += found[1] if len(found) == 2 else bytes(81)
        numbers.append(number)
    if not numbers:
        raise ValueError(f"{path} has no puzzles: {EXPECTED}; {ONLY_SUDOKU}")
    grids, solutions = (np.frombuffer(x, np.uint8).reshape(-1, 81) for x in (cells, answers))
    for row in np.flatnonzero(repeats(grids).any(1)):
        cause = f"the puzzle {describe_violation(grids[row], grids[row])}"
        raise line_error(path, numbers[row], cause)
    if not solutions.any():
        return Puzzles(grids, None, np.array(numbers))
    for row in np.flatnonzero(grids.all(1) & ~solutions.any(1)):
        raise line_error(path, numbers[row], "there is a solution, but its puzzle is missing")
    return Puzzles(grids, solutions, np.array(numbers))


def _entries(path: Path) -> Iterator[tuple[int, list[bytes]]]:
    """Each puzzle's first line, with its grid and perhaps its solution."""
    latest: list[bytes] = []  # Held back, since its solution may follow it.
    start, takes_titles = 0, True
    rows, rows_start, marks = list[str](), 0, set(MARKS) - {"-", "*"}
    for number, line in _lines(path):
        try:
            if len(line) > MAX_LINE:
                raise ValueError(f"over the limit of {MAX_LINE:,} characters; {EXPECTED}")
            if COMMENT.match(line):
                continue
            found = parse_grids(line)
            row = "" if found else parse_row(line)
            has_digit = found or re.search(r"\d", line)
            # Nine dashes are a rule, unless other rows have shown that a dash is a blank.
            if row and (has_digit or marks.issuperset(row)):
                rows_start = rows_start if rows else number
                rows.append(row)
                marks.update(row)
            elif rows and has_digit:
                raise ValueError(f"expected row {len(rows) + 1} of the grid on line {rows_start}")
            # Among one-line puzzles, a line with digits is a row that lost its grid.
            elif has_digit and not found and not (takes_titles and TITLE.fullmatch(line)):
                cause = f"no puzzle in {line.strip()[:40]!r}"
                raise ValueError(f"{cause}: {EXPECTED}, or # before a comment")
        except ValueError as error:
            cause = str(error) if latest else f"{error}; {ONLY_SUDOKU}"
            raise line_error(path, number, cause) from None
        if found:
            takes_titles = False
        elif len(rows) == 9:
            found, number, rows, takes_titles = [to_values("".join(rows))], rows_start, [], True
            if len(latest) == 1 and 0 in latest[0] and 0 not in found[0]:
                latest, found = latest + found, []
        if found:
            if latest:
                yield start, latest
            start, latest = number, found
    if rows:
        raise line_error(path, rows_start, f"the last grid has {len(rows)} of its 9 rows")
    if latest:
        yield start, latest


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a text file or the rows of a table, with their numbers."""
    if path.suffix.lower() == ".npy":
        grids = load_arrays(path)
        if grids.shape[1:] not in ((81,), (9, 9)):
            raise ValueError(f"{path}: expected [n, 81] or [n, 9, 9], got {grids.shape}")
        if grids.dtype.kind in "iu" and grids.max(initial=0) > 9:
            raise ValueError(f"{path}: cells must be 1 to 9, or 0 for a blank, got {grids.max()}")
        yield from enumerate((_cell_text(grid.tolist()) for grid in grids), 1)
    elif is_table(path) and format_suffix(path) not in CSV:
        for number, row in read_rows(path, header=False):
            yield number, ",".join(map(_cell_text, row.values()))
    else:
        with naming_errors(path), open_text(path, errors="replace") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
                if "\0" in line:
                    raise ValueError(f"line {number}: not UTF-8 text, nor named as a table")
                yield number, line.rstrip("\n")


def _cell_text(cell: object) -> str:
    """A table's cell as text. Nested lists of digits become one run, as a grid is written."""
    if isinstance(cell, list):
        return "".join(map(_cell_text, cell))
    if isinstance(cell, dict):
        return f" {' '.join(map(_cell_text, cell.values()))} "
    return "" if cell is None else str(cell).replace("\n", "")
