"""Training batches: puzzles under random symmetries, some made easier by extra clues."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from fnlab.core.ranges import require_probability, require_that
from fnlab.data.batching import shuffled
from fnlab.data.sudoku.puzzles import Puzzles
from fnlab.data.sudoku.rules import as_grids
from fnlab.data.sudoku.symmetries import transform

EXAMPLES_PER_BLOCK = 512  # Examples are made in blocks, to spread numpy's overhead.


def reveal(
    grids: np.ndarray,
    solutions: np.ndarray,
    clues: int | np.ndarray,
    seed: int | np.random.Generator = 0,
) -> np.ndarray:
    """Make puzzles easier by filling in random cells from their solutions.

    Args:
        grids: The puzzles, `[n, 81]`.
        solutions: Their full solutions, `[n, 81]`.
        clues: How many clues each puzzle should end with: one number, or `[n]`. A puzzle that has
            that many already stays as it is.
        seed: Chooses the cells. With the same seed, a larger `clues` only adds cells.

    Returns:
        New grids, uint8 `[n, 81]`.

    Raises:
        ValueError: If a solution is incomplete, or `clues` is not from 0 to 81.

    Example:
        >>> blank, full = np.zeros((1, 81), np.uint8), np.ones((1, 81), np.uint8)
        >>> int(np.count_nonzero(reveal(blank, full, clues=30)))
        30
    """
    grids, solutions, clues = as_grids(grids), as_grids(solutions), np.asarray(clues)
    if solutions.shape != grids.shape or not solutions.all():
        raise ValueError("reveal needs a full solution for each grid")
    if clues.shape not in ((), (len(grids),)) or clues.dtype.kind not in "iu":
        raise ValueError(f"clues must be an integer or one for each of the {len(grids):,} grids")
    for outside in clues[(clues < 0) | (clues > 81)]:
        raise ValueError(f"clues must be 0 to 81, got {outside}")
    rng = seed if isinstance(seed, np.random.Generator) else _generator(seed)
    # Cells are revealed in the order of random keys, with clues first. The low bits break ties.
    keys = rng.integers(1, 1 << 24, grids.shape, np.int32) << 7 | np.arange(81, dtype=np.int32)
    keys *= grids == 0
    last = np.sort(keys)[np.arange(len(grids)), np.maximum(clues, 1) - 1] * (clues > 0)
    return grids + solutions * ((keys > 0) & (keys <= last[:, None]))


def puzzle_batches(
    puzzles: Puzzles,
    batch_size: int,
    seed: int = 0,
    *,
    most_clues: int,
    given_share: float,
    augment: bool = True,
) -> Callable[[int], dict[str, torch.Tensor]]:
    """Make a function from the step to a training batch. Each epoch visits each puzzle once.

    Args:
        puzzles: The puzzles, with all of their solutions.
        batch_size: The number of puzzles in a batch.
        seed: Chooses the order, the extra clues and the symmetries.
        most_clues: A puzzle that is made easier gets a number of clues that is drawn uniformly
            between its own number and this.
        given_share: The probability that a puzzle is not made easier.
        augment: Whether to apply a random symmetry to each puzzle.

    Returns:
        A function from the step to `inputs`, from 0 to 9, and `targets`, from 1 to 9. Both are
            int64 `[batch_size, 81]`.

    Raises:
        ValueError: If an argument is out of range, or there are fewer puzzles than `batch_size`.

    Example:
        >>> from fnlab.data.sudoku.generator import generate
        >>> batch = puzzle_batches(generate(4, 70, 70, seed=0), 2, most_clues=75, given_share=0.5)
        >>> batch(0)["inputs"].shape
        torch.Size([2, 81])
    """
    require_that(lambda clues: 0 <= clues <= 81, "from 0 to 81", {"most_clues": most_clues})
    require_probability(given_share=given_share)
    if not (count := len(puzzles)):
        raise ValueError("there are no puzzles to make batches of")
    solutions = puzzles.all_solutions()
    draw = shuffled(count, batch_size, seed)
    steps = max(1, EXAMPLES_PER_BLOCK // batch_size)

    @lru_cache(maxsize=2)
    def prepare(block: int) -> np.ndarray:
        rng = _generator(seed, block)
        rows = np.concatenate([draw(block * steps + i)[0] for i in range(steps)])
        inputs, targets = puzzles.grids[rows], solutions[rows]
        own_clues = np.count_nonzero(inputs, axis=1)
        clues = rng.integers(own_clues, np.maximum(own_clues, most_clues), endpoint=True)
        clues = np.where(rng.random(len(rows)) < given_share, own_clues, clues)
        inputs = reveal(inputs, targets, clues, rng)
        pair = transform(rng, inputs, targets) if augment else [inputs, targets]
        return np.reshape(pair, (2, steps, batch_size, 81))

    def batch(step: int) -> dict[str, torch.Tensor]:
        block, row = divmod(int(step), steps)
        inputs, targets = (torch.from_numpy(x[row].astype(np.int64)) for x in prepare(block))
        return {"inputs": inputs, "targets": targets}

    return batch


def _generator(seed: int, block: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(int(seed) % 2**64, spawn_key=[block]))
