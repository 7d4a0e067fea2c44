"""Save and load trees as checksummed msgpack. docs/checkpoints.md gives the format.

The header fixes where every later byte lies. So the reader checks a file's size before it
allocates anything, and several threads can read chunks straight into the arrays.
"""

import os
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import optree
import torch
from torch import Tensor
from xxhash import xxh3_64_digest

from fnlab.checkpoint.arrays import allocate, byte_view, chunk_of
from fnlab.checkpoint.trees import Array, Leaf, decode, encode, shaped_like
from fnlab.core.files import atomic_write
from fnlab.core.tree import Tree, name

VERSION = 1
MAX_HEADER_BYTES = 16 << 20
CHUNK_BYTES = 1 << 20  # Small enough to be hashed while it is still in the processor's cache.

_MAGIC = b"\x85" + b"".join(map(msgpack.packb, ["format", "fnlab-checkpoint", "version"]))
_HEADER, _CHECKSUM, _LEAVES = map(msgpack.packb, ["header", "header_checksum", "leaves"])
# msgpack's widest array and bin prefixes, whose size does not depend on the length.
_PREFIX = struct.Struct(">BI")
_ARRAY, _BIN, _PAIR = 0xDD, 0xC6, b"\x92"
_CHUNK_OVERHEAD = len(_PAIR) + _PREFIX.size + len(msgpack.packb(bytes(8)))
_MAX_READERS, _BYTES_PER_READER = 4, 16 << 20


class CheckpointError(ValueError):
    """A file is damaged, is not a checkpoint, or has a newer format."""


