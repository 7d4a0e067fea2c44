"""Every use of torch's private APIs in the core.

If a later torch removes one of them, fnlab gets slower and warns once. See `compat`.
"""

import functools
import gc
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnlab.core import settings
from fnlab.core.private import compat, determinism
from fnlab.core.private.attention import (
    flash_backward as flash_backward,
    flash_forward as flash_forward,
)
from fnlab.core.private.determinism import deterministic as deterministic
lazy from fnlab.core.private.tracing import below_vmap as below_vmap, trace as trace

_library = torch.library.Library("fnlab", "DEF")
aten = torch.ops.aten
tracing_for_jit = ContextVar("tracing_for_jit", default=False)


def _possible_transforms() -> list[str]:
    """Guess the active transforms with public functions only.

    A gradient transform can be detected, because it wraps new tensors. A `vmap` cannot, so one is
    assumed: whatever works under `vmap` also works without it.
    """
    probe = torch.empty(0)
    return ["Vmap"] if torch.func.debug_unwrap(probe) is probe else ["Vmap", "Grad"]


@compat.or_else(_possible_transforms)
def transforms() -> list[str]:
    """The `torch.func` transforms around the caller, such as `["Vmap", "Grad"]`."""
    if torch.compiler.is_dynamo_compiling():  # Asking would break torch.compile's graph.
        return []
    functorch: Any = torch._C._functorch
    return [layer.key().name for layer in functorch.get_interpreter_stack() or ()]


def is_tracing() -> bool:
    """Whether the caller is being recorded into a graph, by `jit` or by torch's compiler."""
    return torch.compiler.is_compiling() or tracing_for_jit.get()


def _function_modes_from_call_stack() -> list[Any]:
    """Find the active function modes by sending a call through them and reading the stack."""
    start = inspect.currentframe()

    def probe() -> list[Any]:
        if torch.overrides.has_torch_function((None,)):
            return torch.overrides.handle_torch_function(probe, ())
        frame, modes = inspect.currentframe(), {}
        while frame is not None and frame is not start:
            if isinstance(owner := frame.f_locals.get("self"), TorchFunctionMode):
                modes[id(owner)] = owner
            frame = frame.f_back
        return list(modes.values())

    return probe()


@compat.or_else(_function_modes_from_call_stack)
def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s, the outermost first."""
    return torch.overrides._get_current_function_mode_stack()


@compat.or_else(lambda: True)
def is_intercepted() -> bool:
    """Whether a mode, such as a FLOP counter or one of fnlab's scopes, must see each operator.

    The mode that sets the default device does not count.
    """
    if torch._C._len_torch_dispatch_stack():
        return True
    return any(type(mode) is not torch.utils._device.DeviceContext for mode in function_modes())


def _reexported_dispatch_mode() -> Any:
    from torch.utils import checkpoint

    return getattr(checkpoint, "TorchDispatchMode", None)


@compat.or_else(_reexported_dispatch_mode)
def _dispatch_mode() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def can_intercept() -> bool:
    """Whether this torch has dispatch modes. Without them `intercepting` does nothing."""
    return _dispatch_mode() is not None


def intercepting(handler: Callable[..., Any]) -> Any:
    """A context in which `handler(op, *args, **kwargs)` runs every ATen operator.

    That includes the backward pass. A higher-order operator, such as `cond`, counts as one.
    """
    base = _dispatch_mode()
    return _intercepting_mode(base)(handler) if base else nullcontext()


@functools.cache
def _intercepting_mode(base: Any) -> Any:
    class Intercepting(base):
        supports_higher_order_operators = True

        def __init__(self, handler: Callable[..., Any]) -> None:
            super().__init__()
            self.handler = handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Skipping it would import it.

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # `torch.cond` has to compile its branches.

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.handler(op, *args, **(kwargs or {}))

    return Intercepting


def schema(op: Any) -> Any:
    """An ATen or custom operator's signature, and `None` for anything else."""
    return op._schema if isinstance(op, torch._ops.OpOverload) else None


