"""Training batches: puzzles under random symmetries, some made easier by extra clues."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from fnlab.data.batching import shuffled
from fnlab.data.sudoku.puzzles import Puzzles
from fnlab.data.sudoku.rules import as_grids
from fnlab.data.sudoku.symmetries import transform

PREPARED = 512  # Examples made at once, which spreads numpy's overhead over several steps.


def reveal(
    grids: np.ndarray,
    solutions: np.ndarray,
    clues: int | np.ndarray,
    seed: int | np.random.Generator = 0,
) -> np.ndarray:
    """Copies of the grids with random cells of the solutions added, until each has `clues`.

    A grid that has as many already stays as it is. For one seed, more clues include the fewer.
    """
    grids, solutions, clues = as_grids(grids), as_grids(solutions), np.asarray(clues)
    if solutions.shape != grids.shape or not solutions.all():
        raise ValueError("reveal needs a full solution for each grid")
    if clues.shape not in ((), (len(grids),)) or clues.dtype.kind not in "iu":
        raise ValueError(f"clues must be an integer or one for each of the {len(grids):,} grids")
    for outside in clues[(clues < 0) | (clues > 81)]:
        raise ValueError(f"clues must be 0 to 81, got {outside}")
    rng = seed if isinstance(seed, np.random.Generator) else _generator(seed)
    # Cells show in the order of their keys: clues first. The low bits break ties.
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
    """A pure function from the step to `inputs` (0 to 9) and `targets` (1 to 9), int64 [batch, 81].

    An example keeps its own clues with probability `given_share`, and is otherwise revealed to a
    count that is uniform from its own to `most_clues`. `augment` applies a random symmetry.
    """
    if not 0 <= most_clues <= 81:
        raise ValueError(f"most_clues must be 0 to 81, got {most_clues}")
    if not 0 <= given_share <= 1:
        raise ValueError(f"given_share must be 0 to 1, got {given_share}")
    if not (count := len(puzzles)):
        raise ValueError("there are no puzzles to make batches of")
    solutions = puzzles.all_solutions()
    draw = shuffled(count, batch_size, seed)
    steps = max(1, PREPARED // batch_size)

    @lru_cache(maxsize=2)
    def prepare(block: int) -> np.ndarray:
        rng = _generator(seed, block)
        rows = np.concatenate([draw(block * steps + i)[0] for i in range(steps)])
        inputs, targets = puzzles.grids[rows], solutions[rows]
        own = np.count_nonzero(inputs, axis=1)
        clues = rng.integers(own, np.maximum(own, most_clues), endpoint=True)
        clues = np.where(rng.random(len(rows)) < given_share, own, clues)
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
