"""A set of puzzles, with where each came from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fnlab.data.cache import digest


@dataclass(frozen=True, eq=False)
class Puzzles:
    """Puzzles in rows. Index with a slice, a mask or row numbers to get some of them."""

    grids: np.ndarray
    """uint8 [n, 81], row by row, with 0 for a blank."""
    solutions: np.ndarray | None
    """Like `grids`, with zeros where a solution is absent. None if all are."""
    lines: np.ndarray
    """The line of the file that each puzzle is on, counted from 1."""

    def __len__(self) -> int:
        return len(self.grids)

    def __getitem__(self, rows: slice | np.ndarray) -> Puzzles:
        solutions = None if self.solutions is None else self.solutions[rows]
        return Puzzles(self.grids[rows], solutions, self.lines[rows])

    @cached_property
    def digest(self) -> str:
        """A hash of the grids and solutions, whatever the file's name and format."""
        return digest(self.grids, "" if self.solutions is None else self.solutions)

    def all_solutions(self) -> np.ndarray:
        """`solutions`, for code that needs every one."""
        if self.solutions is None or not self.solutions.all():
            raise ValueError("some puzzles have no solution given; load_puzzles computes them")
        return self.solutions
