"""Holding puzzles out, so that no held-out solution is also trained on."""

import numpy as np
import xxhash
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from fnlab.data.batching import in_order
from fnlab.data.sudoku.puzzles import Puzzles
from fnlab.data.sudoku.rules import CHUNK
from fnlab.data.sudoku.symmetries import invariant

HELD_OUT = 1000


def split(
    puzzles: Puzzles, val: Puzzles | None = None, *, by_content: bool = True
) -> tuple[Puzzles, Puzzles]:
    """Hold out 1,000 puzzles for validation, or a tenth of them if that is fewer.

    Puzzles whose solutions are equal up to a symmetry stay on one side. A hash of the solution
    chooses the side and orders the held-out puzzles, so their first few are a fair sample.

    Args:
        puzzles: The puzzles, with all of their solutions.
        val: Validate on these instead, and leave their copies out of training.
        by_content: False gives the split of release 0.1.0, which the runs of that release keep. It
            recognises only copies with renamed digits, and does not look at `val`.

    Returns:
        The training puzzles and the validation puzzles.

    Raises:
        ValueError: If no puzzle would be left for one of the two sides.

    Example:
        >>> from fnlab.data.sudoku.generator import generate
        >>> [len(part) for part in split(generate(20, 70, 70, seed=0))]
        [18, 2]
    """
    if val is not None:
        return _without_copies(puzzles, val) if by_content else puzzles, val
    solutions = puzzles.all_solutions()
    keys = _copy_keys(puzzles.grids, solutions) if by_content else _renamed_hashes(solutions)
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise ValueError(
            "holding puzzles out takes at least 2 that are not copies of each other under a "
            f"symmetry, but there is {len(sizes)} among the {len(puzzles):,} given"
        )
    room = max(min(HELD_OUT, len(puzzles) // 10), int(sizes.min()))
    held = np.zeros(len(sizes), bool)
    for group, size in enumerate(sizes.tolist()):
        if size <= room:
            held[group] = True
            room -= size
    rows = np.flatnonzero(held[groups])
    return puzzles[~held[groups]], puzzles[rows[np.argsort(groups[rows], kind="stable")]]


def _without_copies(puzzles: Puzzles, val: Puzzles) -> Puzzles:
    grids = np.concatenate([puzzles.grids, val.grids])
    keys = _copy_keys(grids, np.concatenate([puzzles.all_solutions(), val.all_solutions()]))
    is_copy = np.isin(keys[: len(puzzles)], keys[len(puzzles) :])
    if is_copy.all():
        raise ValueError(
            "every training puzzle is in the validation data too, or is a symmetric copy of one "
            "there: leave out --val_data, and a part of the puzzles is held out"
        )
    return puzzles[~is_copy]


def _copy_keys(grids: np.ndarray, solutions: np.ndarray) -> np.ndarray:
    """A number for each puzzle, which it shares with its copies."""
    keys = invariant(solutions)
    if not len(keys) or (keys != keys[0]).any():
        return keys
    # Many generators shuffle one full grid, and then only the clues tell their puzzles apart.
    # Puzzles are linked if their clues are symmetric, or their solutions only rename the digits.
    clues, by_clues = np.unique(invariant(grids), return_inverse=True)
    by_solution = len(clues) + np.unique(_renamed_hashes(solutions), return_inverse=True)[1]
    size = len(clues) + len(grids)
    links = coo_array((np.ones(len(grids)), (by_clues, by_solution)), shape=(size, size))
    return connected_components(links, directed=False)[1][by_clues]


def _renamed_hashes(solutions: np.ndarray) -> np.ndarray:
    """A hash of each solution, with each digit renamed to its place in the first row."""
    hashes = np.empty(len(solutions), np.uint64)
    for rows in in_order(len(solutions), CHUNK):
        places = np.argsort(solutions[rows, :9]).astype(np.uint8)
        renamed = np.take_along_axis(places, solutions[rows] - 1, axis=1)
        hashes[rows] = [xxhash.xxh3_64_intdigest(grid.tobytes()) for grid in renamed]
    return hashes
