"""Holding pairs out, so that no held-out question is also trained on."""

import numpy as np
import xxhash

from fnlab.data.pairs.examples import Pairs
from fnlab.data.pairs.symmetries import Symmetries

HELD_OUT = 1000


def split(
    pairs: Pairs, val: Pairs | None = None, symmetries: Symmetries | None = None
) -> tuple[Pairs, Pairs]:
    """Hold out 1,000 distinct questions for validation, or a tenth of them if that is fewer.

    A hash of the question chooses its side, so the choice does not depend on a seed or on the
    order of the file. The held-out pairs come in the order of that hash, each question once.

    Args:
        pairs: All the pairs.
        val: Validate on these instead, and leave their copies out of training.
        symmetries: Questions that these turn into each other count as copies.

    Returns:
        The training pairs and the validation pairs.

    Raises:
        ValueError: If no pair would be left to train on.

    Example:
        >>> ids = np.arange(1, 21).reshape(20, 1, 1)
        >>> [len(part) for part in split(Pairs(ids, ids, np.zeros(20, int)))]
        [18, 2]
    """
    symmetries = symmetries or Symmetries()
    keys = _keys(pairs, symmetries)
    if val is None:
        first = np.unique(keys, return_index=True)[1]
        val = pairs[first[: max(1, min(HELD_OUT, len(first) // 10))]]
    is_held = np.isin(keys, _keys(val, symmetries))
    if is_held.all():
        raise ValueError(
            "no pair is left to train on: every question is held out, or is a copy of one that is"
        )
    return pairs[~is_held], val


def _keys(pairs: Pairs, symmetries: Symmetries) -> np.ndarray:
    questions = zip(map(symmetries.canonical, pairs.inputs), pairs.tasks.tolist(), strict=True)
    return np.array([xxhash.xxh3_64_intdigest(x, seed=task) for x, task in questions], np.uint64)
