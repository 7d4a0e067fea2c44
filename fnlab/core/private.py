"""Every use of torch's private APIs. A new torch release should break this module or none."""

import gc
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.fx.config
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]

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
        torch._foreach_copy_(
            *([x for x in part if x.dtype == dtype] for part in (targets, sources))
        )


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
        compiling = mock.patch.object(torch.compiler, "_is_compiling_flag", True)
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, _hurried(), compiling, enable_python_dispatcher():
            return make_fx(fn, tracing_mode="fake", _allow_non_fake_inputs=True)(*fakes)
    except (Value, Shape) as error:
        raise ValueError(
            f"jit cannot follow Python code or shapes that depend on a tensor's values "
            f"({error.func}): use torch.where, or keep that part outside jit"
        ) from error


def blanks(like: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous stand-ins for compiling, which take no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
        return [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in like]


def build_library(graph: GraphModule, inputs: Sequence[Tensor], path: Path) -> None:
    """Compile a CPU graph ahead of time into a shared library, which needs no Python to run."""
    from torch._inductor import aot_compile

    options = {
        "aot_inductor.output_path": str(path),
        # The wrapper only calls kernels. Optimising it would double the compile time.
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.enable_line_tables": False,
    }
    with ExitStack() as stack:
        for change in (
            deterministic,
            _hurried,
            _looping_over_one_row,
            _putting_in_place,
            _storing_broadcasts,
            _unchecked,
        ):
            stack.enter_context(change())
        aot_compile(graph, tuple(blanks(inputs)), options=_known(options))


def load_library(path: Path) -> Kernel:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run


def build_artifact(graph: GraphModule, inputs: Sequence[Tensor], path: Path) -> None:
    """Compile for any device, into a file of Inductor's Python and its kernels."""
    from torch._inductor import standalone_compile

    # Kernels that were chosen by timing them would round differently from process to process.
    options = {"deterministic": True, "size_asserts": False, "alignment_asserts": False}
    with deterministic(), _hurried(), _putting_in_place(), _storing_broadcasts():
        standalone_compile(
            graph,
            blanks(inputs),
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _known(options)},
        ).save(path=str(path))


def load_artifact(path: Path) -> Kernel:
    from torch._inductor import CompiledArtifact

    with _hurried():
        compiled = CompiledArtifact.load(path=str(path))
    return lambda tensors: compiled(*tensors)


def _known(options: dict[str, Any]) -> dict[str, Any]:
    from torch._inductor import list_options

    return {name: options[name] for name in options.keys() & set(list_options())}


@contextmanager
def _looping_over_one_row() -> Iterator[None]:
    """A product of one row, as in decoding, waits for memory, and a plain loop reads fastest."""
    import torch._inductor.kernel.mm
    from torch._inductor import lowering

    stock = lowering.lowerings[aten.mm.default]

    def mm(a: Any, b: Any, **kwargs: Any) -> Any:
        if kwargs or a.get_size()[0] != 1 or a.get_dtype() != torch.float32:
            return stock(a, b, **kwargs)
        products = lowering.mul(lowering.unsqueeze(a, 1), lowering.permute(b, [1, 0]))
        return lowering.sum_(products, [2])

    with mock.patch.dict(lowering.lowerings, {aten.mm.default: mm}):
        yield


def _putting_in_place() -> Any:
    """Inductor's deterministic `index_put` copies the whole tensor twice. Its own loop is safe for
    one row, or for the rows that a step selects, whose repeats hold equal values."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    stock = lowering.index_put_impl_

    def put(x: Any, indices: Any, values: Any, accumulate: bool, *args: Any, **kwargs: Any) -> Any:
        source: Any = V.graph.current_node.args[:3][-1]
        rows = (
            getattr(source, "target", None) is aten.where.self
            and not source.args[0].meta["val"].ndim
        )
        single = all(index is None or index.get_numel() == 1 for index in indices)
        with deterministic(accumulate or not (rows or single)):
            return stock(x, indices, values, accumulate, *args, **kwargs)

    return mock.patch.object(lowering, "index_put_impl_", put)


def _storing_broadcasts() -> Any:
    """Store a computed tensor that is broadcast. Inductor would compute it again for every element
    that reads it, be it a table of sines, a random mask or a learning rate."""
    from torch._inductor import ir

    stock = ir.StorageBox.should_realize_on_reuse

    def should_store(box: Any, users: int, **kwargs: Any) -> bool:
        ops = box.data.inner_fn_opcount() if isinstance(box.data, ir.Pointwise) else None
        if ops and users > 1 and not {"sin", "cos"}.isdisjoint(ops.used_ops):
            return True
        if ops and ops.num_ops > 4 and users >= (2 if "index_expr" in ops.used_ops else 8):
            return True
        return stock(box, users, **kwargs)

    return mock.patch.object(ir.StorageBox, "should_realize_on_reuse", should_store)


@contextmanager
def _hurried() -> Iterator[None]:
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


def _unchecked() -> Any:
    """Leave out the library's debugging checks of its inputs, which are most of its source."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.virtualized import V

    stock = CppWrapperCpu.generate_input_output_runtime_checks

    def of_no_inputs(wrapper: Any) -> None:
        with mock.patch.object(V.graph, "graph_inputs", {}):
            stock(wrapper)

    return mock.patch.object(CppWrapperCpu, "generate_input_output_runtime_checks", of_no_inputs)
