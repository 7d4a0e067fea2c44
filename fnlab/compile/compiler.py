"""Turning the stages of a program into kernels, through the cache on disk."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from fnlab.compile import allocator
from fnlab.compile.extraction import Extract
from fnlab.compile.private import inductor, library
from fnlab.compile.private.inductor import Kernel
from fnlab.compile.replay import Replay
from fnlab.compile.signature import memory_layout, tensor_metadata
from fnlab.core import settings
from fnlab.core.cache import cached
from fnlab.core.cpu import cpu_has_bf16
from fnlab.core.private import compat

ARTIFACT = "stage.bin"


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
            self.run = library.load(entry)

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self.run(tensors)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CachedKernel, (self.key,)


class _UnsavableKernel(Exception):
    """Aborts the build of a cache entry, because Inductor cannot write this kernel to a file."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel


def _raise_not_found(folder: Path) -> None:
    raise FileNotFoundError(folder)


def makes_libraries(tensors: Sequence[Tensor]) -> bool:
    """Whether a stage with these inputs is built by `library`, and not by Inductor alone."""
    return compat.is_tested() and sys.platform != "win32" and all(x.is_cpu for x in tensors)


def compile_stages(stages: Sequence[Extract]) -> list[Kernel]:
    """Return a kernel for each stage. Equal stages share one, which may come from the cache."""
    keys = [key_of(stage) for stage in stages]
    kernels: dict[str, Kernel] = {}
    missing: dict[str, Extract] = {}
    for key, stage in dict(zip(keys, stages, strict=True)).items():
        with suppress(FileNotFoundError):
            kernels[key] = CachedKernel(key)
        if key not in kernels:
            missing[key] = stage
    pool, started = ThreadPoolExecutor(os.process_cpu_count()), {}
    builder = functools.cache(lambda: library.Builder(pool))
    try:
        # The largest stage goes first, because the C++ compiler works while the next is lowered.
        for key, stage in sorted(missing.items(), key=lambda item: -len(item[1].nodes)):
            values = stage.input_values()
            inputs = inductor.fake_inputs(values, any_length=stage.piece.kind == "elementwise")
            graph = stage.module()
            try:
                if makes_libraries(values):
                    started[key] = builder().add(graph, inputs)
                else:
                    kernels[key] = CachedKernel(key, functools.partial(_build, graph, inputs))
            except library.NothingToCompile:
                kernels[key] = Replay(stage)
            except _UnsavableKernel as error:
                kernels[key] = error.kernel
        if started:
            builder().flush()
        kernels |= {key: CachedKernel(key, write) for key, write in started.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [kernels[key] for key in keys]


def _build(graph: torch.fx.GraphModule, inputs: list[Tensor], entry: Path) -> None:
    if kernel := inductor.build_artifact(graph, inputs, entry / ARTIFACT):
        raise _UnsavableKernel(kernel)


def key_of(stage: Extract) -> str:
    """Return the name of a stage's kernel in the cache."""
    values = stage.input_values()
    if stage.piece.kind == "elementwise":  # Its kernel takes vectors of any length.
        return cache_key([], stage.source(), [(x.dtype, x.ndim > 0) for x in values])
    return cache_key(values, stage.source(), [*map(memory_layout, values)], makes_libraries(values))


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
