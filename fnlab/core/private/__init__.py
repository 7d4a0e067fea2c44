"""Every use of torch's private APIs. A new torch release should break this package or none."""

import gc
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.fx.config
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

_functorch: Any = torch._C._functorch
_library = torch.library.Library("fnlab", "DEF")
aten = torch.ops.aten


def transforms() -> list[str]:
    """The `torch.func` transforms around the caller, such as `["Vmap", "Grad"]`."""
    if torch.compiler.is_dynamo_compiling():  # Asking would break torch.compile's graph.
        return []
    return [layer.key().name for layer in _functorch.get_interpreter_stack() or ()]


def is_tracing() -> bool:
    """Whether the caller is being recorded into a graph."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def intercepting(handler: Callable[..., Any]) -> Any:
    """A context in which `handler(op, *args, **kwargs)` runs each ATen operator, backward too."""
    return _Intercepting(handler)


class _Intercepting(TorchDispatchMode):
    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(op, *args, **(kwargs or {}))


def mutates(op: Any) -> bool:
    return hasattr(op, "_schema") and op._schema.is_mutable


def without_dispatch(fn: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body under a function mode."""
    names = {**fn.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(fn.__code__, names, fn.__name__, fn.__defaults__)


def below_vmap(fn: Callable[[list[Tensor]], list[Tensor]], xs: list[Tensor]) -> list[Tensor]:
    """Call `fn` on the plain tensors behind `xs`, which get one leading axis for each `vmap`."""
    stack = _functorch.get_interpreter_stack() or ()  # Must outlive the pointers into it.
    layers = [_functorch.CVmapInterpreterPtr(x) for x in stack]
    for layer in reversed(layers):
        xs = [_functorch._remove_batch_dim(x, layer.level(), layer.batchSize(), 0) for x in xs]
    xs = fn(xs)
    for layer in layers:
        xs = [_functorch._add_batch_dim(x, 0, layer.level()) for x in xs]
    return xs


def define(schema: str, run: Callable[..., Any] | None, shapes: Callable[..., Any]) -> Any:
    """An operator that a traced graph holds as one node, and that calls `run`."""
    name = _library.define(schema)
    _library.impl(name, shapes, "Meta")
    if run:
        _library.impl(name, run, "CompositeExplicitAutograd")
    return getattr(torch.ops.fnlab, name).default


# A copy that compiled code must really make.
STORE = define("stored(Tensor x) -> Tensor", torch.clone, torch.empty_like)


# Inductor would make it a scatter, whose deterministic form adds a token's repeats one by one.
EMBEDDING_BACKWARD = define(
    "embedding_backward(Tensor grad, Tensor ids, int rows, int padding, bool scaled) -> Tensor",
    aten.embedding_dense_backward,
    lambda grad, ids, rows, *_: grad.new_empty(rows, grad.shape[-1]),
)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one kernel for each dtype."""
    for dtype in {x.dtype for x in targets}:
        to, of = ([x for x in part if x.dtype == dtype] for part in (targets, sources))
        torch._foreach_copy_(to, of)


def flash_forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The CPU's fused attention, with the log of each softmax's denominator."""
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)


def flash_backward(*tensors: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v from the output's gradient, q, k, v and `flash_forward`'s two."""
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(*tensors, 0.0, False, attn_mask=bias)


@contextmanager
def deterministic(on: bool = True) -> Iterator[None]:
    """torch's deterministic kernels, without the public switch's import of the compiler. An
    operator that has none warns, unless the user has asked for an error."""
    c: Any = torch._C
    enabled, warn = c._get_deterministic_algorithms(), c._get_deterministic_algorithms_warn_only()
    fill = c._get_deterministic_fill_uninitialized_memory()
    c._set_deterministic_algorithms(on, warn_only=warn or not enabled)
    c._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        c._set_deterministic_algorithms(enabled, warn_only=warn)
        c._set_deterministic_fill_uninitialized_memory(fill)


def trace(fn: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> GraphModule:
    """Record `fn` as a graph of ATen operators, computing nothing."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.fake_tensor import (
        DataDependentOutputException as Value,
        DynamicOutputShapeException as Shape,
        FakeTensorMode,
    )
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        fakes = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in inputs]
    try:
        # Libraries ask `is_compiling` before they look at a tensor's values.
        compiling = torch.compiler._compile_session_context()
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, hurried(), compiling, enable_python_dispatcher():
            return make_fx(fn, tracing_mode="fake", _allow_non_fake_inputs=True)(*fakes)
    except (Value, Shape) as error:
        raise ValueError(
            f"jit cannot follow Python code or shapes that depend on a tensor's values "
            f"({error.func}): use torch.where, or keep that part outside jit"
        ) from error


@contextmanager
def hurried() -> Iterator[None]:
    """A third of a compile is garbage collection and stack traces that nobody reads."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with (
            mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
        ):
            yield
    finally:
        if collecting:
            gc.enable()
