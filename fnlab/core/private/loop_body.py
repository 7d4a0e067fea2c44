"""A loop's body as nodes of the graph that `jit` is tracing, which can be compared and copied."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.utils import _python_dispatch

from fnlab.core import private, tree
from fnlab.core.printing import PRINT
from fnlab.core.private import aten, tracing
from fnlab.core.private.memo import nodes_after


class LoopBody:
    """The nodes that compute one iteration.

    Args:
        inputs: The tensors that the loop's first marker has just returned.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        mode: Any = proxy_tensor.get_proxy_mode()
        self._tracer = mode.tracer
        self._inputs = self._nodes_of(inputs)
        self._begin = self._inputs[0].all_input_nodes[0]
        self._runs: list[list[fx.Node]] = []

    @contextmanager
    def recording(self, detached: Iterable[Tensor]) -> Iterator[None]:
        """Record one run of the body's Python code. The first run is the one that is kept.

        A closed-over tensor gets its nodes where it is first used, which is in one run only. Those
        nodes are moved to before the loop.

        Args:
            detached: After the block, the tensors that were detached from closed-over ones.
        """
        previous = self._last_node()
        yield
        nodes, aliases = nodes_after(previous), set[fx.Node]()
        for node in self._nodes_of(detached):
            while node.target in (aten.alias.default, aten.detach.default):
                aliases.add(node)
                node = node.all_input_nodes[0]
        inside = {*self._inputs, *nodes}
        for node in nodes:
            introduces = any(x.target is tracing._CLOSED_OVER for x in (node, *node.users))
            if introduces or (node in aliases and node.args[0] not in inside):
                self._begin.prepend(node)
                inside.remove(node)
        self._runs.append([node for node in nodes if node in inside])

    def merge_runs(self) -> bool:
        """Remove the second run if it computed the same as the first, and return whether it did."""
        first, second = self._runs
        if len(first) != len(second):
            return False
        twins = dict(zip(second, first, strict=True))
        if any(self._describe(a, {}) != self._describe(b, twins) for b, a in twins.items()):
            return False
        for traced in self._tracer.tensor_tracker.values():  # Python may have kept some tensors.
            traced.proxy.node = twins.get(traced.proxy.node, traced.proxy.node)
        for node in reversed(second):
            node.graph.erase_node(node)
        return True

    def is_repeatable(self) -> bool:
        """Whether a copy of the body, traced now, would compute what the body did."""
        nodes = self._runs[0]
        outside = {x for node in (self._begin, *nodes) for x in node.all_input_nodes} - {*nodes}
        written = (
            private.written_arguments(node.target, node.args, node.kwargs)
            for node in nodes_after(self._begin)
            if private.mutates(node.target)
        )
        targets: list[fx.Node] = []
        fx.map_arg(list(written), targets.append)
        return _storages(outside).isdisjoint(_storages(targets)) and not any(map(_draws, nodes))

    @contextmanager
    def repeated(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """Copy the body for other inputs. In the block, its tensors stand for those of the copy."""
        copies = dict(zip(self._inputs, self._nodes_of(inputs), strict=True))
        for node in self._runs[0]:
            if node.target is not PRINT:  # The forward loop has printed already.
                copies[node] = node.graph.node_copy(node, lambda x: copies.get(x, x))
        previous = self._last_node()
        yield
        for node in nodes_after(previous):
            for x in node.all_input_nodes:
                if x in copies:
                    node.replace_input_with(x, copies[x])

    def _describe(self, node: fx.Node, twins: dict[fx.Node, fx.Node]) -> str:
        """What a node computes, in terms of the first run's nodes."""
        if node.op == "get_attr":
            with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
                value = getattr(self._tracer.root, str(node.target))
                return repr((value.dtype, value.tolist()))
        return repr((node.target, fx.map_arg((node.args, node.kwargs), lambda x: twins.get(x, x))))

    def _nodes_of(self, tensors: Iterable[Tensor]) -> list[fx.Node]:
        return [self._tracer.tensor_tracker[x].proxy.node for x in tensors]

    def _last_node(self) -> fx.Node:
        return next(iter(reversed(self._tracer.graph.nodes)))


def _storages(nodes: Iterable[fx.Node]) -> set[torch.UntypedStorage]:
    values, _ = tree.split_tensors([node.meta.get("val") for node in nodes])
    return {x.untyped_storage() for x in values}


def _draws(node: fx.Node) -> bool:
    """Whether the node draws from torch's global generator. Attention does so only for dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = [x.name for x in private.schema(node.target).arguments]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return "dropout_p" not in names or bool(given.get("dropout_p"))
