"""Training batches of pairs."""

from collections.abc import Callable

import numpy as np
import torch

from fnlab.data.batching import shuffled
from fnlab.data.pairs.examples import Pairs
from fnlab.data.pairs.symmetries import Symmetries


def pair_batches(
    pairs: Pairs, batch_size: int, seed: int = 0, symmetries: Symmetries | None = None
) -> Callable[[int], dict[str, torch.Tensor]]:
    """Make a function from the step to a training batch. Each epoch visits each pair once.

    Args:
        pairs: The pairs.
        batch_size: The number of pairs in a batch.
        seed: Chooses the order and the symmetries.
        symmetries: Each pair is changed by a random one of these.

    Returns:
        A function from the step to int64 `inputs` and `targets`, which are
            `[batch_size, height, width]`, and `tasks`, which is `[batch_size]`.

    Example:
        >>> ids = np.ones((4, 2, 3), int)
        >>> pair_batches(Pairs(ids, ids, np.zeros(4, int)), 2)(0)["inputs"].shape
        torch.Size([2, 2, 3])
    """
    draw = shuffled(len(pairs), batch_size, seed)

    def batch(step: int) -> dict[str, torch.Tensor]:
        chosen = pairs[draw(step)[0]]
        if symmetries:
            chosen = symmetries.apply(chosen, np.random.default_rng([seed, int(step)]))
        return {name: torch.from_numpy(x.astype(np.int64)) for name, x in vars(chosen).items()}

    return batch
