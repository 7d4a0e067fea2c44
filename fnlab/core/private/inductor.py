"""Compiling a graph with Inductor, and the few of its choices that fnlab overrides."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import GraphModule

from fnlab.core.private import aten, deterministic, hurried, trace

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]


def _blanks(like: Sequence[Tensor]) -> list[Any]:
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
        # Any compiler that builds torch's headers knows AVX2 and AVX-512. Later sets are probed.
        "cpp.vec_isa_ok": torch.cpu.get_capabilities().get("avx2") or None,
    }
    with ExitStack() as stack:
        for change in (
            deterministic,
            hurried,
            _lowering_products,
            _putting_in_place,
            _storing_broadcasts,
            _unchecked,
            _building_side_by_side,
        ):
            stack.enter_context(change())
        aot_compile(graph, tuple(_blanks(inputs)), options=_known(options))


def load_library(path: Path) -> Kernel:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run


def build_artifact(graph: GraphModule, inputs: Sequence[Tensor], path: Path) -> None:
    """Compile for any device, into a file of Inductor's Python and its kernels."""
    from torch._inductor import standalone_compile

    # Kernels that were chosen by timing them would round differently from process to process.
    options = {"deterministic": True, "size_asserts": False, "alignment_asserts": False}
    with deterministic(), hurried(), _putting_in_place(), _storing_broadcasts():
        standalone_compile(
            graph,
            _blanks(inputs),
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _known(options)},
        ).save(path=str(path))


def load_artifact(path: Path) -> Kernel:
    from torch._inductor import CompiledArtifact

    with hurried():
        compiled = CompiledArtifact.load(path=str(path))
    return lambda tensors: compiled(*tensors)


def _known(options: dict[str, Any]) -> dict[str, Any]:
    from torch._inductor import list_options

    return {name: options[name] for name in options.keys() & set(list_options())}


@contextmanager
def _lowering_products() -> Iterator[None]:
    """A product of one row, as in decoding, waits for memory, and a plain loop reads fastest.
    A bias is added by the loop that reads the product, where addmm would first copy it out."""
    import torch._inductor.kernel.mm
    from torch._inductor import lowering

    stock = dict(lowering.lowerings)

    def mm(a: Any, b: Any, **kwargs: Any) -> Any:
        if kwargs or a.get_size()[0] != 1 or a.get_dtype() != torch.float32:
            return stock[aten.mm.default](a, b, **kwargs)
        products = lowering.mul(lowering.unsqueeze(a, 1), lowering.permute(b, [1, 0]))
        return lowering.sum_(products, [2])

    def addmm(bias: Any, a: Any, b: Any, **kwargs: Any) -> Any:
        if kwargs or a.get_dtype() != torch.float32:
            return stock[aten.addmm.default](bias, a, b, **kwargs)
        return stock[aten.add.Tensor](mm(a, b), bias)

    with mock.patch.dict(lowering.lowerings, {aten.mm.default: mm, aten.addmm.default: addmm}):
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


def _unchecked() -> Any:
    """Leave out the library's debugging checks of its inputs, which are most of its source."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.virtualized import V

    stock = CppWrapperCpu.generate_input_output_runtime_checks

    def of_no_inputs(wrapper: Any) -> None:
        with mock.patch.object(V.graph, "graph_inputs", {}):
            stock(wrapper)

    return mock.patch.object(CppWrapperCpu, "generate_input_output_runtime_checks", of_no_inputs)


@contextmanager
def _building_side_by_side() -> Iterator[None]:
    """Compile the wrapper's source while the kernels' is compiled."""
    from torch._inductor.cpp_builder import CppBuilder

    stock, wrappers = CppBuilder.build, []

    def build(builder: Any) -> None:
        target = builder.get_target_file_path()
        if target.endswith(".wrapper.o"):
            return wrappers.append(pool.submit(stock, builder))
        for wrapper in () if target.endswith(".o") else wrappers:
            wrapper.result()
        stock(builder)

    with ThreadPoolExecutor(1) as pool, mock.patch.object(CppBuilder, "build", build):
        yield


@contextmanager
def preparing_the_toolchain() -> Iterator[None]:
    """Before a machine's first library, Inductor probes the compiler and precompiles headers. That
    takes as long as lowering a step, so another process does it meanwhile."""
    from torch._inductor.codecache import _HEADER_DIR

    if Path(_HEADER_DIR).exists():
        yield
        return
    nowhere: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-P", "-m", __name__], **nowhere):
        yield


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        example = [torch.zeros(64)]
        build_library(trace(lambda x: [x + 1], example), example, Path(folder, "first.so"))
