"""A function compiled for one signature."""

import collections
import functools
import pickle
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnlab.compile import aliasing, compiler, purity, writes
from fnlab.compile.cuda_graphs import Graphed, Run
from fnlab.compile.program import Program, assemble
from fnlab.compile.signature import constant, layout
from fnlab.compile.traceable import WrittenOutRNNs
from fnlab.core import private, scan, settings, tree
from fnlab.core.cache import cached
from fnlab.core.private import aten, compat
from fnlab.distributed import ranks

SHARED_MEMORY = "the function writes to, or calls as_strided on, an input that shares its memory"


@dataclass
class Variant:
    """Positions count the call's tensors, and then those in `closed_over`.

    Attributes:
        rebuild: Makes the function's result of the program's tensors.
        closed_over: The function's own objects, so that a swap of their `.data` is followed.
        written: The inputs that the function itself changes in place.
        from_start: The inputs that `as_strided` indexes from the start of their memory.
    """

    program: Program
    rebuild: Callable[[Sequence[Tensor]], Any]
    closed_over: list[Tensor]
    donated: list[int]
    written: list[int]
    from_start: list[int]
    precisions: settings.Precisions
    graphs: bool

    def __post_init__(self) -> None:
        self._layouts = [layout(x) for x in self.closed_over]
        self._autocast = bool(settings.autocasts())

    def is_stale(self) -> bool:
        """Whether a closed-over tensor has another shape, dtype, device or strides by now."""
        return [layout(x) for x in self.closed_over] != self._layouts

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """The trace took each input to have memory of its own, and to begin where that does."""
        if not (self.written or self.from_start):
            return True
        tensors = [*tensors, *self.closed_over]
        users = collections.Counter(map(aliasing.address, tensors))
        overlap = any(users[aliasing.address(tensors[i])] > 1 for i in self.written)
        return not (overlap or any(tensors[i].storage_offset() for i in self.from_start))

    def runner(self) -> Run:
        """The program, with a CUDA graph of its own, for a caller that skips `jit`'s checks."""
        run = self._new_run()

        def checked(tensors: Sequence[Tensor]) -> list[Tensor]:
            if self.is_stale():
                raise ValueError(
                    "a tensor that the step closes over has changed its shape, dtype or device"
                )
            if not self.accepts(tensors):
                raise ValueError(f"{SHARED_MEMORY}: give it a clone of that tensor")
            return run(tensors)

        return checked

    @functools.cached_property
    def run(self) -> Run:
        return self._new_run()

    def _new_run(self) -> Run:
        if self.graphs:
            return functools.partial(self._run, Graphed(self.program, self.program.has_collectives))
        return functools.partial(self._run, self.program)

    def _run(self, program: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = [*tensors, *(x.detach() if x.requires_grad else x for x in self.closed_over)]
        with (
            settings.fp32_precisions(self.precisions) if self.precisions else settings.lock,
            settings.without_autocast() if self._autocast else nullcontext(),
        ):
            results = program(tensors)
        if self.written:  # Autograd must learn that what it saved has changed.
            torch.autograd.graph.increment_version([tensors[i] for i in self.written])
        return results


def build(fn: Callable[..., Any], call: Any, donated: list[int], native: bool) -> Variant:
    """Trace `fn` for `call`, which is `(args, kwargs)`, and compile it if `native`."""
    tensors, with_inputs = tree.split_tensors(call)
    rebuilds = []

    def flat(*inputs: Tensor) -> list[Tensor]:
        args, kwargs = with_inputs(inputs)
        with WrittenOutRNNs():
            result = fn(*args, **kwargs)
        for leaf in tree.leaves(result):
            if not isinstance(leaf, Tensor):
                constant(leaf, result)
        outputs, rebuild = tree.split_tensors(result)
        rebuilds.append(rebuild)
        return outputs

    with torch.no_grad():
        trace = purity.without_global_draws(lambda: private.trace(flat, tensors))
        with compat.as_compile_error():
            unroll = writes.need_unrolling(trace.module.graph)
        if unroll:
            with scan.unrolled():
                trace = private.trace(flat, tensors)
    with (
        compat.as_compile_error(),
        private.without_gc_or_stack_traces(),
        settings.without_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        from_start = _indexed_from_start(trace.module.graph)
        module, written = writes.settle(trace.module, donated)
        program = assemble(module, compiler.compile_stage if native else compiler.interpret)
    inputs = [*tensors, *trace.closed_over]
    on_cuda = bool(inputs) and all(x.is_cuda for x in (*inputs, *program.literals.values()))
    # A CUDA graph works on copies of some inputs, which would take the function's writes.
    graphs = on_cuda and not (program.waits or written) and ranks.stay_on_the_gpu()
    return Variant(
        program,
        rebuilds[-1],
        trace.closed_over,
        donated,
        written,
        from_start,
        trace.precisions,
        graphs,
    )


def _indexed_from_start(graph: torch.fx.Graph) -> list[int]:
    calls = graph.find_nodes(op="call_function", target=aten.as_strided.default)
    roots = {aliasing.root(node) for node in calls if len(node.args) > 3}  # With an offset.
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node in roots]


def through_cache(key: str, build: Callable[[], Variant]) -> Variant:
    """The variant that an earlier process stored under this key, or else `build()`."""
    build = functools.cache(build)

    def store(entry: Path) -> None:
        variant = build()
        if not variant.closed_over:  # No key can vouch for a closed-over tensor's values.
            with suppress(pickle.PicklingError):  # A kernel has no file, or a result no name.
                (entry / "program.pickle").write_bytes(pickle.dumps(variant))

    file = cached("traces", key, store) / "program.pickle"
    try:
        return pickle.loads(file.read_bytes())
    except (FileNotFoundError, *compat.GONE):  # It was not stored, or a kernel cannot be loaded.
        return build()
