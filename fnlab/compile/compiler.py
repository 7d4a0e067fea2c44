"""Compiling one stage of a program into a kernel, through the cache on disk.

A kernel for a CPU is a shared library. For other devices it is a file that Inductor saves.
"""

import functools
import operator
import re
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
from fnlab.compile.signature import tensor_metadata
from fnlab.core import settings
from fnlab.core.cache import cached
from fnlab.core.cpu import cpu_has_bf16

ARTIFACT = "stage.bin"
LIBRARY = "stage.so"


class CachedKernel:
    """A kernel from the cache. It pickles as its key, so loading it compiles nothing.

    Args:
        key: The name of the cache entry.
        build: Fills the entry's folder if it is missing. By default that is an error.
    """

    def __init__(self, key: str, build: Callable[[Path], None] | None = None) -> None:
        self.key = key
        entry = cached("kernels", key, build or _raise_not_found)
        if (entry / ARTIFACT).exists():
            self.run = inductor.load_artifact(entry / ARTIFACT)
        else:
            allocator.keep_freed_memory()
            self.run = inductor.load_library(entry / LIBRARY)

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        try:
            return self.run(tensors)
        except RuntimeError as error:
            # A library turns an operator's Python error into text, with a traceback after "At:".
            if refusal := re.match(r"ValueError: (.*?)\n\nAt:", str(error), re.DOTALL):
                raise ValueError(refusal[1]) from None
            raise

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CachedKernel, (self.key,)


class _UnsavableKernel(Exception):
    """Aborts the build of a cache entry, because Inductor cannot write this kernel to a file."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel


def _raise_not_found(folder: Path) -> None:
    raise FileNotFoundError(folder)


def makes_libraries(tensors: Sequence[Tensor]) -> bool:
    """Whether a stage with these inputs is compiled into a shared library."""
    # Elsewhere a library needs a full CUDA or MSVC toolkit, which pip does not install.
    return sys.platform != "win32" and all(x.is_cpu for x in tensors)


def compile_stage(graph: fx.GraphModule, inputs: list[Tensor]) -> Kernel:
    """Compile a graph for tensors like `inputs`, or load it if it has been compiled before."""

    def build(entry: Path) -> None:
        if not makes_libraries(inputs):
            if kernel := inductor.build_artifact(graph, inputs, entry / ARTIFACT):
                raise _UnsavableKernel(kernel)
            return
        with tempfile.TemporaryDirectory() as folder, inductor.preparing_the_toolchain():
            inductor.build_library(graph, inputs, Path(folder, LIBRARY))
            # The JSON file, if any, lists the operators that the library calls back into.
            for file in (*Path(folder).glob(LIBRARY), *Path(folder).glob("*.wrapper.json")):
                shutil.move(file, (entry / LIBRARY).with_suffix(file.suffix))

    operators = (node for node in graph.graph.nodes if node.op == "call_function")
    # There is nothing to gain on a stage that only makes constants, or only takes views.
    if not inputs or all(aliasing.is_view(node) for node in operators):
        return interpret(graph, inputs)
    try:
        return CachedKernel(cache_key(inputs, _graph_source(graph)), build)
    except _UnsavableKernel as error:
        return error.kernel


def _graph_source(graph: fx.GraphModule) -> list[object]:
    """Return a graph's code, with its constants and its subgraphs, such as `cond`'s branches."""
    source: list[object] = [graph.code]
    for node in graph.graph.find_nodes(op="get_attr"):
        part = operator.attrgetter(node.target)(graph)
        is_constant = isinstance(part, Tensor)
        source.append((part.dtype, part.tolist()) if is_constant else _graph_source(part))
    return source


def interpret(graph: fx.GraphModule, inputs: list[Tensor]) -> Kernel:
    """Return a kernel that runs the traced operators one by one, with nothing compiled."""
    return functools.partial(_call, graph)


def _call(graph: fx.GraphModule, tensors: list[Tensor]) -> Sequence[Tensor]:
    return graph(*tensors)


def cache_key(inputs: Sequence[Tensor], *parts: object) -> str:
    """Hash `parts` with all else that compiled code depends on.

    That is the inputs' metadata, the hardware, torch's settings, and the versions of the tools.
    """
    metadata = [(tensor_metadata(x), _device_model(x.device)) for x in inputs]
    on_cuda = any(x.is_cuda for x in inputs)
    torch_settings = (torch.get_num_threads(), settings.for_compiling(on_cuda))
    return xxhash.xxh3_128_hexdigest(repr((_toolchain(), torch_settings, metadata, parts)).encode())


@functools.cache
def _device_model(device: torch.device) -> tuple[str, int] | None:
    """Return an accelerator's name and memory size, or `None` for a device that reports none."""
    module = torch.get_device_module(device)
    if not hasattr(module, "get_device_properties"):
        return None
    properties = module.get_device_properties(device)
    return properties.name, properties.total_memory


@functools.cache
def _toolchain() -> tuple[object, ...]:
    capabilities = sorted(torch.cpu.get_capabilities().items())
    cpu = capabilities, torch.backends.cpu.get_cpu_capability(), cpu_has_bf16()
    options_and_patches = source_hash(Path(inductor.__file__).parent)
    return sys.version, torch.__version__, torch.__file__, cpu, options_and_patches


@functools.cache
def source_hash(path: Path) -> str:
    """Hash a Python file, or all the Python files under a folder."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return xxhash.xxh3_128_hexdigest(b"\0".join(file.read_bytes() for file in files))
