"""Packs weights as trits (-1, 0 or 1), five to a byte, with one integer log-scale for each row.

A weight `[rows, ...]` becomes `{"trits": uint8 [ceil(rows / 5), ...], "log_scale": int16 [rows]}`.
With `n = ceil(rows / 5)`, row `r` is digit `r // n`, in base 3, of the bytes of row `r % n`.
A digit is its trit plus 1, and the row's scale is `2 ** (log_scale / 256)`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.compile import allocator
from fnlab.core import tree
from fnlab.core.tree import Tree

Packed = dict[str, Tensor]

OCTAVE = 256  # Log-scale units in a factor of two.
MAX_LOG_SCALE = 60 * OCTAVE
EMPTY_SCALE = 0.035  # The scale of a row of zeros, which has none of its own.
LARGE = 2**19  # A matrix with this many weights takes the slower paths that save memory.


def is_packed(node: object) -> bool:
    """Whether a node of a tree is one packed weight."""
    return isinstance(node, dict) and node.keys() == {"trits", "log_scale"}


def map_packed(fn: Callable[..., Any], params: Tree, *rest: Tree) -> Tree:
    """`tree.map`, with each packed weight as one leaf."""
    return tree.map(fn, params, *rest, is_leaf=is_packed)


def shape_of(packed: Packed) -> tuple[int, ...]:
    """Return the shape of the weight when it is unpacked."""
    return (*packed["log_scale"].shape, *packed["trits"].shape[1:])


def count(params: Tree) -> int:
    """Count the ternary weights in a tree.

    Args:
        params: A tree with packed weights. Other leaves are not counted.

    Returns:
        The number of weights, which is about five times the number of bytes that hold their trits.

    Example:
        >>> count(pack({"w": torch.ones(7, 3)}))
        21
    """
    return sum(
        math.prod(shape_of(x)) for x in tree.leaves(params, is_leaf=is_packed) if is_packed(x)
    )


def pack(
    params: Tree,
    *,
    cutoff: float = 0.7,
    scales: Mapping[str, float] | None = None,
    keep_float: Callable[[str], bool] = lambda name: False,
) -> Tree:
    """Round each float leaf to -1, 0 or 1 times one scale for each row, and pack it.

    A row's scale is the mean magnitude of its weights that do not become 0. A row of zeros gets a
    small scale, so that training can still move it.

    Args:
        params: A tree of float tensors, each of the shape `[rows, ...]`.
        cutoff: A weight below this many times its row's mean magnitude becomes 0. The default
            changes trained weights least, and 1.3 is a better start for random ones.
        scales: Scales to give the leaves of these names, in place of their own.
        keep_float: Picks, by name, the leaves to leave as they are, such as norms and biases. The
            `float_optimizer` of `updater` trains them.

    Returns:
        The same tree, with each other leaf replaced by a dict of `"trits"`, uint8
        `[ceil(rows / 5), ...]`, and `"log_scale"`, int16 `[rows]`.

    Raises:
        ValueError: If a leaf is not a float tensor.

    Example:
        >>> packed = pack({"w": torch.tensor([[0.6, -0.4, 0.01]])})
        >>> unpack(packed)["w"]
        tensor([[ 0.5000, -0.5000,  0.0000]])

    References:
        Li et al., "Ternary Weight Networks", 2016.
    """

    def nearest(name: str, weight: Tensor) -> Packed | Tensor:
        if keep_float(name):
            return weight
        if not weight.is_floating_point():
            raise ValueError(f"only floats can be packed, and {name} is {weight.dtype}")
        if weight.numel() >= LARGE:
            allocator.release_freed_memory()
        rows = weight.detach().float().reshape(weight.shape[:1].numel(), -1)
        sizes = rows.abs()
        min_size = torch.minimum(cutoff * sizes.mean(1), sizes.amax(1))[:, None]
        kept = (sizes >= min_size) & (sizes > 0)
        scale = ((sizes * kept).sum(1) / kept.sum(1)).where(kept.any(1), EMPTY_SCALE)
        scale = torch.full_like(scale, scales[name]) if scales and name in scales else scale
        log_scale = (OCTAVE * scale.log2()).round().clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        return {
            "trits": to_bytes(rows.sign() * kept).reshape(-1, *weight.shape[1:]),
            "log_scale": log_scale.short().reshape(weight.shape[:1]),
        }

    return tree.map_named(nearest, params)


def unpack(params: Tree, defer: Callable[[str], bool] = lambda name: False) -> Tree:
    """Turn each packed weight into a float32 tensor, for a model to read.

    Args:
        params: A tree with packed weights. Other leaves are returned as they are.
        defer: `defer(name)` says whether a large matrix may stay packed. It then gets a placeholder
            that takes no memory. Only a linear layer under `with_packed_matmuls` can read that, and
            anything else reads NaN.

    Returns:
        The tree that `pack` was given, with the rounded values.

    Example:
        >>> unpack(pack({"w": torch.tensor([[2.0, 0.0, -2.0]])}))
        {'w': tensor([[ 2.,  0., -2.]])}
    """

    def weight(name: str, packed: Tree) -> Tensor:
        if not is_packed(packed):
            return packed
        shape = shape_of(packed)
        if len(shape) == 2 and math.prod(shape) >= LARGE and defer(name):
            placeholder = torch.full((), math.nan, device=packed["trits"].device).expand(shape)
            return attach_packed(placeholder, packed)
        return attach_packed((trits_of(packed) * scales_of(packed)).reshape(shape), packed)

    return tree.map_named(weight, params, is_leaf=is_packed)


def is_placeholder(weight: Tensor) -> bool:
    """Whether `unpack(defer=...)` has left this weight packed."""
    return hasattr(weight, "packed") and weight.ndim == 2 and not any(weight.stride())


def attach_packed(weight: Tensor, packed: Packed) -> Tensor:
    """Attach to a float weight its packed form, which a linear layer can then read instead."""
    weight.packed = packed  # type: ignore[attr-defined]
    return weight


def scales_of(packed: Packed) -> Tensor:
    """Return the rows' scales, as float32 `[rows, 1]`."""
    return (packed["log_scale"].reshape(-1, 1) * (math.log(2) / OCTAVE)).float().exp()


def trits_of(packed: Packed) -> Tensor:
    """Return the trits as float32 `[rows, product of the other axes]`.

    The digits are computed in floats, since compiled integer division is not vectorized.
    """
    stored = packed["trits"].reshape(len(packed["trits"]), -1)
    shifted = ((stored.float() + 0.5) * (1 / _powers(stored))).floor()
    digits = shifted - 3 * ((shifted + 0.5) * (1 / 3)).floor()
    return digits.flatten(0, 1)[: packed["log_scale"].numel()] - 1


def to_bytes(trits: Tensor) -> Tensor:
    """Pack a matrix of trits into bytes. This is the inverse of `trits_of`."""
    digits = F.pad(trits + 1, (0, 0, 0, -len(trits) % 5), value=1).unflatten(0, (5, -1))
    return (digits * _powers(trits)).sum(0).to(torch.uint8)


def _powers(like: Tensor) -> Tensor:
    return torch.tensor([1.0, 3.0, 9.0, 27.0, 81.0], device=like.device)[:, None, None]
