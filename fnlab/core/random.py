"""Splittable random keys, in plain tensor operations that `vmap` and `jit` can follow.

A key is an int64 tensor of shape `[2]`. The same key always gives the same numbers, so use each key
once, either to draw or to split. The generator is SplitMix64: draw `i` is a hash of
`seed + (i + 1) * increment`.

Example:
    >>> first, second = split(key(0))
    >>> normal(first, (2, 3)).shape
    torch.Size([2, 3])

References:
    Steele, Lea and Flood, "Fast Splittable Pseudorandom Number Generators", 2014.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Shape = Sequence[int]

_INCREMENT = 0x9E3779B97F4A7C15
_PART_BITS = 2**20 - 1  # The bits of a key's increment that record which `part` it draws.


def _signed(value: int) -> int:
    """The int64 with the same lowest 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def key(seed: int, device: torch.device | str | None = None) -> Tensor:
    """Make a key from a seed.

    Args:
        seed: Any integer. Only its lowest 64 bits count.
        device: Where the key lives, and so where its draws are made.

    Returns:
        An int64 tensor of shape `[2]`, which holds the seed and the increment.

    Example:
        >>> key(0).shape
        torch.Size([2])
    """
    # The increment is stored because, as a constant, it would let a C++ compiler prove that a loop
    # overflows, and remove the loop.
    return torch.tensor([_signed(seed), _signed(_INCREMENT)], device=device)


def split(key: Tensor, num: int = 2) -> Tensor:
    """Split a key into independent keys.

    Args:
        key: The key to split.
        num: The number of keys to make.

    Returns:
        The keys, `[num, 2]`.

    Example:
        >>> split(key(0), 3).shape
        torch.Size([3, 2])
    """
    return fold_in(key, torch.arange(num, device=_checked(key).device))


def fold_in(key: Tensor, data: int | Tensor) -> Tensor:
    """Derive a new key from a key and an integer, such as a step number.

    Args:
        key: The parent key.
        data: An integer, or an int64 tensor of any shape.

    Returns:
        The key that `split` gives at position `data`, with shape `[*data.shape, 2]`.

    Example:
        >>> torch.equal(fold_in(key(0), 2), split(key(0), 3)[2])
        True
    """
    return _with_seeds(key, _draw(_checked(key), data))


def bits(key: Tensor, shape: Shape = ()) -> Tensor:
    """Draw 64 random bits for each element.

    Args:
        key: The random key.
        shape: The shape of the result.

    Returns:
        An int64 tensor.

    Example:
        >>> bits(key(1234567)).item()
        6457827717110365317
    """
    positions = torch.arange(math.prod(shape), device=_checked(key).device)
    return _draw(key, positions + _part_of(key) * len(positions)).reshape(tuple(shape))


def part(key: Tensor, index: int | Tensor, count: int) -> Tensor:
    """Derive the key for one of several equal parts of a batch.

    A micro-batch or a rank that draws with this key gets the noise that its rows would get in the
    whole batch. Keys that are split from it behave in the same way.

    Args:
        key: The key of the whole batch.
        index: Which part this is, from 0.
        count: The number of parts that the first axis is cut into.

    Returns:
        A key.

    Example:
        >>> torch.equal(uniform(part(key(0), 1, 2), (3,)), uniform(key(0), (6,))[3:])
        True
    """
    change = _part_of(key) ^ (_part_of(key) * count + index)
    return key ^ (change * torch.arange(2, device=key.device))


def uniform(key: Tensor, shape: Shape = ()) -> Tensor:
    """Draw uniformly from [0, 1).

    Args:
        key: The random key.
        shape: The shape of the result.

    Returns:
        A float32 tensor.

    Example:
        >>> bool((uniform(key(0), (100,)) < 1).all())
        True
    """
    return _to_fraction(bits(key, shape), 40)


def normal(key: Tensor, shape: Shape = ()) -> Tensor:
    """Draw from the standard normal distribution, by the Box-Muller transform.

    Args:
        key: The random key.
        shape: The shape of the result.

    Returns:
        A float32 tensor.

    Example:
        >>> round(normal(key(0), (10_000,)).std().item(), 1)
        1.0
    """
    z = bits(key, shape)
    return (-2 * (1 - _to_fraction(z, 40)).log()).sqrt() * (2 * math.pi * _to_fraction(z, 16)).cos()


