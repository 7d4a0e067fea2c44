"""An exact solver that searches many puzzles at once.

A state holds each cell's candidates as nine bits. States are the columns of a uint16 [81, n] array,
so that every operation runs over long contiguous rows.
"""

import numpy as np

from fnlab.data.batching import in_order
from fnlab.data.sudoku.rules import BITS, CHUNK, UNITS, digits_seen

WIDTH = 1024  # The number of states searched at once. More would not fit the CPU's cache.
MAX_GUESSES = 1_000_000  # For one puzzle.
UNSETTLED = -1

ALL_DIGITS = 0x1FF
UNITS_OF = np.argsort(UNITS.reshape(3, 81)) // 9 + [[0], [9], [18]]  # [3, 81]
DIGIT_COUNT = np.array([digits.bit_count() for digits in range(ALL_DIGITS + 1)], np.uint8)
HIGHEST_DIGIT = np.array([digits.bit_length() for digits in range(ALL_DIGITS + 1)], np.uint8)


def solve(grids: np.ndarray, limit: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """A solution of each grid (zeros if it has none), and how many it has, up to `limit`.

    The count is `UNSETTLED` for a grid that takes over `MAX_GUESSES`.

    >>> solve(np.zeros((1, 81), np.uint8))[1]
    array([2])
    """
    solutions, counts = np.zeros_like(grids), np.zeros(len(grids), np.int64)
    for rows in in_order(len(grids), CHUNK):
        solutions[rows], counts[rows] = _search(grids[rows], limit)
    return solutions, counts


def _search(grids: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Search depth first on `WIDTH` paths at once. A guess's alternative is pushed on a stack."""
    solutions = np.zeros_like(grids)
    counts, guesses = np.zeros((2, len(grids)), np.int64)
    stack = [(np.where(grids, BITS[grids], ALL_DIGITS).T, np.arange(len(grids)))]
    states, puzzle_ids = np.empty((81, 0), np.uint16), np.empty(0, np.int64)
    active = np.empty(0, bool)
    while stack or active.any():
        wanted = (counts < limit) & (guesses <= MAX_GUESSES)
        parts = [_keep(states, puzzle_ids, active & wanted[puzzle_ids])]
        room = WIDTH - len(parts[0][1])
        while stack and room:
            states, puzzle_ids = stack.pop()
            if len(puzzle_ids) > room:
                stack.append((states[:, room:], puzzle_ids[room:]))
            parts.append(_keep(states[:, :room], puzzle_ids[:room], wanted[puzzle_ids[:room]]))
            room -= len(parts[-1][1])
        before, puzzle_ids = (np.concatenate(part, axis=-1) for part in zip(*parts, strict=True))

        states, alive = _deduce(before)
        stuck = alive & (states == before).all(0)
        solved = stuck & ~(states & (states - 1)).any(0)
        solutions[puzzle_ids[solved]] = HIGHEST_DIGIT[states[:, solved].T]
        np.add.at(counts, puzzle_ids[solved], 1)
        active = alive & ~solved

        if len(forks := np.flatnonzero(stuck & active)):
            others = states.take(forks, 1)
            cells, digits = _choose(others)
            states[cells, forks] = digits
            others[cells, np.arange(len(forks))] ^= digits
            stack.append((others, puzzle_ids[forks]))
            np.add.at(guesses, puzzle_ids[forks], 1)
    unsettled = (counts < limit) & (guesses > MAX_GUESSES)
    return solutions, np.where(unsettled, UNSETTLED, np.minimum(counts, limit))


def _keep(states: np.ndarray, puzzle_ids: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, ...]:
    return states.compress(mask, 1), puzzle_ids[mask]


def _deduce(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One round of naked and hidden singles, and whether each state is still possible."""
    placed = states * (states & (states - 1) == 0)
    taken, clashes = digits_seen(placed[UNITS], 2)
    states = (states & ~_union_over_units(taken)) | placed
    once, twice = digits_seen(states[UNITS], 2)
    forced = states & _union_over_units(once & ~twice)
    states = forced | states * (forced == 0)
    dead = (
        (clashes | (once ^ ALL_DIGITS)).any(0)
        | (forced & (forced - 1)).any(0)
        | (states.min(0) == 0)
    )
    return states, ~dead


def _choose(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A cell and a digit's bit to guess in each state.

    Digits with just two places in a unit come first. Going by a cell's candidates alone takes
    millions of guesses to refute some sparse puzzles.
    """
    _, twice, thrice = digits_seen(states[UNITS], 3)
    paired = states & _union_over_units(twice & ~thrice)
    sizes = DIGIT_COUNT[states]
    cells = np.where(sizes > 1, sizes + 9 * (paired == 0).view(np.uint8), 99).argmin(0)
    chosen = cells, np.arange(len(cells))
    return cells, BITS[HIGHEST_DIGIT[np.where(paired[chosen], paired[chosen], states[chosen])]]


def _union_over_units(digits: np.ndarray) -> np.ndarray:
    """From digits by unit [27, n], those in any of each cell's three units [81, n]."""
    return digits[UNITS_OF[0]] | digits[UNITS_OF[1]] | digits[UNITS_OF[2]]
