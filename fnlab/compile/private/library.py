"""Compiling a graph for a CPU into Inductor's Python code and a few shared libraries.

Inductor would build one library for each kernel, and starting the C++ compiler takes longer than
most kernels do. Here kernels share a library, which is built while the next graph is lowered. What
is built loads without importing Inductor. This depends on one release's internals.
"""

import contextvars
import importlib.util
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from fnlab.compile.private import inductor, openmp, patches, wrapper
from fnlab.compile.private.inductor import Kernel
from fnlab.compile.private.wrapper import CppKernel
from fnlab.core.private import deterministic, without_gc_or_stack_traces

WRAPPER = "wrapper.pickle"
SOURCE_PER_LIBRARY = 80_000  # Characters. Smaller libraries spread better over the cores.

_OPTIONS = inductor.MATCH_EAGER | {
    "aot_inductor.enable_line_tables": False,
    # Skip the trial builds for AVX2 and AVX-512, which any compiler that builds torch has.
    "cpp.vec_isa_ok": torch.cpu.get_capabilities().get("avx2") or None,
    "fx_graph_cache": False,
    "pattern_matcher": False,  # Its patterns are for GPUs and inference, and are slow to load.
}


class _Lowered(BaseException):
    """Stops Inductor once it has written its code. Inductor would catch an `Exception`."""


class Builder:
    """Lowers graphs in the calling thread, and runs the C++ compiler in the threads of `pool`."""

    def __init__(self, pool: Executor) -> None:
        from torch._inductor import codecache, config
        from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions
        from torch._inductor.cpu_vec_isa import pick_vec_isa

        self.pool, self.bindings = pool, codecache.CppPythonBindingsCodeCache
        self.waiting: dict[str, CppKernel] = {}
        self.libraries: list[Future[bytes]] = []
        with config.patch(_OPTIONS):
            self.context = contextvars.copy_context()  # It holds Inductor's options.
            flags = self.bindings.cpp_compile_command_flags
            flags = flags | {"device_type": "cpu", "vec_isa": pick_vec_isa()}
            self.options = CppTorchDeviceOptions(**flags)
            command = CppBuilder("out", "in", self.options).get_command_line()
        header = self.bindings._get_uncompiled_header("cpu")
        self.header = self._submit(codecache._precompile_header, header, command, **flags)

    def add(self, graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[[Path], None]:
        """Lower a graph. Return a function that waits for it, and writes it into a folder."""
        code, constants = _lower(graph, inputs)
        module, kernels = wrapper.split(code)
        places: dict[str, tuple[int, str]] = {}  # For each kernel, its library and its name there.
        for name, kernel in kernels.items():
            places[name] = len(self.libraries), f"kernel{len(self.waiting)}"
            self.waiting[places[name][1]] = kernel
            if sum(len(x.source) for x in self.waiting.values()) > SOURCE_PER_LIBRARY:
                self.flush()

        def write(folder: Path) -> None:
            for number in {number for number, _ in places.values()}:
                (folder / f"{number}.so").write_bytes(self.libraries[number].result())
            (folder / WRAPPER).write_bytes(pickle.dumps((module, places, constants)))

        return write

    def flush(self) -> None:
        """Start building the kernels that wait for a library. Call this after the last `add`."""
        if self.waiting:
            self.libraries.append(self._submit(self._build, self.waiting))
            self.waiting = {}

    def _submit(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
        return self.pool.submit(self.context.copy().run, fn, *args, **kwargs)

    def _build(self, kernels: dict[str, CppKernel]) -> bytes:
        """Compile a library that holds one Python extension module for each kernel."""
        from torch._inductor.cpp_builder import CppBuilder

        source = "\n".join(self._with_binding(name, x) for name, x in kernels.items())
        include = re.compile(r"^\s*(#include .*|#define PY_SSIZE_T_CLEAN)$", re.MULTILINE)
        source = "\n".join([*dict.fromkeys(include.findall(source)), include.sub("", source)])
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernels.cpp").write_text(source, encoding="utf-8")
            self.options.precompiled_header = self.header.result()
            builder = CppBuilder("kernels", str(Path(folder, "kernels.cpp")), self.options, folder)
            builder.build()
            return Path(builder.get_target_file_path()).read_bytes()

    def _with_binding(self, name: str, kernel: CppKernel) -> str:
        arguments = ", ".join(
            f"parse_arg<{kind.replace('const ', '')}>(args, {i})"
            for i, kind in enumerate(kernel.argument_types)
        )
        binding = self.bindings.suffix_template.format(
            arg_len=len(kernel.argument_types),
            call_entry_func=f"kernel({arguments}); {openmp.RETHROW} Py_RETURN_NONE;",
            entry_func=name,
            extra_parse_arg="",
        )
        # Without C linkage, each namespace can have its own function named `kernel`.
        body = re.sub(r'extern "C"(?=\s+void\s+kernel\()', "static", kernel.source)
        body = openmp.catch_in_parallel_blocks(body)
        return f"namespace {name} {{\n{body}\n{binding}\n}}"


def _lower(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> tuple[str, dict[str, Tensor]]:
    """Return the Python module that Inductor writes for a graph, and the constants it reads."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering

    def stop(original: Any, lowering: Any, code: Any) -> None:
        raise _Lowered(code.value, dict(lowering.constants))

    with (
        without_gc_or_stack_traces(),
        deterministic(),
        patches.applied(patches.FOR_CPU),
        patches.replacing(GraphLowering, "_compile_to_module_lines", stop),
    ):
        try:
            compile_fx(graph, inputs, config_patches=_OPTIONS)
        except _Lowered as lowered:
            return lowered.args
    # Inductor writes no code if it finds nothing to compute.
    raise NothingToCompile


class NothingToCompile(Exception):
    """Inductor has simplified a graph until no operator was left."""


def load(folder: Path) -> Kernel:
    """Load what a `Builder` wrote."""
    code, places, constants = pickle.loads((folder / WRAPPER).read_bytes())
    # Inductor's bindings find torch's function for a tensor's address through this variable.
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    namespace: dict[str, Any] = {"__name__": folder.name}
    with torch.inference_mode(False):  # The module allocates buffers, which all calls write to.
        exec(compile(code, f"<compiled stage {folder.name}>", "exec"), namespace)
    namespace |= constants
    for name, (number, entry_point) in places.items():
        namespace[name] = _kernel(folder / f"{number}.so", entry_point)
    call = namespace["call"]
    return lambda tensors: call(list(tensors))  # It empties the list.


def _kernel(library: Path, name: str) -> Callable[..., None]:
    spec = importlib.util.spec_from_file_location(f"{library.parent.name}.{name}", library)
    assert spec
    return getattr(importlib.util.module_from_spec(spec), name)
