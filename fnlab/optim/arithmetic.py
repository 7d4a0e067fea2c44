"""The arithmetic of running means, which several transformations share."""

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.tree import Tree


def at_least_float32(x: Tensor) -> Tensor:
    """Widen a tensor, since sums and running means lose their small terms in 16 bits."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def moved_towards(mean: Tensor, value: Tensor, gain: Tensor) -> Tensor:
    """One update of a running mean, `mean + gain * (value - mean)`, as a single operator."""
    return mean.lerp(value.to(mean.dtype), gain.to(mean.dtype))


def bias_correction(gain: Tensor, count: Tensor) -> Tensor:
    """`1 / (1 - b ** count)` for `b = 1 - gain`, in a form that stays exact when `b` is near 1."""
    return -1 / (count * (-gain).log1p()).expm1()


def float_zeros(params: Tree) -> Tree:
    """Zeros in the shape of each parameter, in at least float32."""
    return tree.map(lambda p: torch.zeros_like(at_least_float32(p)), params)


def float_copy(params: Tree) -> Tree:
    """A copy of each parameter, in at least float32."""
    return tree.map(lambda p: at_least_float32(p).clone(), params)


def safe_sqrt(v: Tensor) -> Tensor:
    """A square root with a finite slope at 0, so that an update can be differentiated."""
    return v.clamp_min(torch.finfo(v.dtype).tiny).sqrt()
