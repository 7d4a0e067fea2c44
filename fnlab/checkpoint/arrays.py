"""Reads and writes the row-major bytes of an array, without making a second copy of all of it.

`Tensor.numpy` is avoided, because it marks a storage as never to be resized.
"""

import ctypes

import numpy as np
import torch
from torch import Tensor

from fnlab.checkpoint.trees import Array, Leaf

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def chunk_of(array: Array, start: int, stop: int) -> memoryview:
    """Return the bytes of the elements `start:stop` in row-major order, as a view if possible."""
    if isinstance(array, np.ndarray):
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        return flat[start:stop].view(np.uint8).data
    if not (array.is_conj() or array.is_neg()):
        # Some dtypes, such as uint4, have no kernel to copy them.
        array = array.view(_INTEGERS.get(array.itemsize, array.dtype))
    part = _elements(array, start, stop).resolve_conj().resolve_neg().contiguous().cpu()
    # A single element counts as contiguous whatever its stride, which `view` then rejects.
    return np.from_dlpack(part.as_strided(part.shape, (1,)).view(torch.uint8)).data


def _elements(x: Tensor, start: int, stop: int) -> Tensor:
    """`x.reshape(-1)[start:stop]`, copying at most three times that many elements."""
    if x.is_contiguous() or x.ndim == 1:
        return x.reshape(-1)[start:stop]
    row = x[0].numel()
    first, last = start // row, (stop - 1) // row
    if row <= stop - start:
        return x[first : last + 1].reshape(-1)[start - first * row : stop - first * row]
    spans = [(i, max(start - i * row, 0), min(stop - i * row, row)) for i in range(first, last + 1)]
    return torch.cat([_elements(x[i], a, b) for i, a, b in spans])


def allocate(leaf: Leaf, device: torch.device | str) -> Array:
    """Return an uninitialized array for a leaf."""
    if isinstance(leaf.dtype, np.dtype):
        return np.empty(leaf.shape, leaf.dtype)
    return torch.empty(leaf.shape, dtype=leaf.dtype, device=device)


def byte_view(array: Array) -> Array:
    """Return a writable view of a new array's bytes: a numpy array, except on an accelerator."""
    if isinstance(array, np.ndarray):
        return array.reshape(-1).view(np.uint8)
    if not array.is_cpu:
        return array.view(-1).view(torch.uint8)
    # This view is valid only while `array` lives. Through DLPack it could be read-only.
    return np.ctypeslib.as_array((ctypes.c_uint8 * array.nbytes).from_address(array.data_ptr()))
