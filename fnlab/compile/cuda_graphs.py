"""Replay a program's kernel launches as one CUDA graph."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fnlab.core import private
from fnlab.distributed import ranks

Run = Callable[[Sequence[Tensor]], list[Tensor]]


class Graphed:
    """A graph reads fixed addresses. Inputs that keep theirs from call to call, as a donated state
    does, are used where they lie. The others are copied in, and new results are copied out.

    When one of the first kind moves, the program runs by itself for a while, twice as long each
    time, and is then captured again. So are its first calls, which load and tune kernels.

    NCCL needs a collective to be captured on all ranks or on none. Addresses and failures differ
    between ranks, so for a program with collectives they take each decision together.
    """

    def __init__(self, run: Run, has_collectives: bool = False) -> None:
        self.run, self.patience, self.waited = run, 1.0, 0
        self.steady: dict[int, int] = {}  # The address of each input that has kept it.
        self.replay: Run | None = None
        self.has_collectives = has_collectives

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        places = [x.data_ptr() if x.is_contiguous() else 0 for x in tensors]
        steady = {i: place for i, place in self.steady.items() if place and places[i] == place}
        if self.replay and not self._on_any_rank(len(steady) < len(self.steady)):
            return self.replay(tensors)
        if self.replay or not self.waited:
            steady, self.replay, self.waited = dict(enumerate(places)), None, 0
        self.steady, self.waited = steady, self.waited + 1
        if self.waited > self.patience:
            replay = _capture(self.run, tensors, set(steady))
            self.replay = None if self._on_any_rank(replay is None) else replay
            self.patience = 2 * self.patience if self.replay else math.inf
        if self.replay:
            return self.replay(tensors)
        return self.run(tensors)

    def _on_any_rank(self, condition: bool) -> bool:
        # A program without collectives may be one that only some ranks run.
        return ranks.on_any(condition) if self.has_collectives else condition


def _capture(run: Run, tensors: Sequence[Tensor], steady: set[int]) -> Run | None:
    """`None` if the program turns out to wait for the GPU."""
    layout = torch.contiguous_format
    copies = {i: x.clone(memory_format=layout) for i, x in enumerate(tensors) if i not in steady}
    inputs, graph = [copies.get(i, x) for i, x in enumerate(tensors)], torch.cuda.CUDAGraph()
    try:
        with _capturing(graph, inputs[0].device):
            outputs = run(inputs)
    except RuntimeError:  # Nothing has run yet, so the plain call meets any other fault again.
        return None
    # An output that is a steady input goes back as the caller's own tensor.
    own = {(inputs[i].data_ptr(), inputs[i].shape, inputs[i].dtype): i for i in steady}
    origins = [
        own.get((x.data_ptr(), x.shape, x.dtype)) if x.is_contiguous() else None for x in outputs
    ]
    new = [x for x, origin in zip(outputs, origins, strict=True) if origin is None]

    def replay(tensors: Sequence[Tensor]) -> list[Tensor]:
        private.copy_all(list(copies.values()), [tensors[i] for i in copies])
        graph.replay()
        results = [torch.empty_like(x) for x in new]
        private.copy_all(results, new)
        fresh = iter(results)
        return [next(fresh) if origin is None else tensors[origin] for origin in origins]

    return replay


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    before, stream = torch.cuda.get_sync_debug_mode(), torch.cuda.Stream(device)
    # A DataLoader's pinning thread may call CUDA meanwhile.
    capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    # The outer stream puts the caller's back, which a capture that fails does not.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(stream),
        warnings.catch_warnings(action="ignore"),
        capture,
    ):
        torch.cuda.set_sync_debug_mode("error")  # Before the wait can spoil the capture.
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
