"""torch's CPU kernels for matrices of 8-bit and 4-bit integers."""

import torch
from torch import Tensor

from fnlab.core import private
from fnlab.core.cpu import cpu_has_int8

INT4_GROUP = 128  # The columns that share a scale. The rows and columns are multiples of it.


def _int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in int32, for int8 matrices of which `b` holds only -1, 0 and 1.

    Without VNNI, torch's integer kernel is far slower than float32. Up to 130,000 columns in `a`,
    every sum is exact in float32 too, so all processors give the same bits.
    """
    if a.is_cpu and cpu_has_int8():
        return torch._int_mm(a, b)
    return (a.float() @ b.float()).int()


int8_matmul = private.define(
    "int8_matmul(Tensor a, Tensor b) -> Tensor",
    _int8_matmul,
    lambda a, b: a.new_empty(len(a), b.shape[1], dtype=torch.int32),
)


def pack_int4(values: Tensor) -> Tensor:
    """Lay out a matrix of values from 0 to 15, two to a byte, as this processor's kernel wants.

    Each block of `INT4_GROUP` rows is laid out by itself, so results can be concatenated.
    """
    return torch._convert_weight_to_int4pack_for_cpu(values.int().contiguous(), 1)


def int4_linear(x: Tensor, packed: Tensor, scales_and_zeros: Tensor) -> Tensor:
    """`x @ weight.T` in bfloat16, where `weight = (values - 8) * scale + zero`.

    Args:
        x: `[rows, inputs]`.
        packed: The result of `pack_int4(values)`.
        scales_and_zeros: bfloat16 `[inputs / INT4_GROUP, outputs, 2]`.
    """
    x = x.bfloat16().contiguous()
    return torch._weight_int4pack_mm_for_cpu(x, packed, INT4_GROUP, scales_and_zeros)
