"""Replay a program's kernel launches as one CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MAX_GRAPHS = 4

Run = Callable[[Sequence[Tensor]], list[Tensor]]


class Graphed:
    """A graph reads fixed addresses. Donated tensors keep theirs from call to call, so they are
    used where they lie; other inputs are copied in, and other outputs copied out."""

    def __init__(self, run: Run, donated: Sequence[int]) -> None:
        self.run, self.donated = run, set(donated)
        self.replays: dict[tuple[int, ...], Run] = {}
        self.warm = False

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        addresses = tuple(tensors[i].data_ptr() for i in self.donated)
        if addresses not in self.replays:
            # The first call loads and tunes kernels, which a capture does not allow.
            if not self.warm or len(self.replays) == MAX_GRAPHS:
                self.warm = True
                return self.run(tensors)
            self.replays[addresses] = self._capture(tensors)
        return self.replays[addresses](tensors)

    def _capture(self, tensors: Sequence[Tensor]) -> Run:
        inputs = [x if i in self.donated else x.clone() for i, x in enumerate(tensors)]
        graph = torch.cuda.CUDAGraph()
        # A DataLoader's pinning thread may call CUDA meanwhile.
        capture = torch.cuda.graph(graph, capture_error_mode="thread_local")
        with torch.cuda.device(inputs[0].device), capture:
            outputs = self.run(inputs)
        in_place = {inputs[i].data_ptr() for i in self.donated}

        def replay(tensors: Sequence[Tensor]) -> list[Tensor]:
            for i, x in enumerate(tensors):
                if i not in self.donated:
                    inputs[i].copy_(x)
            graph.replay()
            return [x if x.data_ptr() in in_place else x.clone() for x in outputs]

        return replay
