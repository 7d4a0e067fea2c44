"""A variant: one compiled version of a function, for calls with one signature."""

import collections
import copy
import functools
import operator
import pickle
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnlab.compile import aliasing, module_state, purity, writes
from fnlab.compile.costs import Extent
from fnlab.compile.cuda_graphs import Graphed, Run
from fnlab.compile.guards import Guards, Snapshot
from fnlab.compile.partition import build_program
from fnlab.compile.program import Program
from fnlab.compile.signature import static_key, tensor_metadata
from fnlab.compile.traceable import UnfusedRNNs
from fnlab.core import private, scan, settings, tree
from fnlab.core.cache import cached
from fnlab.core.private import aten, compat
from fnlab.core.private.tracing import Trace
from fnlab.core.tree import Tree
from fnlab.distributed import ranks

type Call = tuple[tuple[Any, ...], dict[str, Any]]  # The `args` and `kwargs` of a call.

SHARED_MEMORY = "the function writes to, or calls as_strided on, an input that shares its memory"


@dataclass
class Variant:
    """A compiled function. Its inputs are the call's tensors, followed by `closed_over`.

    Attributes:
        program: Computes the tensors of the result.
        rebuild: Puts those tensors into the tree that the function returns.
        closed_over: The tensors that the function reads without being passed them. They are the
            function's own objects, so that an assignment to their `.data` is followed.
        guards: The Python values that the function closes over.
        donated: The positions of the inputs that results may overwrite.
        mutated: The positions of the inputs that the function itself changes in place.
        needs_zero_offset: The positions of the inputs on which the function calls `as_strided`
            with an offset, which counts from the start of their storage.
        precisions: The float32 precisions that the function sets while its operators run.
        use_cuda_graph: Whether the program is replayed as a CUDA graph.
    """

    program: Program
    rebuild: Callable[[Sequence[Tensor]], Tree]
    closed_over: list[Tensor]
    guards: Guards
    donated: list[int]
    mutated: list[int]
    needs_zero_offset: list[int]
    precisions: settings.Precisions
    use_cuda_graph: bool

    def __post_init__(self) -> None:
        self._metadata = [tensor_metadata(x) for x in self.closed_over]
        self._under_autocast = bool(settings.autocasts())

    def changed_value(self) -> str | None:
        """Name a closed-over value that has changed since the trace, if there is one."""
        if [tensor_metadata(x) for x in self.closed_over] != self._metadata:
            return "the shape, dtype or device of a closed-over tensor"
        return self.guards.changed()

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the program is right for these tensors, given how they share memory.

        The trace assumed that each input has a storage of its own, and starts at its beginning.
        """
        if not (self.mutated or self.needs_zero_offset):
            return True
        tensors = [*tensors, *self.closed_over]
        counts = collections.Counter(map(aliasing.storage_address, tensors))
        overlap = any(counts[aliasing.storage_address(tensors[i])] > 1 for i in self.mutated)
        return not (overlap or any(tensors[i].storage_offset() for i in self.needs_zero_offset))

    def runner(self) -> Run:
        """Return the program, with a CUDA graph of its own, for a caller that bypasses `jit`."""
        run = self._new_run()

        def checked(tensors: Sequence[Tensor]) -> list[Tensor]:
            if not self.accepts(tensors):
                raise ValueError(f"{SHARED_MEMORY}: give it a clone of that tensor")
            return run(tensors)

        return checked

    @functools.cached_property
    def run(self) -> Run:
        """The program as `jit` calls it, on tensors that it has checked."""
        return self._new_run()

    def _new_run(self) -> Run:
        if self.use_cuda_graph:
            return functools.partial(self._run, Graphed(self.program, self.program.has_collectives))
        return functools.partial(self._run, self.program)

    def _run(self, program: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = [*tensors, *(x.detach() if x.requires_grad else x for x in self.closed_over)]
        with (
            settings.fp32_precisions(self.precisions) if self.precisions else settings.lock,
            settings.without_autocast() if self._under_autocast else nullcontext(),
        ):
            results = program(tensors)
        if self.mutated:  # Autograd must learn that a tensor which it saved has changed.
            torch.autograd.graph.increment_version([tensors[i] for i in self.mutated])
        return results


def build_variant(
    fn: Callable[..., Tree],
    call: Call,
    donated: list[int],
    *,
    extent: Extent | float,
    guarded: bool,
) -> Variant:
    """Trace `fn` for a call, and compile it.

    Args:
        fn: The function to trace.
        call: Its arguments. Nothing is computed with their tensors.
        donated: The positions, among the call's tensors, of those that results may overwrite.
        extent: How much to compile, or the number of calls from which to decide that.
        guarded: Whether to search the function's closure and globals for values to guard.

    Raises:
        CompileError: If torch cannot trace or compile the function, which may still run eagerly.
    """
    tensors, rebuild_call = tree.split_tensors(call)
    # Whoever donates arguments takes the new state from the result, and not from their dicts.
    flat_fn = _FlatFunction(fn, rebuild_call, may_change_arguments=bool(donated))
    snapshot = Snapshot(fn if guarded else None)

    def trace_once() -> tuple[Trace, module_state.ModuleCalls]:
        with module_state.recording() as calls:
            return private.trace(flat_fn, tensors), calls

    with torch.no_grad(), snapshot.restored_on_error():
        trace, calls = purity.without_global_draws(trace_once)
        module_state.require_stateless(copy.copy(flat_fn), tensors, calls)
        guards = snapshot.guards(trace.closed_over, calls)
        with compat.as_compile_error():
            unroll = writes.scans_need_unrolling(trace.module.graph)
        if unroll:
            with scan.unrolled():
                trace, _ = trace_once()
    with (
        compat.as_compile_error(),
        private.without_gc_or_stack_traces(),
        settings.without_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        needs_zero_offset = _inputs_needing_zero_offset(trace.module.graph)
        module, mutated = writes.move_to_epilogue(trace.module, donated)
        program = build_program(module, extent)
    inputs = [*tensors, *trace.closed_over]
    on_cuda = bool(inputs) and all(x.is_cuda for x in (*inputs, *program.constants.values()))
    # A CUDA graph works on copies of some inputs, so the function's writes to them would be lost.
    capturable = on_cuda and not program.synchronizes and not mutated
    return Variant(
        program=program,
        rebuild=flat_fn.rebuild_result,
        closed_over=trace.closed_over,
        guards=guards,
        donated=donated,
        mutated=mutated,
        needs_zero_offset=needs_zero_offset,
        precisions=trace.precisions,
        use_cuda_graph=capturable and ranks.collectives_are_capturable(),
    )


class _FlatFunction:
    """A function of trees as a function from tensors to a list of tensors, which can be traced.

    Attributes:
        rebuild_result: After a call, puts such a list into the tree that the function returned.
    """

    rebuild_result: Callable[[Sequence[Tensor]], Tree]

    def __init__(
        self,
        fn: Callable[..., Tree],
        rebuild_call: Callable[[Sequence[Tensor]], Call],
        may_change_arguments: bool,
    ) -> None:
        self.fn, self.rebuild_call = fn, rebuild_call
        self.may_change_arguments = may_change_arguments

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        args, kwargs = self.rebuild_call(inputs)
        before, structure = tree.flatten((args, kwargs))
        with UnfusedRNNs():
            result = self.fn(*args, **kwargs)
        after, new_structure = tree.flatten((args, kwargs))
        is_unchanged = new_structure == structure and all(
            map(operator.is_, before, after, strict=True)
        )
        if not (is_unchanged or self.may_change_arguments):
            raise compat.CompileError(
                "the function changes a dict or a list that it is passed. Return a new one"
            )
        for leaf in tree.leaves(result):
            if not isinstance(leaf, Tensor):
                static_key(leaf, result)  # Refuses a mutable object, which all calls would share.
        outputs, self.rebuild_result = tree.split_tensors(result)
        return outputs


def _inputs_needing_zero_offset(graph: torch.fx.Graph) -> list[int]:
    calls = graph.find_nodes(op="call_function", target=aten.as_strided.default)
    bases = {aliasing.base(node) for node in calls if len(node.args) > 3}  # The offset is fourth.
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node in bases]


def load_or_build(key: str, build: Callable[[], Variant]) -> Variant:
    """Return the variant that an earlier process stored under this key, or build and store it."""
    build = functools.cache(build)

    def store(entry: Path) -> None:
        variant = build()
        if not variant.closed_over:  # Another process could not find the closed-over tensors.
            # A kernel may have no file, and a result may be of a class that cannot be imported.
            with suppress(pickle.PicklingError):
                (entry / "program.pickle").write_bytes(pickle.dumps(variant))

    file = cached("traces", key, store) / "program.pickle"
    try:
        return pickle.loads(file.read_bytes())
    except (FileNotFoundError, *compat.MISSING_API_ERRORS):
        return build()  # The variant was not stored, or one of its kernels cannot be loaded.