def save(path: str | os.PathLike[str], tree: Tree) -> None:
    """Write a tree to a checkpoint file. The file appears whole or not at all.

    Args:
        path: The file, which is replaced if it exists. Missing folders are made.
        tree: Tensors on any device, numpy arrays, numbers, strings, bytes and `None`, nested in
            dicts, lists, tuples and named tuples. A dict's keys must be strings or integers.

    Raises:
        ValueError: If the tree holds anything else. The message names its path.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(f"{folder}/run.msgpack", {"params": {"w": torch.ones(2)}, "step": 7})
        ...     load(f"{folder}/run.msgpack")
        {'params': {'w': tensor([1., 1.])}, 'step': 7}
    """
    path = Path(path)
    arrays: list[Array] = []
    header = msgpack.packb({"chunk_bytes": CHUNK_BYTES, "tree": encode(tree, arrays)})
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(
            f"cannot save {path}: its structure and Python values take {len(header):,} bytes, "
            f"over the limit of {MAX_HEADER_BYTES:,}; keep long lists and texts in arrays or bytes"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(_MAGIC + msgpack.packb(VERSION) + _HEADER + _PREFIX.pack(_BIN, len(header)))
        file.write(header + _CHECKSUM + _checksum(header, 0))
        file.write(_LEAVES + _PREFIX.pack(_ARRAY, len(arrays)))
        for array in arrays:
            count = array.numel() if isinstance(array, Tensor) else array.size
            starts = _chunk_starts(count, array.itemsize, CHUNK_BYTES)
            file.write(_PREFIX.pack(_ARRAY, len(starts)))
            for start in starts:
                data = chunk_of(array, start, min(start + starts.step, count))
                checksum = _checksum(data, start)
                file.writelines([_PAIR + _PREFIX.pack(_BIN, len(data)), data, checksum])


def load(
    path: str | os.PathLike[str], *, like: Tree = None, device: torch.device | str | None = None
) -> Tree:
    """Read a tree that `save` wrote. Unlike unpickling, this imports nothing and runs no code.

    Args:
        path: The file.
        like: A tree whose paths, shapes and dtypes the file must match. The result then has its
            container types, and each tensor is put on the device of its counterpart.
        device: Where to put all tensors. Without it or `like`, they are put on the CPU.

    Returns:
        The tree, bit for bit as it was saved.

    Raises:
        CheckpointError: If the file is damaged, is not a checkpoint, or has a newer format.
        ValueError: If the file does not match `like`. The message names the first difference.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(f"{folder}/run.msgpack", [torch.ones(2)])
        ...     load(f"{folder}/run.msgpack", like=(torch.zeros(2),))
        (tensor([1., 1.]),)
    """
    path = Path(path)
    paths, found, _ = optree.tree_flatten_with_path(like)
    devices = {
        keys: x.device
        for keys, x in zip(paths, found, strict=True)
        if isinstance(x, Tensor) and not x.is_meta
    }
    with path.open("rb") as file:
        try:
            reader = _Reader(file)
            arrays = [allocate(x, device or devices.get(x.path, "cpu")) for x in reader.leaves]
            reader.fill(arrays)
        except CheckpointError as error:
            raise CheckpointError(f"{path} {error}") from None
    remaining = iter(arrays)
    tree = decode(reader.tree, lambda _: next(remaining))
    return tree if like is None else shaped_like(tree, like, str(path))


class _Reader:
    """An open checkpoint whose header, framing and size have been checked."""

    def __init__(self, file: BufferedReader) -> None:
        self.file, self.size = file, os.fstat(file.fileno()).st_size
        self.leaves: list[Leaf] = []
        self.offsets: list[int] = []
        header = self._header()
        try:
            # A damaged length could make `unpackb` allocate a huge list. `skip` allocates nothing,
            # and fails unless every list really has as many items as it claims.
            unpacker = msgpack.Unpacker()
            unpacker.feed(header)
            unpacker.skip()
            fields = msgpack.unpackb(header)
            self.tree, self.chunk_bytes = fields["tree"], int(fields["chunk_bytes"])
            decode(self.tree, self.leaves.append)
        except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
            raise CheckpointError(f"has an invalid header: {error}") from None
        _expect(file, _LEAVES + _PREFIX.pack(_ARRAY, len(self.leaves)), "its list of leaves")
        for leaf in self.leaves:
            data_bytes = leaf.count * leaf.dtype.itemsize
            if file.tell() + data_bytes > self.size:
                raise CheckpointError(f"is cut short in {name(leaf.path)}")
            chunks = len(_chunk_starts(leaf.count, leaf.dtype.itemsize, self.chunk_bytes))
            _expect(file, _PREFIX.pack(_ARRAY, chunks % 2**32), name(leaf.path))
            self.offsets.append(file.tell())
            if file.seek(data_bytes + chunks * _CHUNK_OVERHEAD, os.SEEK_CUR) > self.size:
                raise CheckpointError(f"is cut short in {name(leaf.path)}")
        if file.tell() != self.size:
            raise CheckpointError("is damaged: it goes on after its last leaf")

    def _header(self) -> bytes:
        file = self.file
        if file.read(len(_MAGIC)) != _MAGIC:
            raise CheckpointError("is not an fnlab checkpoint, or its start is damaged")
        version = int.from_bytes(file.read(1))
        if version > VERSION:
            raise CheckpointError(
                f"has format version {version}, and this fnlab reads {VERSION}: "
                "upgrade fnlab, unless the file is damaged"
            )
        _expect(file, _HEADER + bytes([_BIN]), "its header")
        size = int.from_bytes(file.read(4))
        if version != VERSION or size > MAX_HEADER_BYTES:
            raise CheckpointError("is damaged in its header")
        header = file.read(size)
        _expect(file, _CHECKSUM + _checksum(header, 0), "its header")
        return header

    def fill(self, arrays: list[Array]) -> None:
        """Read every chunk into its array. Threads share the page faults and the hashing."""
        count = min(_MAX_READERS, os.process_cpu_count() or 1, 1 + self.size // _BYTES_PER_READER)
        if count == 1:
            return self._read(self.file, self._chunks(arrays))
        with ExitStack() as stack:
            files = [stack.enter_context(Path(self.file.name).open("rb")) for _ in range(count)]
            if not all(os.path.sameopenfile(f.fileno(), self.file.fileno()) for f in files):
                # The file was replaced meanwhile, and only the first handle has the original.
                return self._read(self.file, self._chunks(arrays))
            views = list(self._chunks(arrays))
            shares = [islice(views, i, None, count) for i in range(count)]
            pool = stack.enter_context(ThreadPoolExecutor(count))
            list(pool.map(self._read, files, shares))  # Raises any error from a thread.

    def _chunks(self, arrays: list[Array]) -> Iterator[tuple[Leaf, int, int, Array]]:
        """Yield each chunk's leaf, offset in the file, first element and destination bytes."""
        for leaf, offset, array in zip(self.leaves, self.offsets, arrays, strict=True):
            data, itemsize = byte_view(array), leaf.dtype.itemsize
            starts = _chunk_starts(leaf.count, itemsize, self.chunk_bytes)
            for start in starts:
                target = data[start * itemsize : (start + starts.step) * itemsize]
                yield leaf, offset, start, target
                offset += len(target) + _CHUNK_OVERHEAD

    @staticmethod
    def _read(file: BufferedReader, chunks: Iterator[tuple[Leaf, int, int, Array]]) -> None:
        for leaf, offset, start, target in chunks:
            data = np.empty(len(target), np.uint8) if isinstance(target, Tensor) else target
            file.seek(offset)
            _expect(file, _PAIR + _PREFIX.pack(_BIN, len(data) % 2**32), name(leaf.path))
            file.readinto(data)
            _expect(file, _checksum(data, start), name(leaf.path))
            if isinstance(target, Tensor):
                target.copy_(torch.from_numpy(data))


def _chunk_starts(count: int, itemsize: int, chunk_bytes: int) -> range:
    """Return the index of the first element of each chunk."""
    return range(0, count, max(1, chunk_bytes // itemsize))


def _checksum(data: Any, start: int) -> bytes:
    # The position seeds the hash, so that two chunks that were swapped are noticed.
    return msgpack.packb(xxh3_64_digest(data, seed=start))


def _expect(file: BufferedReader, expected: bytes, where: str) -> None:
    """Read bytes that must equal `expected`. `where` names that part of the file in an error."""
    got = file.read(len(expected))
    if got != expected:
        raise CheckpointError(
            f"is {'cut short' if len(got) < len(expected) else 'damaged'} in {where}"
        )
