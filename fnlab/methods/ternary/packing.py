"""Weights as trits, five to a byte, times one integer log-scale a row.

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
EMPTY_SCALE = 0.035
LARGE = 2**19  # Weights from which a matrix is worth the care that saves memory.


def is_packed(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() == {"trits", "log_scale"}


def map_packed(fn: Callable[..., Any], params: Tree, *rest: Tree) -> Tree:
    """`tree.map`, with each packed weight as one leaf."""
    return tree.map(fn, params, *rest, is_leaf=is_packed)


def shape_of(packed: Packed) -> tuple[int, ...]:
    return (*packed["log_scale"].shape, *packed["trits"].shape[1:])


def count(params: Tree) -> int:
    """The number of ternary weights."""
    return sum(
        math.prod(shape_of(x)) for x in tree.leaves(params, is_leaf=is_packed) if is_packed(x)
    )


def pack(params: Tree, *, cutoff: float = 0.7, scales: Mapping[str, float] | None = None) -> Tree:
    """Each float leaf as a ternary one. A row of zeros gets a small scale to grow into.

    Args:
        cutoff: A weight under this many times its row's mean size becomes 0. The default loses the
            least of trained weights, and 1.3 is a better start for random ones.
        scales: Scales to give the leaves of these names, in place of their own.
    """

    def nearest(name: str, weight: Tensor) -> Packed:
        if not weight.is_floating_point():
            raise ValueError(f"only floats can be packed, and {name} is {weight.dtype}")
        if weight.numel() >= LARGE:
            allocator.release_freed_memory()
        rows = weight.detach().float().reshape(weight.shape[:1].numel(), -1)
        sizes = rows.abs()
        least = torch.minimum(cutoff * sizes.mean(1), sizes.amax(1))[:, None]
        kept = (sizes >= least) & (sizes > 0)
        scale = ((sizes * kept).sum(1) / kept.sum(1)).where(kept.any(1), EMPTY_SCALE)
        scale = torch.full_like(scale, scales[name]) if scales and name in scales else scale
        log_scale = (OCTAVE * scale.log2()).round().clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        return {
            "trits": to_bytes(rows.sign() * kept).reshape(-1, *weight.shape[1:]),
            "log_scale": log_scale.short().reshape(weight.shape[:1]),
        }

    return tree.map_named(nearest, params)


def unpack(params: Tree, defer: Callable[[str], bool] = lambda name: False) -> Tree:
    """Each packed weight as float32, for the model to read.

    A large matrix that `defer` picks by name gets a stand-in that takes no memory. Only a linear
    layer under `with_packed_matmuls` can read it; anything else finds NaN.
    """

    def weight(name: str, packed: Any) -> Any:
        if not is_packed(packed):
            return packed
        shape = shape_of(packed)
        if len(shape) == 2 and math.prod(shape) >= LARGE and defer(name):
            return remember(
                torch.full((), math.nan, device=packed["trits"].device).expand(shape), packed
            )
        return remember((trits_of(packed) * scales_of(packed)).reshape(shape), packed)

    return tree.map_named(weight, params, is_leaf=is_packed)


def remember(weight: Tensor, packed: Packed) -> Tensor:
    """Note where a float weight came from, so that a matmul can read that instead."""
    weight.packed = packed  # type: ignore[attr-defined]
    return weight


def scales_of(packed: Packed) -> Tensor:
    """float32 `[rows, 1]`."""
    return (packed["log_scale"].reshape(-1, 1) * (math.log(2) / OCTAVE)).float().exp()


def trits_of(packed: Packed) -> Tensor:
    """-1, 0 or 1, as float32 `[rows, all else]`. Integer division would not vectorise."""
    stored = packed["trits"].reshape(len(packed["trits"]), -1)
    shifted = ((stored.float() + 0.5) * (1 / _powers(stored))).floor()
    digits = shifted - 3 * ((shifted + 0.5) * (1 / 3)).floor()
    return digits.flatten(0, 1)[: packed["log_scale"].numel()] - 1


def to_bytes(trits: Tensor) -> Tensor:
    """Undo `trits_of`."""
    digits = F.pad(trits + 1, (0, 0, 0, -len(trits) % 5), value=1).unflatten(0, (5, -1))
    return (digits * _powers(trits)).sum(0).to(torch.uint8)


def _powers(like: Tensor) -> Tensor:
    return torch.tensor([1.0, 3.0, 9.0, 27.0, 81.0], device=like.device)[:, None, None]
