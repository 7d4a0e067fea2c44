"""From a graph to a kernel. Kernels are cached on disk: for a CPU as shared libraries."""

import functools
import operator
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import xxhash
from torch import Tensor, fx

from fnlab.compile import aliasing, allocator
from fnlab.compile.private import inductor
from fnlab.compile.private.inductor import Kernel
from fnlab.compile.signature import layout
from fnlab.core import settings
from fnlab.core.cache import cached

ARTIFACT = "stage.bin"


class Compiled:
    """A compiled stage. It pickles as its key, and a library loads without the compiler."""

    def __init__(self, key: str, build: Callable[[Path], None] | None = None) -> None:
        self.key, entry = key, cached("kernels", key, build or _absent)
        if (entry / ARTIFACT).exists():
            self.run = inductor.load_artifact(entry / ARTIFACT)
        else:
            allocator.keep_freed_memory()
            self.run = inductor.load_library(entry / "stage.so")

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self.run(tensors)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Compiled, (self.key,)


class _NotSaved(Exception):
    """Carries a kernel that has no file out of the cache, which then keeps no entry for it."""


def _absent(folder: Path) -> None:
    raise FileNotFoundError(folder)


def makes_libraries(tensors: Sequence[Tensor]) -> bool:
    # Elsewhere a library needs a full CUDA or MSVC toolkit, which pip does not install.
    return sys.platform != "win32" and all(x.is_cpu for x in tensors)


def compile_stage(graph: fx.GraphModule, inputs: list[Tensor]) -> Kernel:
    def build(entry: Path) -> None:
        if not makes_libraries(inputs):
            if kernel := inductor.build_artifact(graph, inputs, entry / ARTIFACT):
                raise _NotSaved(kernel)
            return
        with tempfile.TemporaryDirectory() as folder, inductor.preparing_the_toolchain():
            inductor.build_library(graph, inputs, Path(folder, "stage.so"))
            # The JSON file, if any, lists the operators that the library calls back into.
            for file in (*Path(folder).glob("stage.so"), *Path(folder).glob("*.wrapper.json")):
                shutil.move(file, entry / f"stage{file.suffix}")

    operators = (node for node in graph.graph.nodes if node.op == "call_function")
    # Nothing but constants, such as a carry of zeros, or nothing but views.
    if not inputs or all(aliasing.is_view(node) for node in operators):
        return interpret(graph, inputs)
    try:
        return Compiled(cache_key(inputs, _source(graph)), build)
    except _NotSaved as error:
        return error.args[0]


def _source(graph: fx.GraphModule) -> list[object]:
    """A graph's code, with the code and the constants of its subgraphs, such as `cond`'s."""
    parts = (operator.attrgetter(x.target)(graph) for x in graph.graph.find_nodes(op="get_attr"))
    held = [(x.dtype, x.tolist()) if isinstance(x, Tensor) else _source(x) for x in parts]
    return [graph.code, *held]


def interpret(graph: fx.GraphModule, inputs: list[Tensor]) -> Kernel:
    """Run the traced operators one by one."""
    return functools.partial(_call, graph)


def _call(graph: fx.GraphModule, tensors: list[Tensor]) -> Sequence[Tensor]:
    return graph(*tensors)


def cache_key(inputs: Sequence[Tensor], *parts: object) -> str:
    """A hash of `parts`, of the inputs' kinds, and of all else that compiled code depends on."""
    kinds = [(layout(x), _chip(x.device)) for x in inputs]
    ambient = (torch.get_num_threads(), settings.for_compiling(any(x.is_cuda for x in inputs)))
    return xxhash.xxh3_128_hexdigest(repr((_toolchain(), ambient, kinds, parts)).encode())


@functools.cache
def _chip(device: torch.device) -> object:
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    return describe and (describe(device).name, describe(device).total_memory)


@functools.cache
def _toolchain() -> tuple[object, ...]:
    cpu = sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability()
    options_and_patches = source_hash(Path(inductor.__file__).parent)
    return sys.version, torch.__version__, torch.__file__, cpu, options_and_patches


@functools.cache
def source_hash(path: Path) -> str:
    """A hash of a Python file, or of all those in a folder."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return xxhash.xxh3_128_hexdigest(b"\0".join(file.read_bytes() for file in files))
