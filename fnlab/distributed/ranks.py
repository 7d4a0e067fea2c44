"""Several processes on `torch.distributed`, and the collectives that a compiled step can hold.

No rank's number is traced into a graph, so all ranks run the same kernels in the same order.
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

BUCKET = 2**23  # Elements that are reduced in one call.
PATIENCE = datetime.timedelta(hours=6)  # The others wait while rank 0 validates.

_spread = ContextVar("spread", default=False)
# The gloo group made beside a user's default group. torch keeps both alive until it destroys them.
_cpu_groups = weakref.WeakKeyDictionary[Any, Any]()


def join() -> None:
    """Under `torchrun`, meet the other ranks, unless the program has done so."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        return
    # Imported later, it would keep the group's threads alive, and they would abort the exit.
    importlib.import_module("torch.distributed.nn")
    backend, local = "gloo", int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    one_each = torch.accelerator.device_count() >= local
    if one_each and (device := find_device()).type not in ("cpu", "mps"):
        torch.accelerator.set_device_index(device)
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    store, rank, world = next(dist.rendezvous("env://", timeout=PATIENCE))
    # torchrun's store outlives a restart, and holds the addresses of the ranks that died.
    store = dist.PrefixStore(f"fnlab{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=PATIENCE)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def spread(on: bool = True) -> Iterator[None]:
    """Inside, a step from `make_step` shares its batch among the ranks, if there are several."""
    if on:
        join()
    token = _spread.set(on and dist.is_available() and dist.is_initialized())
    try:
        yield
    finally:
        _spread.reset(token)


def size() -> int:
    return dist.get_world_size() if _spread.get() else 1


def index() -> int:
    return dist.get_rank() if _spread.get() else 0


def stay_on_the_gpu() -> bool:
    """Whether the collectives on CUDA tensors, if any, need nothing of the CPU."""
    return size() == 1 or "cuda:nccl" in dist.get_backend_config()


def _cpu_group() -> Any:
    """The group for Python values. A user's own NCCL group cannot carry tensors on the CPU."""
    if "cpu:" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _cpu_groups:
        group = dist.new_group(backend="gloo", timeout=PATIENCE)
        _cpu_groups[dist.group.WORLD] = weakref.ref(group)
    return _cpu_groups[dist.group.WORLD]()


def on_any(condition: bool) -> bool:
    """Whether the condition holds on any rank. It is cheap enough to ask at every step."""
    if size() == 1:
        return condition
    count = torch.tensor(int(condition), device="cpu")
    dist.all_reduce(count, group=_cpu_group())
    return bool(count)


def from_first(value: Any) -> Any:
    """Rank 0's Python value."""
    held = [value]
    if size() > 1:
        dist.broadcast_object_list(held, src=0, group=_cpu_group(), device=torch.device("cpu"))
    return held[0]


def from_all(value: Any) -> list[Any]:
    """Each rank's Python value."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group=_cpu_group())
    return values


def require_same(values: Tree, message: str) -> None:
    """Refuse tensors whose sums differ between the ranks."""
    if size() > 1:
        sums = torch.tensor(
            [x.detach().cpu().double().nansum() for x in tree.split_tensors(values)[0]]
        )
        if not all(torch.allclose(x, sums, 1e-4, 1e-6, True) for x in from_all(sums)):
            raise ValueError(message)


def summed(values: Tree) -> Tree:
    """The sum of a tree over the ranks, taken in buckets."""
    leaves, spec = tree.flatten(values)
    buckets: dict[tuple[torch.dtype, int], list[int]] = {}
    filled = 0
    for i, x in enumerate(leaves):
        buckets.setdefault((x.dtype, filled // BUCKET), []).append(i)
        filled += x.numel()
    for members in buckets.values():
        total = SUM(torch.cat([leaves[i].flatten() for i in members]))
        for i, x in zip(members, total.split([leaves[i].numel() for i in members]), strict=True):
            leaves[i] = x.reshape(leaves[i].shape)
    return tree.unflatten(spec, leaves)


def joined(rows: Tensor) -> Tensor:
    """All ranks' rows, in the order of the ranks."""
    return rows if size() == 1 else WHOLE(rows.flatten(), [size() * len(rows), *rows.shape[1:]])


def _sum(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def _length(x: Tensor) -> int:
    return -(-x.numel() // dist.get_world_size())


def _own(x: Tensor) -> Tensor:
    part = x.flatten()[dist.get_rank() * _length(x) :][: _length(x)]
    return F.pad(part, (0, _length(x) - len(part)))


def _whole(part: Tensor, shape: list[int]) -> Tensor:
    parts = part.new_empty(dist.get_world_size(), len(part))
    dist.all_gather(list(parts.view(torch.uint8)), part.contiguous().view(torch.uint8))
    return parts.flatten()[: math.prod(shape)].view(shape)


SUM = private.define("ranks_sum(Tensor x) -> Tensor", _sum, lambda x: x.new_empty(x.shape))
# A rank's equal part of the flattened tensor, padded with zeros; and the way back.
OWN = private.define("ranks_own(Tensor x) -> Tensor", _own, lambda x: x.new_empty(_length(x)))
WHOLE = private.define(
    "ranks_whole(Tensor part, int[] shape) -> Tensor", _whole, lambda x, shape: x.new_empty(shape)
)
COLLECTIVES = (SUM, WHOLE)  # The operators that communicate.
