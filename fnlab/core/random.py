"""Splittable random keys, in plain tensor operations that `vmap` and `jit` can follow.

The generator is SplitMix64: draw `i` is a hash of `seed + (i + 1) * increment`. Use a key once,
to draw or to split.

>>> first, second = split(key(0))
>>> normal(first, (2, 3)).shape
torch.Size([2, 3])
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Shape = Sequence[int]

_INCREMENT = 0x9E3779B97F4A7C15
_PART = 2**20 - 1  # These bits of a key's increment also hold its `part`.


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def key(seed: int, device: torch.device | str | None = None) -> Tensor:
    """An int64 pair: the seed and the increment.

    As a constant, the increment would let a C++ compiler prove that a loop overflows, and drop it.
    """
    return torch.tensor([_signed(seed), _signed(_INCREMENT)], device=device)


def split(key: Tensor, num: int = 2) -> Tensor:
    """`num` independent keys along the first axis."""
    return fold_in(key, torch.arange(num, device=_checked(key).device))


def fold_in(key: Tensor, data: int | Tensor) -> Tensor:
    """The key that `split` gives at position `data`, such as a step number."""
    return _with_seeds(key, _draw(_checked(key), data))


def bits(key: Tensor, shape: Shape = ()) -> Tensor:
    """64 random bits an element, as int64."""
    positions = torch.arange(math.prod(shape), device=_checked(key).device)
    return _draw(key, positions + _part_of(key) * len(positions)).reshape(tuple(shape))


def part(key: Tensor, index: int | Tensor, count: int) -> Tensor:
    """A key whose every draw is part `index` of what `key` gives for `count` times the rows.

    So a micro-batch or a rank gets the noise that its rows would get in the whole batch. Keys that
    are split from it do the same.
    """
    change = _part_of(key) ^ (_part_of(key) * count + index)
    return key ^ (change * torch.arange(2, device=key.device))


def uniform(key: Tensor, shape: Shape = ()) -> Tensor:
    """float32 in [0, 1)."""
    return _unit(bits(key, shape), 40)


def normal(key: Tensor, shape: Shape = ()) -> Tensor:
    """Standard normal float32, by the Box-Muller transform."""
    z = bits(key, shape)
    return (-2 * (1 - _unit(z, 40)).log()).sqrt() * (2 * math.pi * _unit(z, 16)).cos()


def bernoulli(key: Tensor, p: float | Tensor, shape: Shape = ()) -> Tensor:
    """True with probability `p`."""
    return uniform(key, shape) < p


def randint(key: Tensor, low: int | Tensor, high: int | Tensor, shape: Shape = ()) -> Tensor:
    """int64 in [low, high)."""
    return low + _shift(bits(key, shape), 1) % (high - low)


def permutation(key: Tensor, n: int) -> Tensor:
    """The numbers below `n` in random order."""
    return bits(key, (n,)).argsort()


def categorical(key: Tensor, logits: Tensor) -> Tensor:
    """An index into the last axis, drawn from the softmax of `logits`."""
    exponential = -(1 - uniform(key, logits.shape)).log()
    return (logits - exponential.clamp_min(2.0**-25).log()).argmax(-1)


def mix(z: Tensor) -> Tensor:
    """SplitMix64's hash of int64 values."""
    z = (z ^ _shift(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ _shift(z, 27)) * _signed(0x94D049BB133111EB)
    return z ^ _shift(z, 31)


def _checked(key: Tensor) -> Tensor:
    if not isinstance(key, Tensor) or key.shape != (2,) or key.dtype != torch.int64:
        got = f"{key.dtype}{list(key.shape)}" if isinstance(key, Tensor) else repr(key)
        raise ValueError(f"expected one key from fnlab.random.key or split, got {got}")
    return key


def _draw(key: Tensor, position: int | Tensor) -> Tensor:
    increment = (key[1] & ~_PART) | (_INCREMENT & _PART)
    return mix(key[0] + increment * (position + 1))


def _part_of(key: Tensor) -> Tensor:
    return (key[1] & _PART) ^ (_INCREMENT & _PART)


def _with_seeds(key: Tensor, seeds: Tensor) -> Tensor:
    return torch.where(torch.arange(2, device=key.device) == 0, seeds[..., None], key)


def _shift(z: Tensor, count: int) -> Tensor:
    """An unsigned right shift."""
    return (z >> count) & (2 ** (64 - count) - 1)


def _unit(z: Tensor, start: int) -> Tensor:
    """The 24 bits from `start` up, which float32 holds exactly, as a fraction."""
    return ((z >> start) & 0xFFFFFF).int().float() * 2.0**-24
