"""Sampling on a CPU from two bits a weight, through torch's kernel for 4-bit weights.

Each 4-bit value holds two trits: one from the top half of the matrix in its low bits, and one from
the bottom half in its high bits. Two masks turn that into the whole matrix, just before it is used.
"""

import functools

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.private.integer_matmuls import INT4_GROUP, int4_linear, pack_int4
from fnlab.core.tree import Tree
from fnlab.methods.ternary.packing import Packed, is_placeholder, scales_of, shape_of, trits_of

MASKS = (0x33, 0xCC)  # The bits of the top half and of the bottom half, in a byte of two values.


def with_two_bit_weights(weights: Tree) -> Tree:
    """Attach the two-bit form to each placeholder from `unpack`, which must suit it.

    A linear layer under `with_packed_matmuls` then reads that, with its input rounded to bfloat16.
    """
    for weight in filter(is_placeholder, tree.leaves(weights)):
        weight.two_bits = _two_bit_form(weight.packed), scales_of(weight.packed)[:, 0]
    return weights


def suits_two_bits(packed: Packed) -> bool:
    """Whether torch has a fast 4-bit kernel for a matrix's shape and processor."""
    rows, columns = shape_of(packed)
    is_fast = packed["trits"].is_cpu and torch.cpu.get_capabilities().get("avx2")
    return bool(is_fast) and rows % (2 * INT4_GROUP) == columns % INT4_GROUP == 0


def two_bit_linear(x: Tensor, stored: Tensor, scales: Tensor) -> Tensor:
    """`x @ weight.T`, for the pair that `with_two_bit_weights` has attached to the weight."""
    values = stored.new_empty(2, *stored.shape)
    for half, mask in zip(values, MASKS, strict=True):
        torch.bitwise_and(stored, mask, out=half)
    y = int4_linear(x.flatten(0, -2), values.flatten(0, 1), _decoding(len(scales), x.shape[-1]))
    return (y * scales).reshape(*x.shape[:-1], -1)


def _two_bit_form(packed: Packed) -> Tensor:
    """The trits are unpacked a few columns at a time, since floats take much more memory."""
    rows, columns = shape_of(packed)
    values = torch.empty(rows // 2, columns, dtype=torch.uint8)
    for part, trits in zip(values.split(32, 1), packed["trits"].split(32, 1), strict=True):
        top, bottom = (trits_of(packed | {"trits": trits}) + 1).chunk(2)
        part.copy_(top + 4 * bottom)
    return torch.cat([pack_int4(block) for block in values.split(INT4_GROUP)])


@functools.cache
def _decoding(rows: int, columns: int) -> Tensor:
    """The scales and zeros that turn the values 0, 1, 2 and 0, 4, 8 into the trits -1, 0, 1."""
    halves = torch.tensor([[1, 7], [0.25, 1]], dtype=torch.bfloat16)
    return halves.repeat_interleave(rows // 2, 0).repeat(columns // INT4_GROUP, 1, 1)
