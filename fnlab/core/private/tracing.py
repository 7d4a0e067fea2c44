"""Recording a function as a graph of ATen operators, on fake tensors that hold no values."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from fnlab.core import private, settings, tree
from fnlab.core.private import aten, blank_like, compat, determinism, memo
from fnlab.core.private.compat import CompileError

# A placeholder for a tensor that the function closes over, until it becomes an input of the graph.
_CLOSED_OVER = private.define("closed_over(Tensor like) -> Tensor", None, blank_like)


@dataclass
class Trace:
    """A recorded function. The graph takes the function's tensors and then `closed_over`."""

    module: fx.GraphModule
    closed_over: list[Tensor]
    precisions: settings.Precisions  # Those that the function sets while its operators run.


def trace(fn: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> Trace:
    """Record `fn` on fake tensors like `inputs`. An error in `fn` keeps its type and traceback.

    Raises:
        ValueError: If the function reads a tensor's values into Python.
        CompileError: If the tracer itself fails.
    """
    with compat.as_compile_error():
        from torch._subclasses import fake_tensor as fakes

        data_dependent_errors = (
            fakes.DataDependentOutputException,
            fakes.DynamicOutputShapeException,
        )
        operators = _OperatorHandler(fakes.FakeTensor)
    if not private.can_intercept():
        raise CompileError("this torch has no dispatch modes")
    for x in inputs:
        _require_plain(x)
    failures: list[tuple[Exception, TracebackType | None]] = []  # Without the tracer's frames.

    def watched(*tensors: Tensor) -> list[Tensor]:
        with _FunctionMode(operators), private.intercepting(operators):
            try:
                return [operators.to_fake(x) for x in fn(*tensors)]
            except Exception as error:
                failures.append((error, error.__traceback__))
                raise

    try:
        with compat.as_compile_error():
            module = record(watched, inputs)
            _refuse_unrecorded_tensors(module)
            _lift_closed_over_tensors(module.graph)
            _replace_inplace_views(module.graph)
    except CompileError:
        # On an untested torch the fault may be the tracer's, and an eager run will tell.
        if not failures or not (compat.is_tested() or isinstance(failures[0][0], ValueError)):
            raise
    for failure, frames in failures:
        if isinstance(failure, data_dependent_errors):
            failure = _depends_on_values(failure.func)
        raise failure.with_traceback(frames)
    closed_over = [real for real, _ in operators.closed_over.values()]
    return Trace(module, closed_over, operators.changed_precisions())


def record(fn: Callable[..., Any], like: Sequence[Tensor]) -> fx.GraphModule:
    """Return the graph of `fn` for tensors with the shapes and strides of `like`."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [blank_like(x) for x in like]
    with (
        private.without_gc_or_stack_traces(),
        private.deterministic(),
        _tracing_in_this_thread(),
        torch.autograd.set_multithreading_enabled(False),
        torch.compiler._compile_session_context(),  # Libraries then skip their checks of values.
        enable_python_dispatcher(),
    ):
        return make_fx(fn, tracing_mode="fake", _allow_non_fake_inputs=True)(*fakes)


@contextmanager
def _tracing_in_this_thread() -> Iterator[None]:
    token, caching = private.tracing_for_jit.set(True), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # The cache would mix real and fake tensors.
    # torch would log each error of an operator with a long traceback, and then raise it.
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
        torch.set_autocast_cache_enabled(caching)
        private.tracing_for_jit.reset(token)


def _depends_on_values(reader: object) -> ValueError:
    return ValueError(
        f"jit cannot follow Python code or shapes that depend on a tensor's values "
        f"({reader}): use torch.where, or keep that part outside jit"
    )


def is_plain(x: Tensor) -> bool:
    """Whether a tensor means no more than its memory, which is all that a kernel reads."""
    has_plain_type = type(x) is Tensor or issubclass(type(x), torch.nn.Parameter)
    return has_plain_type and x.layout is torch.strided and not (x.is_conj() or x.is_neg())


def _require_plain(x: Tensor) -> Tensor:
    if x.layout is not torch.strided:
        raise CompileError(f"a tensor has the layout {x.layout}")
    if x.is_conj() or x.is_neg():
        raise CompileError("a tensor is a conjugate view. Call resolve_conj and resolve_neg on it")
    if not is_plain(x):
        raise CompileError(f"a tensor is of the subclass {type(x).__name__}")
    return x


def has_dual_tensors() -> bool:
    """Whether `torch.autograd.forward_ad` is in use, so that a tensor may carry a tangent."""
    return getattr(forward_ad, "_current_level", -1) >= 0


class _ZeroTangents:
    """Runs operators, with plain zeros in place of torch's `ZeroTensor`.

    Forward-mode differentiation uses a `ZeroTensor` as a constant's tangent, and the tracer misses
    its views. Like a `ZeroTensor`, the replacement stays zero when multiplied by infinity.
    """

    def __init__(self) -> None:
        self.zero_storages: set[torch.UntypedStorage] = set()
        self.run = memo.operator_runner()

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op is aten._efficientzerotensor.default:
            return self._remember(aten.zeros.default(*args, **kwargs))
        result = self.run(op, *args, **kwargs)
        if self.zero_storages:
            factors = {aten.mul.Tensor: args, aten.div.Tensor: args[:1]}.get(op, ())
            if any(
                isinstance(x, Tensor) and x.untyped_storage() in self.zero_storages for x in factors
            ):
                return self._remember(torch.zeros_like(result))
            written = tree.leaves(private.written_arguments(op, args, kwargs))
            self.zero_storages -= {x.untyped_storage() for x in written}
        return result

    def _remember(self, zeros: Tensor) -> Tensor:
        self.zero_storages.add(zeros.untyped_storage())
        return zeros


class _OperatorHandler:
    """Sees each operator before the tracer does, and replaces closed-over tensors with fakes.

    The tracer would compute with their present values, and even write to them. The handler also
    records the float32 precision that is in force for each operator.
    """

    def __init__(self, fake_type: type) -> None:
        self.fake_type = fake_type
        self.closed_over: dict[int, tuple[Tensor, Tensor]] = {}  # By id: the real and the fake.
        self.initial_precisions = {
            kind: settings.fp32_precision(kind) for kind in settings.PRECISIONS
        }
        self.run = _ZeroTangents()
        self.from_numpy: set[torch.UntypedStorage] = set()  # Those of fakes that stand for arrays.
        self.used_precisions: dict[tuple[str, str], set[Any]] = {}

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:  # A constant, from `torch.tensor` or `torch.from_numpy`.
            constant = op(*args, **kwargs)
            if not args[0].untyped_storage().resizable():  # torch does not own the memory.
                self.from_numpy.add(constant.untyped_storage())
            return constant
        if kwargs.get("generator") is not None:
            raise CompileError(f"{op} draws from a torch.Generator. Use a key and fnlab.random")
        if _changes_shape(op) and not isinstance(args[0], self.fake_type):
            raise CompileError(f"{op} changes the shape or memory of a closed-over tensor")
        args, kwargs = self.to_fake(args), {name: self.to_fake(x) for name, x in kwargs.items()}
        if self.from_numpy and not _changes_shape(op):
            written = tree.leaves(private.written_arguments(op, args, kwargs))
            if any(x.untyped_storage() in self.from_numpy for x in written):
                raise CompileError(f"{op} writes to the memory of a numpy array")
        if category := _precision_category(op):
            kind = (args[0].device.type, category)
            if kind in self.initial_precisions:
                self.used_precisions.setdefault(kind, set()).add(settings.fp32_precision(kind))
        return self.run(op, *args, **kwargs)

    def to_fake(self, x: Any) -> Any:
        """Replace each real tensor in an operator's argument with its fake."""
        if type(x) in (list, tuple):
            return type(x)(map(self.to_fake, x))
        if not isinstance(x, Tensor) or isinstance(x, self.fake_type):
            return x
        if id(x) not in self.closed_over:
            self.closed_over[id(x)] = x, _CLOSED_OVER(blank_like(_require_plain(x)))
        return self.closed_over[id(x)][1]

    def changed_precisions(self) -> settings.Precisions:
        """Return the precisions that the function has set for its operators.

        Where operators of one kind differ, all run in full precision, which any setting allows.
        """
        return {
            kind: "ieee" if len(seen) > 1 else min(seen)
            for kind, seen in self.used_precisions.items()
            if seen != {self.initial_precisions[kind]}
        }


@functools.cache
def _precision_category(op: Any) -> str | None:
    patterns = {"conv": r"_?conv", "rnn": r"\w*rnn", "matmul": r"((b?add)?b?mm|matmul|linear)\."}
    return next((kind for kind, x in patterns.items() if re.match(rf"aten\.{x}", str(op))), None)


@functools.cache
def _changes_shape(op: Any) -> bool:
    return torch.Tag.inplace_view in getattr(op, "tags", ()) and op is not aten.detach_.default


_VALUE_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_TENSOR_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_GRAD_ACCESSORS = (Tensor.grad.__get__, Tensor.grad.__set__)  # type: ignore[union-attr]
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_ATTENTION = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.nn.functional.multi_head_attention_forward,
)


