"""The symmetries of Sudoku: changes that turn a puzzle into another with as many solutions."""

import numpy as np

from fnlab.data.batching import in_order, mix_bits
from fnlab.data.sudoku.rules import BITS, CHUNK


def transform(rng: np.random.Generator, *arrays: np.ndarray) -> list[np.ndarray]:
    """Apply a uniformly random symmetry to each grid, the same one to that row of every array.

    It permutes digits, bands, rows in a band, stacks and columns in a stack, and may transpose.
    """
    count = len(arrays[0])
    lines = 3 * permutations(rng, 2, count, 3)[..., None] + permutations(rng, 2, count, 3, 3)
    rows, columns = lines.reshape(2, count, 9)
    flip = rng.random((count, 1)) < 0.5
    each = np.arange(count)[:, None]
    # Transposing swaps the strides. Indexing a flat array is faster than indexing by row.
    rows, columns = rows * np.where(flip, 1, 9) + 81 * each, columns * np.where(flip, 9, 1)
    cells = (rows[:, :, None] + columns[:, None, :]).reshape(count, 81)
    digits = np.zeros((count, 10), np.uint8)
    digits[:, 1:] = permutations(rng, count, 9) + 1
    return [digits.take(grids.take(cells) + 10 * each) for grids in arrays]


def invariant(grids: np.ndarray) -> np.ndarray:
    """A uint64 hash of each grid that no symmetry changes. Unrelated grids rarely share one.

    A segment is the three cells that a row or a column has in one box. How many digits two segments
    share does not depend on the digits' names. Those counts are hashed and summed over lines, then
    bands, then the two directions, and a sum does not depend on the order of its terms.
    """
    hashes = np.empty(len(grids), np.uint64)
    for rows in in_order(len(grids), CHUNK // 8):
        cells = BITS[grids[rows].T].reshape(9, 9, -1)
        across, down = (
            np.bitwise_or.reduce(lines.reshape(27, 3, -1), axis=1)
            for lines in (cells, cells.swapaxes(0, 1))
        )
        shared = np.bitwise_count(across[:, None] & down).astype(np.uint16)  # [27, 27, n]
        tallies = np.uint16(1) << 4 * shared  # Summed, these tell how often each count occurs.
        total = np.zeros(len(rows), np.uint64)
        for axis in (0, 1):
            segments = tallies.sum(axis, np.uint64).reshape(3, 3, 3, -1)  # [band, line, box, n]
            lines, boxes = (mix_bits(mix_bits(segments).sum(inner)) for inner in (2, 1))
            total += mix_bits(mix_bits(lines.sum(1)) + boxes.sum(1)).sum(0)
        hashes[rows] = total
    return hashes


def permutations(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Random permutations along the last axis."""
    return rng.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)
