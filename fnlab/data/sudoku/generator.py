"""Random puzzles that have one solution each."""

import numpy as np

from fnlab.data.sudoku.puzzles import Puzzles
from fnlab.data.sudoku.rules import BOXES
from fnlab.data.sudoku.solver import solve
from fnlab.data.sudoku.symmetries import permutations, transform


def generate(count: int, fewest_clues: int, most_clues: int, seed: int) -> Puzzles:
    """Make puzzles by blanking random cells of random full grids, while the solution stays unique.

    Each puzzle aims for a number of clues drawn uniformly from the range. It keeps more if no
    further clue can be removed.
    """
    rng = np.random.default_rng(seed)
    starts = np.zeros((count, 81), np.uint8)
    # The boxes on a diagonal share no unit, so they can be filled freely.
    starts[:, BOXES[::4]] = permutations(rng, count, 3, 9) + 1
    (solutions,) = transform(rng, solve(starts, limit=1)[0])  # The solver favours high digits.
    grids, goals = solutions.copy(), rng.integers(fewest_clues, most_clues + 1, count)
    for cells in permutations(rng, count, 81).T:
        rows = np.flatnonzero(np.count_nonzero(grids, axis=1) > goals)
        trials = grids[rows]
        trials[np.arange(len(rows)), cells[rows]] = 0
        unique = solve(trials)[1] == 1
        grids[rows[unique]] = trials[unique]
    return Puzzles(grids, solutions, np.arange(1, count + 1))