class _FunctionMode(TorchFunctionMode):
    """Handles the torch functions whose effect does not reach the tracer as operators."""

    def __init__(self, operators: _OperatorHandler) -> None:
        super().__init__()
        self.fake_type, self.closed_over = operators.fake_type, operators.closed_over

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fn in _VALUE_READERS:
            self._require_fake(fn, args[0])
        elif fn in _TENSOR_CONSTRUCTORS:
            lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
            self._require_fake(fn, lists)
        elif fn in _GRAD_ACCESSORS and not self._is_fake(args[0]):
            raise CompileError("the function uses a closed-over tensor's .grad. Use fnlab.grad")
        elif fn in _BACKWARD and any(x.requires_grad for x, _ in self.closed_over.values()):
            raise CompileError("the function calls backward, which writes to .grad. Use fnlab.grad")
        elif fn == Tensor.data.__set__:  # type: ignore[attr-defined]
            with torch.no_grad():
                aten.set_.source_Tensor(*args)
            return None
        elif fn in _ATTENTION and args[0].is_cuda:
            # With `warn_only`, torch may choose cuDNN's kernel, which has no deterministic form.
            with determinism.exactly(True):
                return fn(*args, **kwargs)
        return fn(*args, **kwargs)

    def _is_fake(self, x: Tensor) -> bool:
        return isinstance(torch.func.debug_unwrap(x), self.fake_type)

    def _require_fake(self, fn: Any, values: Any) -> None:
        for x in tree.split_tensors(values)[0]:
            if not self._is_fake(x):
                raise _depends_on_values(f"{fn.__name__} of a closed-over tensor")


