"""A shortcut through the tracer, for an operator that it has seen on tensors of the same shapes.

torch's tracer takes about half a millisecond for each operator. A deep model and its optimizer call
the same few operators over and over, and for those it is enough to copy the first call's node.
"""

import operator
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fnlab.core.private import compat

_NUMBERS = (bool, int, float, str, types.NoneType)
_CONSTANTS = frozenset({*_NUMBERS, torch.dtype, torch.device, torch.layout, torch.memory_format})


class _Unusual(Exception):
    """This call needs the whole tracer."""


class _Recorded(NamedTuple):
    """What the tracer made of a call."""

    node: fx.Node
    items: list[fx.Node]  # If the operator has several results, the nodes that unpack them.
    is_view: bool  # Whether the results share the memory of the first argument.


def _call(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


@compat.or_else(lambda: _call)
def operator_runner() -> Callable[..., Any]:
    """Return `run(op, *args, **kwargs)`, for a dispatch mode inside `make_fx` on fake tensors."""
    return _Memo() if compat.is_tested() else _call


class _Memo:
    def __init__(self) -> None:
        from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
        from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode

        self.fake_type, self.as_meta_tensors = FakeTensor, in_kernel_invocation_manager
        self.slot_type, self.get_mode = _ProxyTensor, get_proxy_mode
        self.operator_type, self.device_query = torch._ops.OpOverload, torch.ops.prim.device.default
        self.calls: dict[Hashable, _Recorded | None] = {}

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op is self.device_query and type(args[0]) is self.fake_type:
            return args[0].fake_device
        mode = self.get_mode()
        if mode is None or not isinstance(op, self.operator_type):
            return op(*args, **kwargs)
        tracer: Any = mode.tracer
        key: list[Any] = [op, torch.get_default_dtype(), *kwargs]
        with torch._C.DisableTorchFunction():
            try:
                node_args = self._describe(args, tracer, key)
                node_kwargs = {name: self._describe(x, tracer, key) for name, x in kwargs.items()}
            except _Unusual:
                key = []
            if recorded := self.calls.get(tuple(key)):
                return self._repeat(recorded, tracer, node_args, node_kwargs, args)
        last = tracer.graph._root.prev
        result = op(*args, **kwargs)
        if key and tuple(key) not in self.calls:
            self.calls[tuple(key)] = self._record(op, args, kwargs, result, last.next)
        return result

    def _describe(self, x: Any, tracer: Any, key: list[Any]) -> Any:
        """Add all that the tracer knows of an argument to `key`, and return its form in a graph."""
        kind = type(x)
        if kind in _CONSTANTS:
            key += kind, x
            return x
        if kind in (list, tuple):
            key.append(len(x))
            return kind([self._describe(item, tracer, key) for item in x])
        slot = tracer.tensor_tracker.get(x) if kind is self.fake_type else None
        # The tracer computes with the values of small constants.
        if not slot or slot.constant is not None or x.constant is not None or not _is_dense(x):
            raise _Unusual
        key += x.shape, x.stride(), x.storage_offset(), x.dtype, x.fake_device
        return slot.proxy.node

    def _record(
        self, op: Any, args: Any, kwargs: Any, result: Any, node: fx.Node
    ) -> _Recorded | None:
        """Describe a call that has just added `node`, unless repeating it would take more."""
        if op._schema.is_mutable or node.target is not op:
            return None
        items = nodes_after(node)
        results = result if type(result) in (list, tuple) else [result]
        tensors = [x for x in results if x is not None]
        if not tensors or any(item.target is not operator.getitem for item in items):
            return None
        if any(type(x) is not self.fake_type or not _is_dense(x) for x in tensors):
            return None
        if any(x.constant is not None for x in tensors):
            return None
        inputs = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        storages = {x.untyped_storage() for x in tensors}
        if storages.isdisjoint(x.untyped_storage() for x in inputs):
            is_new = len(storages) == len(tensors) and not any(x.storage_offset() for x in tensors)
            return _Recorded(node, items, False) if is_new else None
        is_view = len(inputs) == 1 and inputs[0] is args[0] and len(storages) == 1
        if is_view and all(x is not args[0] and x.dtype == args[0].dtype for x in tensors):
            return _Recorded(node, items, True)
        return None

    def _repeat(
        self, recorded: _Recorded, tracer: Any, node_args: Any, node_kwargs: Any, args: Any
    ) -> Any:
        def copy(original: fx.Node, name: str, args: Any, kwargs: Any) -> fx.Node:
            node = tracer.graph.create_node("call_function", original.target, args, kwargs, name)
            node.meta = original.meta.copy()
            return node

        def result_of(node: fx.Node) -> Tensor | None:
            if (like := node.meta.get("val")) is None:
                return None
            shape, strides = like.shape, like.stride()
            if recorded.is_view:
                with self.as_meta_tensors(like.fake_mode), torch.no_grad():
                    meta = args[0].detach().as_strided(shape, strides, like.storage_offset())
            else:
                with torch._C._DisableTorchDispatch():
                    meta = torch.empty_strided(shape, strides, dtype=like.dtype, device="meta")
            fake = self.fake_type(like.fake_mode, meta, like.fake_device)
            # `LoopBody` tells from the storages of the nodes' values which ones share memory.
            node.meta["val"] = self.fake_type(like.fake_mode, meta, like.fake_device)
            tracer.tensor_tracker[fake] = self.slot_type(fx.Proxy(node, tracer), None)
            return fake

        first: Any = recorded.node
        node = copy(first, first.target.overloadpacket.__name__, node_args, node_kwargs)
        if not recorded.items:
            return result_of(node)
        items = [copy(item, "getitem", (node, item.args[1]), {}) for item in recorded.items]
        kind = type(first.meta["val"])
        results = kind(map(result_of, items))
        node.meta["val"] = kind(item.meta.get("val") for item in items)
        return results


def nodes_after(node: fx.Node) -> list[fx.Node]:
    """Return the nodes from the one after this to the end of the graph."""
    nodes = []
    while (node := node.next).op != "root":
        nodes.append(node)
    return nodes


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not (x.is_conj() or x.is_neg())