@compat.or_else(lambda op: True)
def mutates(op: Any) -> bool:
    """Whether the operator may write to one of its arguments."""
    return schema(op) is not None and schema(op).is_mutable


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments, each a tensor or a list of them, that this call writes to."""
    formals = schema(op).arguments if schema(op) else []
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | dict(kwargs)
    return [given[x.name] for x in formals if x.is_write and given.get(x.name) is not None]


def define(schema: str, run: Callable[..., Any] | None, shapes: Callable[..., Any]) -> Any:
    """Define a custom operator, which a traced graph holds as a single node.

    Args:
        schema: Its name and signature, in torch's schema language.
        run: Its implementation, or `None` if it is only ever traced.
        shapes: Returns empty tensors with the shapes and dtypes of its results.
    """
    name = _library.define(schema)
    _library.impl(name, shapes, "Meta")
    if run:
        _library.impl(name, run, "CompositeExplicitAutograd")
    return getattr(torch.ops.fnlab, name).default


# A copy that the compiler cannot optimize away.
STORE = define("stored(Tensor x) -> Tensor", torch.clone, torch.empty_like)


# Inductor would lower the embedding's backward pass to a scatter, whose deterministic form is slow:
# it adds up the gradients of a repeated token one at a time.
EMBEDDING_BACKWARD = define(
    "embedding_backward(Tensor grad, Tensor ids, int rows, int padding, bool scaled) -> Tensor",
    lambda *args: aten.embedding_dense_backward(*args),
    lambda grad, ids, rows, *_: grad.new_empty(rows, grad.shape[-1]),
)


@compat.or_else(lambda name: {})
def _strictly_deterministic(name: str) -> dict[Any, Any]:
    """Map the operator of this name to a wrapper that runs it with `warn_only=False`."""
    op = getattr(aten, name).default

    def run(*args: Any, **kwargs: Any) -> Any:
        with determinism.exactly(True):
            return op(*args, **kwargs)

    return {op: define(str(schema(op)).replace("aten::", "strict"), run, op)}


# CUDA's fused attention takes its deterministic path only if nondeterminism would be an error. For
# a whole step that setting would stop at any operator that has no deterministic form.
STRICT_ATTENTION: dict[Any, Any] = {
    **_strictly_deterministic("_scaled_dot_product_flash_attention_backward"),
    **_strictly_deterministic("_scaled_dot_product_efficient_attention_backward"),
}


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@compat.or_else(_copy_each)
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, with one kernel for each dtype."""
    for dtype in {x.dtype for x in targets}:
        torch._foreach_copy_(
            [x for x in targets if x.dtype == dtype], [x for x in sources if x.dtype == dtype]
        )


@compat.or_else(nullcontext)
def without_autograd() -> Any:
    """A context in which operators skip autograd's records of views and versions, for speed."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def blank_like(x: Tensor) -> Tensor:
    """An empty tensor with the same strides, even where they leave gaps or overlap."""
    if x.is_contiguous():  # An axis of length 1 may have any stride.
        return torch.empty(x.shape, dtype=x.dtype, device=x.device)
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


@contextmanager
def without_gc_or_stack_traces() -> Iterator[None]:
    """Take the compiler's lock, and turn off garbage collection and FX's stack traces.

    Together those two take a third of the time of a compilation.
    """
    with settings.compiler_lock, _without_stack_traces(), _without_torchs_future_warnings():
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


@contextmanager
def _without_torchs_future_warnings() -> Iterator[None]:
    """Silence the warnings that torch's compiler causes by calling its own deprecated functions.

    `catch_warnings` would also undo the filters that other threads add in the meantime.
    """
    filters: Any = warnings.filters
    entry = ("ignore", None, FutureWarning, re.compile(r"torch\."), 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # Someone has reset the filters.
            filters.remove(entry)


@compat.or_else(nullcontext)
def _without_stack_traces() -> Any:
    from torch.fx.config import do_not_emit_stack_traces  # noqa: F401 (It must still exist.)

    return mock.patch("torch.fx.config.do_not_emit_stack_traces", True)
