"""Puzzles for training: each has exactly one solution, which is found once and cached."""

import os
from pathlib import Path

import numpy as np

from fnlab.data.batching import in_order
from fnlab.data.cache import prepared
from fnlab.data.sudoku.generator import generate
from fnlab.data.sudoku.puzzles import Puzzles
from fnlab.data.sudoku.reader import line_error, puzzle_files, read_puzzles
from fnlab.data.sudoku.rules import CHUNK, breaks_rules, describe_violation
from fnlab.data.sudoku.solver import MAX_GUESSES, UNSETTLED, solve

VERSION = 2  # Raise it when the same source would give other arrays.
BUILT_IN = {"count": 2000, "fewest_clues": 28, "most_clues": 45, "seed": 0}
ARRAYS = ("grids", "solutions", "lines")
ERRORS_BY_SOLUTION_COUNT = {
    0: "the puzzle has no solution",
    2: "the puzzle has more than one solution",
    UNSETTLED: f"the puzzle is still unsettled after the limit of {MAX_GUESSES:,} guesses",
}


def load_puzzles(path: str | os.PathLike[str] | list[Path] | None = None) -> Puzzles:
    """Read puzzles and solve them, or load the result from the cache.

    Args:
        path: What `read_puzzles` takes, or a list of files. None gives 2,000 generated puzzles,
            with 28 to 45 clues each.

    Returns:
        The puzzles in the file's order, with all of their solutions.

    Raises:
        ValueError: If a line is damaged, a puzzle has no solution or several, or a given solution
            is wrong. The message names the line.

    Example:
        >>> load_puzzles().solutions.shape
        (2000, 81)
    """
    files = [] if path is None else path if isinstance(path, list) else puzzle_files(path)

    def build(folder: Path) -> None:
        puzzles = Puzzles.join([*map(_read_and_solve, files)]) if files else generate(**BUILT_IN)
        for name in ARRAYS:
            np.save(folder / f"{name}.npy", getattr(puzzles, name))

    folder = prepared("sudoku", files, build, version=VERSION, built_in=None if files else BUILT_IN)
    return Puzzles(*(np.load(folder / f"{name}.npy") for name in ARRAYS))


def _read_and_solve(path: Path) -> Puzzles:
    puzzles = read_puzzles(path)
    grids, lines = puzzles.grids, puzzles.lines
    solutions = np.zeros_like(grids) if puzzles.solutions is None else puzzles.solutions
    for rows in in_order(len(grids), CHUNK):
        given = rows[solutions[rows].any(1)]
        for row in given[breaks_rules(grids[given], solutions[given])]:
            raise line_error(
                path, lines[row], f"the solution {describe_violation(grids[row], solutions[row])}"
            )
        solutions[rows], counts = solve(grids[rows])
        for row in np.flatnonzero(counts != 1):
            raise line_error(path, lines[rows[row]], ERRORS_BY_SOLUTION_COUNT[counts[row]])
    return Puzzles(grids, solutions, lines)
