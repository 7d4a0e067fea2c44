"""Holding puzzles out, so that no held-out solution is also trained on."""

import numpy as np
import xxhash

from fnlab.data.batching import in_order
from fnlab.data.sudoku.puzzles import Puzzles
from fnlab.data.sudoku.rules import CHUNK

HELD_OUT = 1000


def split(puzzles: Puzzles) -> tuple[Puzzles, Puzzles]:
    """Puzzles to train on, and 1,000 to validate on, or a tenth if that is fewer.

    Puzzles whose solutions are equal up to renaming the digits stay on one side. A hash of the
    solution picks the side and orders the held-out ones, so their first few are a fair sample.
    """
    _, groups, sizes = np.unique(
        _hashes(puzzles.all_solutions()), return_inverse=True, return_counts=True
    )
    if len(sizes) < 2:
        raise ValueError(
            "holding puzzles out takes at least 2 whose solutions differ by more than the digits'"
            f" names, but there is {len(sizes)} among the {len(puzzles):,} given"
        )
    room = max(min(HELD_OUT, len(puzzles) // 10), int(sizes.min()))
    held = np.zeros(len(sizes), bool)
    for group, size in enumerate(sizes.tolist()):
        if size <= room:
            held[group] = True
            room -= size
    rows = np.flatnonzero(held[groups])
    return puzzles[~held[groups]], puzzles[rows[np.argsort(groups[rows], kind="stable")]]


def _hashes(solutions: np.ndarray) -> np.ndarray:
    """A hash of each solution, with each digit renamed to its place in the first row."""
    hashes = np.empty(len(solutions), np.uint64)
    for rows in in_order(len(solutions), CHUNK):
        places = np.argsort(solutions[rows, :9]).astype(np.uint8)
        renamed = np.take_along_axis(places, solutions[rows] - 1, axis=1)
        hashes[rows] = [xxhash.xxh3_64_intdigest(grid.tobytes()) for grid in renamed]
    return hashes
