"""Several processes on `torch.distributed`, and the collectives that a compiled step can hold.

Outside `spread`, every function here acts as if there were one rank. No rank's number is traced
into a graph, so all ranks run the same kernels in the same order.
"""

import atexit
import datetime
import importlib
import math
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import private, tree
from fnlab.core.devices import find_device
from fnlab.core.tree import Tree

BUCKET_SIZE = 2**23  # About how many elements are reduced in one call.
TIMEOUT = datetime.timedelta(hours=6)  # The other ranks wait while rank 0 validates.

_is_spread = ContextVar("is_spread", default=False)
# The gloo group made beside a user's default group. torch keeps both alive until it destroys them.
_cpu_groups = weakref.WeakKeyDictionary[Any, Any]()


@contextmanager
def spread(on: bool = True) -> Iterator[None]:
    """Inside this context, a step from `make_step` splits its batch among the ranks.

    Every rank passes the same whole batch. Each computes the gradient of its share of the rows,
    and all apply the same update. Under `torchrun` the process group is created on first use,
    unless the program has made its own. In a single process nothing changes. `fit` and `sweep`
    enter this context themselves, so only a training loop of your own needs it.

    Args:
        on: Pass false to let each rank work alone again, inside an outer `spread`.

    Example:
        >>> import fnlab
        >>> init, step = fnlab.make_step(
        ...     lambda params, x, key: ((x @ params).mean(), {}), fnlab.optim.sgd(0.5)
        ... )
        >>> params = torch.zeros(2)
        >>> with spread():
        ...     params, _, _ = step(params, init(params, fnlab.random.key(0)), torch.ones(4, 2))
        >>> params
        tensor([-0.5000, -0.5000])
    """
    if on:
        _init_process_group()
    with _is_spread.set(on and dist.is_available() and dist.is_initialized()):
        yield


def _init_process_group() -> None:
    """Under `torchrun`, connect to the other ranks, unless the program has done so."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        return
    # If this were imported later, it would keep the group's threads alive, and abort the exit.
    importlib.import_module("torch.distributed.nn")
    backend = "gloo"
    ranks_on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    has_device_for_each = torch.accelerator.device_count() >= ranks_on_this_machine
    if has_device_for_each and (device := find_device()).type not in ("cpu", "mps"):
        torch.accelerator.set_device_index(device)
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    store, rank, world = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # torchrun's store outlives a restart, and holds the addresses of the ranks that died.
    store = dist.PrefixStore(f"fnlab{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=TIMEOUT)
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def size() -> int:
    """Return the world size: the number of ranks."""
    return dist.get_world_size() if _is_spread.get() else 1


def index() -> int:
    """Return this process's rank."""
    return dist.get_rank() if _is_spread.get() else 0


def collectives_are_capturable() -> bool:
    """Whether a CUDA graph can hold the collectives. gloo's would pass through the CPU."""
    return size() == 1 or "cuda:nccl" in dist.get_backend_config()


def _cpu_group() -> dist.ProcessGroup | None:
    """Return the group for Python values. A user's own NCCL group cannot carry CPU tensors."""
    if "cpu:" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _cpu_groups:
        group = dist.new_group(backend="gloo", timeout=TIMEOUT)
        _cpu_groups[dist.group.WORLD] = weakref.ref(group)
    return _cpu_groups[dist.group.WORLD]()


def on_any(condition: bool) -> bool:
    """Whether the condition holds on any rank. It is cheap enough to ask at every step."""
    if size() == 1:
        return condition
    count = torch.tensor(int(condition), device="cpu")
    dist.all_reduce(count, group=_cpu_group())
    return bool(count)


def broadcast_object[T](value: T) -> T:
    """Return rank 0's Python value on every rank."""
    values = [value]
    if size() > 1:
        dist.broadcast_object_list(values, src=0, group=_cpu_group(), device=torch.device("cpu"))
    return values[0]


def all_gather_object[T](value: T) -> list[T]:
    """Return every rank's Python value, in the order of the ranks."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group=_cpu_group())
    return values


def require_same(values: Tree, message: str) -> None:
    """Raise a `ValueError` with this message if any tensor's sum differs between the ranks."""
    if size() == 1:
        return
    tensors, _ = tree.split_tensors(values)
    sums = torch.tensor([x.detach().cpu().double().nansum() for x in tensors])
    for other in all_gather_object(sums):
        if not torch.allclose(other, sums, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise ValueError(message)


def all_reduce_tree(values: Tree) -> Tree:
    """Sum a tree of tensors over the ranks. Leaves of one dtype are sent together, in buckets."""
    leaves, spec = tree.flatten(values)
    buckets: dict[tuple[torch.dtype, int], list[int]] = {}
    offset = 0
    for i, x in enumerate(leaves):
        buckets.setdefault((x.dtype, offset // BUCKET_SIZE), []).append(i)
        offset += x.numel()
    for members in buckets.values():
        total = ALL_REDUCE(torch.cat([leaves[i].flatten() for i in members]))
        for i, x in zip(members, total.split([leaves[i].numel() for i in members]), strict=True):
            leaves[i] = x.reshape(leaves[i].shape)
    return tree.unflatten(spec, leaves)


def all_gather_rows(rows: Tensor) -> Tensor:
    """Concatenate each rank's `(n, ...)` tensor into one of shape `(size() * n, ...)`."""
    if size() == 1:
        return rows
    return ALL_GATHER(rows.flatten(), [size() * len(rows), *rows.shape[1:]])


def _all_reduce(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def _shard_length(x: Tensor) -> int:
    return math.ceil(x.numel() / dist.get_world_size())


def _local_shard(x: Tensor) -> Tensor:
    length = _shard_length(x)
    start = dist.get_rank() * length
    shard = x.flatten()[start : start + length]
    return F.pad(shard, (0, length - len(shard)))


def _all_gather(shard: Tensor, shape: list[int]) -> Tensor:
    shards = shard.new_empty(dist.get_world_size(), len(shard))
    # Every back end can send bytes, but not every dtype.
    dist.all_gather(list(shards.view(torch.uint8)), shard.contiguous().view(torch.uint8))
    return shards.flatten()[: math.prod(shape)].view(shape)


# These are operators, so that a traced graph holds each as one node.

# The sum of a tensor over the ranks.
ALL_REDUCE = private.define(
    "ranks_all_reduce(Tensor x) -> Tensor", _all_reduce, lambda x: x.new_empty(x.shape)
)
# This rank's equal part of the flattened tensor, padded with zeros. Nothing is communicated.
LOCAL_SHARD = private.define(
    "ranks_local_shard(Tensor x) -> Tensor", _local_shard, lambda x: x.new_empty(_shard_length(x))
)
# The inverse of `LOCAL_SHARD`: the full tensor of this shape, from every rank's shard.
ALL_GATHER = private.define(
    "ranks_all_gather(Tensor shard, int[] shape) -> Tensor",
    _all_gather,
    lambda shard, shape: shard.new_empty(shape),
)
COLLECTIVES = (ALL_REDUCE, ALL_GATHER)
