"""The order in which forecast origins are drawn."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import count as count_from

import numpy as np

from fnlab.data.batching import require_batch, shuffled

GOLDEN = (math.sqrt(5) - 1) / 2


def spread_out(count: int, size: int, seed: int) -> Callable[[int], np.ndarray]:
    """A function from the step to `size` numbers below `count`. Each pass has each number once.

    Neighbouring windows are nearly the same example. So a pass starts at random and strides by the
    golden ratio of `count`, which spreads each batch evenly, for less work than a shuffle.
    """
    require_batch(size, count)
    stride = next(n for n in count_from(round(GOLDEN * count)) if math.gcd(n, count) == 1)
    offsets = np.arange(size) * stride

    @lru_cache(maxsize=4)
    def start(epoch: int) -> int:
        return int(np.random.default_rng([seed, epoch]).integers(count))

    def draw(step: int) -> np.ndarray:
        epoch, done = divmod(int(step) * size, count)
        numbers = offsets + (start(epoch) + done * stride) % count
        if (left := count - done) < size:
            numbers[left:] = offsets[: size - left] + start(epoch + 1)
        return numbers % count

    return draw


def sample(origins: np.ndarray, most: int) -> np.ndarray:
    """Choose a fixed random subset of origins. An even stride could hit only one time of day.

    Args:
        origins: The result of `Windows.origins`, `[n, 2]`.
        most: The largest number to keep.

    Returns:
        At most `most` of the rows, in their original order.

    Example:
        >>> sample(np.zeros((100, 2)), most=8).shape
        (8, 2)
    """
    if len(origins) <= most:
        return origins
    return origins[np.sort(shuffled(len(origins), most, 0)(0)[0])]
