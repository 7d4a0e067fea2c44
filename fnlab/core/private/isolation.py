"""Cutting the autograd graph of a piece of code off from the tensors that the code closes over."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from fnlab.core import private, tree
from fnlab.core.private import compat, modules, tracing


@compat.or_else(lambda: False)
def is_plain_autograd() -> bool:
    """Whether no transform, forward-mode gradient or checkpoint is active around the caller."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return not (private.transforms() or tracing.has_dual_tensors() or hooks)


def history(outputs: Iterable[Tensor]) -> set[Node]:
    """The autograd nodes that a backward pass from `outputs` reaches. None may be a leaf."""
    found: set[Node] = set()
    pending: list[Any] = [x.grad_fn for x in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += (parent for parent, _ in node.next_functions)
    return found


def leaf_ids(nodes: Iterable[Any]) -> set[int]:
    """The ids of the leaves whose gradients these autograd nodes accumulate."""
    return {id(node.variable) for node in nodes if not node.next_functions}


class Isolation(TorchFunctionMode):
    """Gives torch's functions a new leaf in place of each older tensor that requires a gradient.

    Args:
        inputs: The leaves that the code is given, which are not replaced.

    Attributes:
        originals: By id, the tensors that were replaced.
        leaves: By the id of its original, each replacement.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.originals: dict[int, Tensor] = {}
        self.leaves: dict[int, Tensor] = {}
        self._inputs = inputs
        self._own: dict[int, Tensor] = {}  # By id, the leaves that are not replaced.
        self._outer = [mode for mode in private.function_modes() if isinstance(mode, Isolation)]
        self._first_node = torch.autograd._get_sequence_nr()
        self._ran_backward = False
        for leaf in inputs:
            self._add_own(leaf)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Act below all other function modes, since some recognize tensors by their identity."""
        run_backward = torch.autograd.graph._engine_run_backward

        def noting_backward(*args: Any, **kwargs: Any) -> Any:
            self._ran_backward |= private.tracing_for_jit.get()  # It is false in other threads.
            return run_backward(*args, **kwargs)

        overrides: Any = torch.overrides
        others = [overrides._pop_mode() for _ in private.function_modes()]
        for mode in (self, *reversed(others)):
            overrides._push_mode(mode)
        try:
            with mock.patch("torch.autograd._engine_run_backward", noting_backward):
                yield
        finally:
            for _ in range(len(others) + 1):
                overrides._pop_mode()
            for mode in reversed(others):
                overrides._push_mode(mode)

    def is_complete(self, outputs: list[Tensor]) -> bool:
        """Whether the gradients of the inputs and the new leaves are all that `outputs` need.

        They are not if an `autograd.Function` or a transform took an older tensor, which no mode
        sees. A hook on a leaf, or a backward pass in the code, would miss the rest of the graph.
        """
        leaves = [*self._inputs, *self.leaves.values()]
        if self._ran_backward or any(map(modules.gradient_hooks, leaves)):
            return False
        return all(map(self._is_new, history(outputs)))

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_grad_enabled() or private.transforms():
            return fn(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            given = tree.split_tensors((args, kwargs))[0]
            older = [x for x in given if x.requires_grad and self._is_older(x)]
            leaves = {id(x): self._leaf_for(x) for x in older}
        if leaves:
            args, kwargs = tree.map_tensors(lambda x: leaves.get(id(x), x), (args, kwargs))
        result = fn(*args, **(kwargs or {}))
        # A function such as `contiguous` may return its argument, and a new leaf must not escape.
        originals = {id(leaves[id(x)]): x for x in older}
        if any(id(x) in originals for x in tree.leaves(result)):
            return tree.map_tensors(lambda x: originals.get(id(x), x), result)
        return result

    def _is_new(self, node: Any) -> bool:
        if not node.next_functions:
            return id(node.variable) in self._own
        return node._sequence_nr() >= self._first_node

    def _is_older(self, x: Tensor) -> bool:
        return id(x) not in self._own if x.grad_fn is None else not self._is_new(x.grad_fn)

    def _leaf_for(self, x: Tensor) -> Tensor:
        if id(x) not in self.leaves:
            self.originals[id(x)], self.leaves[id(x)] = x, x.detach().requires_grad_()
            self._add_own(self.leaves[id(x)])
        return self.leaves[id(x)]

    def _add_own(self, leaf: Tensor) -> None:
        for mode in (self, *self._outer):  # It is new to the isolated code around this one, too.
            mode._own[id(leaf)] = leaf
