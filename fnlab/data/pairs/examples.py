"""Pairs as a file spells them, and as arrays of ids."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

PAD = 0  # The id of a cell that lies outside a question or an answer.


class Example(NamedTuple):
    """One pair, as it was read.

    Attributes:
        question: A string, a number, a list or a list of rows.
        answer: The same, or None if the file gives none.
        where: The file and the line, for error messages.
        task: In an ARC file, a hash of the task's demonstrations. Otherwise it is empty.
        is_test: Whether this is one of an ARC task's test pairs.
    """

    question: Any
    answer: Any = None
    where: str = "an example"
    task: str = ""
    is_test: bool = False


@dataclass(frozen=True)
class Pairs:
    """Pairs as ids, padded with 0 to one shape. Index it as you would an array.

    Attributes:
        inputs: The questions, `[n, height, width]`. A sequence has a height of 1.
        targets: The answers, in the same shape. A missing answer is all padding.
        tasks: The number of each pair's ARC task, or else 0, `[n]`.
    """

    inputs: np.ndarray
    targets: np.ndarray
    tasks: np.ndarray

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | np.ndarray) -> Pairs:
        return Pairs(self.inputs[rows], self.targets[rows], self.tasks[rows])

    @property
    def digest(self) -> str:
        """A hash of the ids."""
        hashed = xxhash.xxh3_128()
        for array in (self.inputs, self.targets, self.tasks):
            hashed.update(array.tobytes())
        return hashed.hexdigest()


def trimmed(grid: np.ndarray) -> np.ndarray:
    """A grid of ids without the padding below it and to its right."""
    rows, columns = np.nonzero(grid)
    return grid[: rows.max(initial=0) + 1, : columns.max(initial=0) + 1]


def padded(grids: list[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """Grids of ids in the top left corners of one array, `[n, *shape]`."""
    array = np.full((len(grids), *shape), PAD, np.int16)
    for canvas, grid in zip(array, grids, strict=True):
        canvas[: grid.shape[0], : grid.shape[1]] = grid
    return array
