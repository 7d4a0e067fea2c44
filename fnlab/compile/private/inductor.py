"""Compiling a graph with Inductor, and loading what it made."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fnlab.compile.private import patches
from fnlab.core.private import blank_like, compat, deterministic, without_gc_or_stack_traces

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]

# These options are needed for correctness, whatever they cost in speed.
_MATCH_EAGER = {
    "emulate_precision_casts": True,  # Fused 16-bit operators and casts would skip their rounding.
    "fallback_random": True,  # Inductor's own generator would draw other numbers.
}


def _fake_inputs(like: Sequence[Tensor]) -> list[Any]:
    """Return fake tensors with the same metadata, which take no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
        return [blank_like(x) for x in like]


def build_library(graph: GraphModule, inputs: Sequence[Tensor], path: Path) -> None:
    """Compile a CPU graph ahead of time into a shared library, which needs no Python to run."""
    from torch._inductor import aot_compile

    options = _MATCH_EAGER | {
        "aot_inductor.output_path": str(path),
        # The wrapper only calls kernels. Optimising it would double the compile time.
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.enable_line_tables": False,
        # Skip the trial builds for AVX2 and AVX-512, which any compiler that builds torch has.
        "cpp.vec_isa_ok": torch.cpu.get_capabilities().get("avx2") or None,
    }
    with without_gc_or_stack_traces(), deterministic(), patches.applied(patches.FOR_LIBRARIES):
        aot_compile(graph, tuple(_fake_inputs(inputs)), options=options)


def load_library(path: Path) -> Kernel:
    """Load what `build_library` wrote. This does not import the compiler."""
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run


def build_artifact(graph: GraphModule, inputs: Sequence[Tensor], path: Path) -> Kernel | None:
    """Compile a graph for any device, into one file that holds Inductor's Python and its kernels.

    Returns:
        `None` if the file was written. Where torch cannot save the result, as for a graph with
        nothing to compute, the kernel itself.
    """
    from torch._inductor import standalone_compile

    # Kernels that were chosen by timing them would round differently from process to process.
    options = {"deterministic": True, "size_asserts": False, "alignment_asserts": False}
    with without_gc_or_stack_traces(), deterministic(), patches.applied(patches.FOR_ANY_DEVICE):
        compiled: Any = standalone_compile(
            graph,
            _fake_inputs(inputs),
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _MATCH_EAGER | options},
        )
        if not compiled.is_saveable():
            return lambda tensors: compiled(*tensors)
        compiled.save(path=str(path))
    return None


def load_artifact(path: Path) -> Kernel:
    """Load what `build_artifact` wrote."""
    from torch._inductor import CompiledArtifact

    with without_gc_or_stack_traces():
        compiled = CompiledArtifact.load(path=str(path))
    return lambda tensors: compiled(*tensors)


@compat.or_else(lambda: True)
def _has_precompiled_headers() -> bool:
    from torch._inductor.codecache import _HEADER_DIR

    return Path(_HEADER_DIR).exists()


@contextmanager
def preparing_the_toolchain() -> Iterator[None]:
    """On a new machine, build a tiny library in another process while this context runs.

    Before its first library, Inductor probes the C++ compiler and precompiles headers. That takes
    as long as lowering a step, and this way the two happen at the same time.
    """
    if _has_precompiled_headers():
        yield
        return
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        graph = torch.fx.Graph()
        graph.output((graph.call_function(torch.ops.aten.neg.default, (graph.placeholder("x"),)),))
        build_library(GraphModule({}, graph), [torch.zeros(64)], Path(folder, "first.so"))
