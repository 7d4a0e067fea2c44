"""Files of token ids: `.npy`, `.pt` and raw `.bin`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from fnlab.data.arrays import load_arrays

ARRAY_SUFFIXES = (".npy", ".pt", ".pth", ".bin")
BIN_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
CHUNK = 1 << 21  # The number of tokens that are read at once.
MAX_VOCAB_SIZE = 1 << 20
# A file of llm.c has a header of 1,024 bytes, whose first number gives the dtype.
LLM_C_MAGIC = {20240520: "uint16", 20240801: "uint32"}


def is_array(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def read_chunks(path: Path, token_dtype: str | None) -> Iterator[np.ndarray]:
    """The ids in a file, a few million at a time. Rows follow one another."""
    array, mapped = _open(path, token_dtype)
    rows = max(1, CHUNK // max(1, array[:1].size))
    for start in range(0, len(array) if array.size else 0, rows):
        if start and mapped:  # Mapping the file again frees the pages that were read.
            array, _ = _open(path, token_dtype)
        yield array[start : start + rows].ravel()


def largest_id(path: Path, token_dtype: str | None) -> int:
    """The largest id in a file, once every value is known to be a plausible id."""
    largest = 0
    for chunk in read_chunks(path, token_dtype):
        largest = max(largest, int(chunk.max()))
        if (least := int(chunk.min())) < 0 or largest >= MAX_VOCAB_SIZE:
            hint = "; check token_dtype" if path.suffix.lower() == ".bin" else ""
            raise ValueError(
                f"{path} holds {least if least < 0 else largest}, "
                f"but a token id is from 0 to {MAX_VOCAB_SIZE - 1:,}{hint}"
            )
    return largest


def _open(path: Path, token_dtype: str | None) -> tuple[np.ndarray, bool]:
    """A file's ids, and whether they are memory-mapped."""
    saved = _open_bin(path, token_dtype) if path.suffix.lower() == ".bin" else load_arrays(path)
    if isinstance(saved, dict):
        names = [name for name, value in saved.items() if isinstance(value, torch.Tensor)]
        if len(names) != 1:
            found = ", ".join(map(str, names))[:100] or "none"
            raise ValueError(f"{path} should hold one tensor of token ids, but has: {found}")
        saved = saved[names[0]]
    try:
        array = saved if isinstance(saved, np.ndarray) else torch.as_tensor(saved).numpy()
    except TypeError, ValueError, RuntimeError:
        raise ValueError(f"{path} should hold one tensor of integer token ids") from None
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{path} holds {array.dtype} values, but token ids are integers")
    mapped = isinstance(saved, np.ndarray | torch.Tensor)
    return array.reshape(-1) if array.flags.c_contiguous else array, mapped


def _open_bin(path: Path, token_dtype: str | None) -> np.ndarray:
    if token_dtype not in (None, *BIN_DTYPES):
        raise ValueError(f"token_dtype is one of {', '.join(BIN_DTYPES)}, not {token_dtype!r}")
    with path.open("rb") as file:
        head = file.read(1 << 16)
    if head.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        raise ValueError(f"{path} is not raw ids: name it .npy or .pt, after what saved it")
    declared = LLM_C_MAGIC.get(int.from_bytes(head[:4], "little")) if len(head) >= 1024 else None
    offset = 1024 if declared else 0
    dtype = np.dtype(declared or token_dtype or "uint16").newbyteorder("<")
    size = path.stat().st_size - offset
    if size % dtype.itemsize:
        raise ValueError(f"{path}: {size:,} bytes are not whole {dtype.name} ids; set token_dtype")
    if not (declared or token_dtype) and (likely := _other_dtype(head)):
        raise ValueError(
            f"{path} looks like {likely} ids, not uint16: set token_dtype to say which"
        )
    return np.memmap(path, dtype, "r", offset) if size else np.empty(0, dtype)


def _other_dtype(head: bytes) -> str | None:
    """Guess the dtype of a raw file from its first bytes, if they do not look like uint16."""
    words = np.frombuffer(head, "<u2")
    if len(words) < 16 or not words.any():
        return None
    # In wider ids every second word is a high half: zero, or tiny beside the low one.
    if int(words[1::2].max()) * 4096 <= int(words[::2].max()):
        return "uint32" if words[2::4].any() else "int64"
    # In single bytes, the even and odd places have the same distribution.
    low, high = (np.bincount(half, minlength=256) for half in (words & 255, words >> 8))
    alike = np.abs(low - high).sum() < 0.3 * len(words)
    return "uint8" if alike or (head.isascii() and min(head) >= ord("\t")) else None