def bernoulli(key: Tensor, p: float | Tensor, shape: Shape = ()) -> Tensor:
    """Draw booleans that are true with probability `p`.

    Args:
        key: The random key.
        p: The probability, or a tensor of probabilities that broadcasts to `shape`.
        shape: The shape of the independent draws.

    Returns:
        A boolean tensor.

    Example:
        >>> bernoulli(key(0), torch.tensor([0.0, 1.0]), (2,))
        tensor([False,  True])
    """
    return uniform(key, shape) < p


def randint(key: Tensor, low: int | Tensor, high: int | Tensor, shape: Shape = ()) -> Tensor:
    """Draw integers uniformly from [low, high).

    Args:
        key: The random key.
        low: The smallest possible value.
        high: One more than the largest possible value.
        shape: The shape of the result.

    Returns:
        An int64 tensor.

    Example:
        >>> randint(key(0), 1, 4, (100,)).unique()
        tensor([1, 2, 3])
    """
    return low + _unsigned_shift(bits(key, shape), 1) % (high - low)


def permutation(key: Tensor, n: int) -> Tensor:
    """Draw a random order of the numbers below `n`.

    Args:
        key: The random key.
        n: The number of elements.

    Returns:
        An int64 tensor of shape `[n]`.

    Example:
        >>> sorted(permutation(key(0), 4).tolist())
        [0, 1, 2, 3]
    """
    return bits(key, (n,)).argsort()


def gumbel(key: Tensor, shape: Shape = ()) -> Tensor:
    """Draw from the standard Gumbel distribution.

    Args:
        key: The random key.
        shape: The shape of the result.

    Returns:
        A float32 tensor.

    Example:
        >>> round(gumbel(key(0), (10_000,)).mean().item(), 1)  # Euler's constant is 0.577.
        0.6
    """
    exponential = -(1 - uniform(key, shape)).log()
    return -exponential.clamp_min(2.0**-25).log()


def categorical(key: Tensor, logits: Tensor) -> Tensor:
    """Draw class indices from the softmax of `logits`, by the Gumbel-max trick.

    Args:
        key: The random key.
        logits: Unnormalized log probabilities, `[..., classes]`.

    Returns:
        An int64 tensor of shape `[...]`.

    Example:
        >>> categorical(key(0), torch.tensor([-torch.inf, 0.0, -torch.inf]))
        tensor(1)
    """
    return (logits + gumbel(key, logits.shape)).argmax(-1)


def mix(z: Tensor) -> Tensor:
    """Hash integers with SplitMix64's finalizer.

    Args:
        z: An int64 tensor.

    Returns:
        An int64 tensor of the same shape. Different inputs give different outputs.

    Example:
        >>> len(mix(torch.arange(100)).unique())
        100
    """
    z = (z ^ _unsigned_shift(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ _unsigned_shift(z, 27)) * _signed(0x94D049BB133111EB)
    return z ^ _unsigned_shift(z, 31)


def _checked(key: Tensor) -> Tensor:
    if not isinstance(key, Tensor) or key.shape != (2,) or key.dtype != torch.int64:
        got = f"{key.dtype}{list(key.shape)}" if isinstance(key, Tensor) else repr(key)
        raise ValueError(f"expected one key from fnlab.random.key or split, got {got}")
    return key


def _draw(key: Tensor, position: int | Tensor) -> Tensor:
    increment = (key[1] & ~_PART_BITS) | (_INCREMENT & _PART_BITS)
    return mix(key[0] + increment * (position + 1))


def _part_of(key: Tensor) -> Tensor:
    return (key[1] & _PART_BITS) ^ (_INCREMENT & _PART_BITS)


def _with_seeds(key: Tensor, seeds: Tensor) -> Tensor:
    return torch.where(torch.arange(2, device=key.device) == 0, seeds[..., None], key)


def _unsigned_shift(z: Tensor, count: int) -> Tensor:
    """An unsigned right shift."""
    return (z >> count) & (2 ** (64 - count) - 1)


def _to_fraction(z: Tensor, start: int) -> Tensor:
    """The 24 bits from `start` up, which float32 holds exactly, as a fraction."""
    return ((z >> start) & 0xFFFFFF).int().float() * 2.0**-24