def _refuse_unrecorded_tensors(module: fx.GraphModule) -> None:
    """The tracer sees one thread, and would take another's results for constants with no values."""
    for node in module.graph.find_nodes(op="get_attr"):
        if hasattr(getattr(module, node.target, None), "fake_mode"):
            raise CompileError("the function computes a tensor in another thread")


def _lift_closed_over_tensors(graph: fx.Graph) -> None:
    """Make each closed-over tensor an input, after the function's own."""
    for node in graph.find_nodes(op="call_function", target=_CLOSED_OVER):
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            placeholder = graph.placeholder(f"outer_{node.name}")
        placeholder.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(placeholder)
        graph.erase_node(node)


def _replace_inplace_views(graph: fx.Graph) -> None:
    """Turn `squeeze_` into `squeeze`, and so on. Later nodes already read the node's result."""
    for node in graph.nodes:
        if node.target is aten.detach_.default:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif _changes_shape(node.target):
            if node.args[0].op == "placeholder":
                raise CompileError(f"{node.target} changes the shape or memory of an argument")
            _, name, overload = str(node.target).split(".")
            if node.target is aten.set_.source_Tensor:
                node.target, node.args = aten.alias.default, node.args[1:]
            elif name in ("set_", "resize_", "resize_as_"):
                raise CompileError(f"{node.target} changes a tensor's memory")
            else:
                node.target = getattr(getattr(aten, name.removesuffix("_")), overload)


def below_vmap(fn: Callable[[list[Tensor]], list[Tensor]], xs: list[Tensor]) -> list[Tensor]:
    """Call `fn` on the plain tensors behind `xs`, which get one leading axis for each `vmap`."""
    with compat.as_compile_error():
        functorch: Any = torch._C._functorch
        stack = functorch.get_interpreter_stack() or ()  # Must outlive the pointers into it.
        layers = [functorch.CVmapInterpreterPtr(x) for x in stack]
        for layer in reversed(layers):
            xs = [functorch._remove_batch_dim(x, layer.level(), layer.batchSize(), 0) for x in xs]
        xs = fn(xs)
        for layer in layers:
            xs = [functorch._add_batch_dim(x, 0, layer.level()) for x in xs]
        return xs
