"""Sharding a training state over the ranks, whatever its optimizer.

A step is written for full tensors, and is given them. While it is traced, each elementwise operator
on a gathered tensor is applied to the local shard instead, and the gathers that nothing reads are
then dropped. So Adam's moments are never gathered, and Muon's are gathered one at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fnlab.core import private, tree
from fnlab.core.private import aten
from fnlab.core.tree import Tree
from fnlab.distributed import ranks

MIN_SHARDED_SIZE = 256  # Every rank keeps the whole of a leaf that has fewer elements.

_is_replicated = ContextVar("is_replicated", default=True)


class Layout:
    """Converts between a full state and this rank's shards of it.

    Args:
        state: The full state. Only its shapes and dtypes are kept.
    """

    def __init__(self, state: Tree) -> None:
        self.full_shapes = tree.map(lambda x: x.to("meta"), state)

    def split(self, state: Tree) -> Tree:
        """Return this rank's shard of each large leaf, and each small leaf as it is."""
        return tree.map(lambda x: ranks.LOCAL_SHARD(x) if _is_sharded(x) else x, state)

    def gather(self, shards: Tree, device: torch.device | str | None = None) -> Tree:
        """Undo `split`, moving each leaf to `device` as it arrives. Every rank must call this."""

        def gather_leaf(x: Tensor, full: Tensor) -> Tensor:
            return (ranks.ALL_GATHER(x, full.shape) if _is_sharded(full) else x).to(device)

        return tree.map(gather_leaf, shards, self.full_shapes)

    def shard_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Make `step(*state, batch) -> (*state, metrics)` take and return a sharded state."""

        def sharded_step(*args: Any) -> Any:
            shards, batch = args[:-1], args[-1]
            is_tracing = private.is_tracing()
            with private.intercepting(_ShardPropagation()) if is_tracing else nullcontext():
                *state, metrics = step(*self.gather(shards), batch)
                return *self.split(state), metrics

        return sharded_step


def _is_sharded(full: Tensor) -> bool:
    return full.numel() >= MIN_SHARDED_SIZE


@contextmanager
def rank_local_values() -> Iterator[None]:
    """Mark code whose values differ between the ranks, so that it is not computed on shards."""
    with _is_replicated.set(False):
        yield


class _ShardPropagation:
    """Runs each operator on the local shards of its arguments, where that gives the same result."""

    def __init__(self) -> None:
        self.shards = WeakIdKeyDictionary()  # The shard that each full tensor was gathered from.

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_replicated.get():
            return op(*args, **kwargs)
        if private.mutates(op):  # A full tensor may no longer agree with its shard.
            self.shards.clear()
        if op is ranks.ALL_GATHER:
            return self._gather(*args)
        tensors = [x for x in args if isinstance(x, Tensor) and x.ndim]
        if not any(x in self.shards for x in tensors):
            return op(*args, **kwargs)
        shape = tensors[0].shape
        if op is ranks.LOCAL_SHARD:
            return self.shards[args[0]]
        if op is aten.sum.default:
            shard = self.shards[args[0]]
            if shape.numel() % ranks.size():  # The padding may no longer be zero.
                is_element = ranks.LOCAL_SHARD(torch.ones_like(args[0], dtype=torch.bool))
                shard = shard.where(is_element, 0)
            return ranks.ALL_REDUCE(op(shard, **kwargs))
        elementwise = torch.Tag.pointwise in op.tags or op is aten._to_copy.default
        if elementwise and all(x.shape == shape for x in tensors):
            result = op(*map(self._shard_of, args), **kwargs)
            return tree.map(lambda shard: self._gather(shard, shape), result)
        return op(*args, **kwargs)

    def _shard_of(self, x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.ndim):
            return x
        return self.shards[x] if x in self.shards else ranks.LOCAL_SHARD(x)

    def _gather(self, shard: Tensor, shape: Sequence[int]) -> Tensor:
        full = ranks.ALL_GATHER(shard, shape)
        self.shards[full] = shard
        return full
