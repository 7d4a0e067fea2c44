"""The changes that turn a Sudoku into another with as many solutions."""

import numpy as np


def transform(rng: np.random.Generator, *arrays: np.ndarray) -> list[np.ndarray]:
    """Apply a uniformly random symmetry to each grid, the same one to that row of every array.

    It permutes digits, bands, rows in a band, stacks and columns in a stack, and may transpose.
    """
    count = len(arrays[0])
    lines = 3 * orders(rng, 2, count, 3)[..., None] + orders(rng, 2, count, 3, 3)
    rows, columns = lines.reshape(2, count, 9)
    flip = rng.random((count, 1)) < 0.5
    each = np.arange(count)[:, None]
    # Transposing swaps the strides. Indexing a flat array is faster than indexing by row.
    rows, columns = rows * np.where(flip, 1, 9) + 81 * each, columns * np.where(flip, 9, 1)
    cells = (rows[:, :, None] + columns[:, None, :]).reshape(count, 81)
    digits = np.zeros((count, 10), np.uint8)
    digits[:, 1:] = orders(rng, count, 9) + 1
    return [digits.take(grids.take(cells) + 10 * each) for grids in arrays]


def orders(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Random permutations along the last axis."""
    return rng.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)
