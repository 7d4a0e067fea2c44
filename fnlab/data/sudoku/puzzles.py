"""A set of puzzles, with where each came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fnlab.data.cache import digest


@dataclass(frozen=True, eq=False)
class Puzzles:
    """A set of puzzles. Index it with a slice, a mask or row numbers to get a subset.

    Attributes:
        grids: uint8 `[n, 81]`, row by row, with 0 for a blank.
        solutions: Like `grids`, with zeros where a solution is unknown. It is None if none is
            known.
        lines: The line of the file that each puzzle is on, counted from 1.
    """

    grids: np.ndarray
    solutions: np.ndarray | None
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.grids)

    def __getitem__(self, rows: slice | np.ndarray) -> Puzzles:
        solutions = None if self.solutions is None else self.solutions[rows]
        return Puzzles(self.grids[rows], solutions, self.lines[rows])

    @staticmethod
    def join(parts: Sequence[Puzzles]) -> Puzzles:
        """Several sets as one, in order."""
        if len(parts) == 1:
            return parts[0]
        rows = [(x.grids, 0 * x.grids if x.solutions is None else x.solutions) for x in parts]
        grids, solutions = np.concatenate(rows, axis=1)
        lines = np.concatenate([part.lines for part in parts])
        return Puzzles(grids, solutions if solutions.any() else None, lines)

    @cached_property
    def digest(self) -> str:
        """A hash of the grids and solutions, whatever the file's name and format."""
        return digest(self.grids, "" if self.solutions is None else self.solutions)

    def all_solutions(self) -> np.ndarray:
        """Return `solutions`, or raise `ValueError` if any of them is unknown."""
        if self.solutions is None or not self.solutions.all():
            raise ValueError("some puzzles have no solution given; load_puzzles computes them")
        return self.solutions
