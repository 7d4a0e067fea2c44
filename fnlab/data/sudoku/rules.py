"""The Sudoku board and its rules. A *unit* is a row, a column or a box."""

import numpy as np

from fnlab.data.batching import in_order

_CELLS = np.arange(81).reshape(9, 9)
BOXES = _CELLS.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)
UNITS = np.concatenate([_CELLS, _CELLS.T, BOXES])
"""The indices of the cells in each row, then each column, then each box, as `[27, 9]`."""
BITS = np.array([0, *(1 << digit for digit in range(9))], np.uint16)  # By digit; a blank has none.
CHUNK = 1 << 13  # Grids handled at once, which bounds temporary arrays.


def repeats(grids: np.ndarray) -> np.ndarray:
    """Whether each unit of each grid has a digit twice, as [n, 27]."""
    found = np.empty((len(grids), 27), bool)
    for rows in in_order(len(grids), CHUNK):
        found[rows] = digits_seen(BITS[grids[rows].T][UNITS], 2)[1].T > 0
    return found


def digits_seen(units: np.ndarray, times: int) -> list[np.ndarray]:
    """For k from 1 to `times`, the digits that occur in at least k cells of each unit.

    A set of digits is nine bits. `units` has a set for each cell, `[27, 9, n]`, and each result has
    one for each unit, `[27, n]`.
    """
    levels = [np.zeros_like(units[:, 0]) for _ in range(times)]
    for digits in units.swapaxes(0, 1):
        for level in range(times - 1, 0, -1):
            levels[level] |= levels[level - 1] & digits
        levels[0] |= digits
    return levels


def describe_violation(grid: np.ndarray, answer: np.ndarray) -> str:
    """Describe the first clue that an answer changes, or else the first digit that it repeats."""
    for cell in np.flatnonzero((grid > 0) & (answer != grid)):
        place = f"row {cell // 9 + 1}, column {cell % 9 + 1}"
        return f"has {answer[cell]} at {place}, where the clue is {grid[cell]}"
    unit = repeats(answer[None])[0].argmax()
    digit = np.bincount(answer[UNITS[unit]])[1:].argmax() + 1
    return f"repeats {digit} in {('row', 'column', 'box')[unit // 9]} {unit % 9 + 1}"


def breaks_rules(grids: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Check answers against their puzzles.

    Args:
        grids: The puzzles, `[n, 81]`.
        answers: The answers, `[n, 81]`.

    Returns:
        bool `[n]`: whether each answer leaves a blank, changes a clue, or repeats a digit in a row,
            column or box.

    Raises:
        ValueError: If the arrays are not grids, or differ in length.

    Example:
        >>> breaks_rules(np.zeros((1, 81), np.uint8), np.ones((1, 81), np.uint8))
        array([ True])
    """
    grids, answers = as_grids(grids), as_grids(answers)
    if len(grids) != len(answers):
        raise ValueError(f"there are {len(grids):,} grids but {len(answers):,} answers")
    wrong = (answers == 0) | ((grids > 0) & (answers != grids))
    return wrong.any(1) | repeats(answers).any(1)


def to_lines(grids: np.ndarray) -> str:
    """Write grids as text that `read_puzzles` reads.

    Args:
        grids: Integers from 0 to 9, `[n, 81]`.

    Returns:
        A line of 81 digits for each grid. Every line ends in a newline.

    Example:
        >>> to_lines(np.arange(81).reshape(1, 81) % 10)[:12]
        '012345678901'
    """
    text = np.pad(as_grids(grids) + ord("0"), ((0, 0), (0, 1)), constant_values=ord("\n"))
    return text.tobytes().decode()


def as_grids(grids: np.ndarray) -> np.ndarray:
    """Check an integer array or CPU tensor of grids, and convert it to uint8."""
    grids = np.asarray(grids)
    if grids.shape[1:] != (81,) or grids.dtype.kind not in "iu":
        raise ValueError(f"grids must be integers of shape [n, 81], got {grids.dtype}{grids.shape}")
    if grids.size and not 0 <= grids.min() <= grids.max() <= 9:
        raise ValueError(f"cells must be 0 to 9, got {grids.min()} to {grids.max()}")
    return grids.astype(np.uint8, copy=False)
