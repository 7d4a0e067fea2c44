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
    """Runs a program, and replays it as a CUDA graph once it has warmed up.

    A CUDA graph reads fixed addresses. *Static* inputs, which keep their address from call to call
    as a donated state does, are read where they are. The other inputs are copied into the graph's
    own buffers, and new results are copied out of them.

    The first call runs without a graph, because it loads and tunes kernels. When a static input
    moves, the program warms up again, for twice as many calls each time, and is captured again.

    Args:
        run: The program.
        has_collectives: Whether it communicates. NCCL needs a collective to be captured on all
            ranks or on none, so the ranks then take each decision together.
    """

    def __init__(self, run: Run, has_collectives: bool = False) -> None:
        self.run, self.has_collectives = run, has_collectives
        self.warmup_calls = 1.0  # Infinite once a capture has failed.
        self.calls_since_reset = 0
        self.static_addresses: dict[int, int] = {}  # By the input's position.
        self.replay: Run | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        # The address 0 marks an input that always has to be copied.
        addresses = [x.data_ptr() if x.is_contiguous() else 0 for x in tensors]
        static = {i: old for i, old in self.static_addresses.items() if old and addresses[i] == old}
        if self.replay and not self._on_any_rank(len(static) < len(self.static_addresses)):
            return self.replay(tensors)
        if self.replay or self.calls_since_reset == 0:
            # Start warming up. Every input counts as static until it is seen to move.
            static, self.replay, self.calls_since_reset = dict(enumerate(addresses)), None, 0
        self.static_addresses = static
        self.calls_since_reset += 1
        if self.calls_since_reset > self.warmup_calls:
            replay = _capture(self.run, tensors, set(static))
            self.replay = None if self._on_any_rank(replay is None) else replay
            self.warmup_calls = 2 * self.warmup_calls if self.replay else math.inf
        return self.replay(tensors) if self.replay else self.run(tensors)

    def _on_any_rank(self, condition: bool) -> bool:
        # A program without collectives may be one that only some ranks run.
        return ranks.on_any(condition) if self.has_collectives else condition


def _capture(run: Run, tensors: Sequence[Tensor], static: set[int]) -> Run | None:
    """Capture the program, and return a function that replays it.

    Returns `None` if the program cannot be captured, as when it waits for the GPU.
    """
    layout = torch.contiguous_format
    copies = {i: x.clone(memory_format=layout) for i, x in enumerate(tensors) if i not in static}
    inputs, graph = [copies.get(i, x) for i, x in enumerate(tensors)], torch.cuda.CUDAGraph()
    try:
        with _capturing(graph, inputs[0].device):
            outputs = run(inputs)
    except RuntimeError:  # Nothing has run, so a call without a graph will raise any real error.
        return None
    # An output that is a static input goes back as the caller's own tensor.
    static_positions = {(inputs[i].data_ptr(), inputs[i].shape, inputs[i].dtype): i for i in static}
    origins = [
        static_positions.get((x.data_ptr(), x.shape, x.dtype)) if x.is_contiguous() else None
        for x in outputs
    ]
    new_outputs = [x for x, origin in zip(outputs, origins, strict=True) if origin is None]

    def replay(tensors: Sequence[Tensor]) -> list[Tensor]:
        private.copy_all(list(copies.values()), [tensors[i] for i in copies])
        graph.replay()
        results = [torch.empty_like(x) for x in new_outputs]
        private.copy_all(results, new_outputs)
        fresh = iter(results)
        return [next(fresh) if origin is None else tensors[origin] for origin in origins]

    return replay


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    before, stream = torch.cuda.get_sync_debug_mode(), torch.cuda.Stream(device)
    # A DataLoader's pinning thread may call CUDA meanwhile.
    capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    # A failed capture does not restore the caller's stream, so an outer context does.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(stream),
        warnings.catch_warnings(action="ignore"),
        capture,
    ):
        torch.cuda.set_sync_debug_mode("error")  # Raise before a wait corrupts the capture.
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
