"""A step on a state of which each rank keeps a part, whatever its optimizer.

The step is written for whole tensors, and is given them. While it is traced, each elementwise
operator on such a tensor is moved onto the part, and the gathers that nothing reads are dropped.
So Adam's moments are never gathered, and Muon's are, one at a time.
"""

from collections.abc import Callable, Iterator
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

SMALL = 256  # Elements under which every rank keeps the whole leaf.

_replicated = ContextVar("replicated", default=True)


class Layout:
    """The shapes of a state's whole leaves."""

    def __init__(self, state: Tree) -> None:
        self.like = tree.map(lambda x: x.to("meta"), state)

    def split(self, state: Tree) -> Tree:
        return tree.map(lambda x: x if x.numel() < SMALL else ranks.OWN(x), state)

    def gather(self, parts: Tree, device: torch.device | str | None = None) -> Tree:
        def whole(x: Tensor, like: Tensor) -> Tensor:
            return (x if like.numel() < SMALL else ranks.WHOLE(x, like.shape)).to(device)

        return tree.map(whole, parts, self.like)

    def on_parts(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step(*state, batch) -> (*state, metrics)`, from parts to parts."""

        def run(*args: Any) -> Any:
            with private.intercepting(_Localizer()) if private.is_tracing() else nullcontext():
                *state, metrics = step(*self.gather(args[:-1]), args[-1])
                return *self.split(state), metrics

        return run


@contextmanager
def differing() -> Iterator[None]:
    """Inside, values differ between the ranks, so none can be put together from their parts."""
    token = _replicated.set(False)
    try:
        yield
    finally:
        _replicated.reset(token)


class _Localizer:
    def __init__(self) -> None:
        self.parts = WeakIdKeyDictionary()  # Of gathered tensors, and of what was made from them.

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor) and x.ndim]
        if private.mutates(op) and _replicated.get():
            self.parts.clear()
        if op is ranks.WHOLE and _replicated.get():
            return self._whole(*args)
        if not (_replicated.get() and any(x in self.parts for x in tensors)):
            return op(*args, **kwargs)
        shape = tensors[0].shape
        if op is ranks.OWN:
            return self.parts[args[0]]
        if op is aten.sum.default:
            part = self.parts[args[0]]
            if shape.numel() % ranks.size():
                part = part.where(ranks.OWN(torch.ones_like(args[0], dtype=torch.bool)), 0)
            return ranks.SUM(op(part, **kwargs))
        elementwise = torch.Tag.pointwise in op.tags or op is aten._to_copy.default
        if elementwise and all(x.shape == shape for x in tensors):
            result = op(*map(self._part, args), **kwargs)
            return tree.map(lambda part: self._whole(part, shape), result)
        return op(*args, **kwargs)

    def _part(self, x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.ndim):
            return x
        return self.parts[x] if x in self.parts else ranks.OWN(x)

    def _whole(self, part: Tensor, shape: Any) -> Tensor:
        whole = ranks.WHOLE(part, shape)
        self.parts[whole] = part
        return whole
