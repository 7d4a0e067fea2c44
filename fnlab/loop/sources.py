"""Where the loop's batches come from, and how each kind of source resumes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fnlab.core import tree
from fnlab.core.devices import as_tensor
from fnlab.core.tree import Tree

Data = Callable[[int], Tree] | Iterable[Tree]

_END = sentinel("_END")


class Source:
    """A function of the step, or an iterable that starts again whenever it ends."""

    def __init__(self, data: Data, seed: int, device: torch.device) -> None:
        self.data: Any = data
        self.seed, self.device = seed, device
        self.iterator: Iterator[Tree] | None = None

    def state(self) -> Tree:
        return self.data.state_dict() if hasattr(self.data, "state_dict") else None

    def restore(self, state: Tree, step: int) -> None:
        if state is not None:
            self.data.load_state_dict(state)
        elif isinstance(self.data, Iterable):
            for earlier in range(step):
                self._fetch(earlier)

    def __call__(self, step: int) -> Tree:
        return self._all_placed(self._fetch(step))

    def _fetch(self, step: int) -> Tree:
        # Whatever uses torch's global generator, such as a DataLoader's shuffle, then repeats.
        torch.default_generator.manual_seed((self.seed * 0x9E3779B1 + step) % 2**32)
        if not isinstance(self.data, Iterable):
            return self.data(step)
        for _ in range(2):
            if self.iterator is None:
                self.iterator = iter(self.data)
            if (batch := next(self.iterator, _END)) is not _END:
                return batch
            self.iterator = None
        raise ValueError(f"the data ran out of batches at step {step:,}")

    def _all_placed(self, batch: Tree) -> Tree:
        return tree.map(self._placed, batch, is_leaf=lambda x: isinstance(x, PackedSequence))

    def _placed(self, leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # Its batch sizes must stay on the CPU.
            return leaf.to(self.device)
        if isinstance(leaf, Mapping):  # Such as a tokenizer's output.
            return self._all_placed(dict(leaf))
        if isinstance(leaf, np.ndarray | np.generic | float):
            leaf = torch.tensor(leaf)
        if isinstance(leaf, Tensor) and leaf.is_cpu and self.device.type == "cuda":
            # From pinned memory of its own, the copy need not wait for the step before it.
            pinned = torch.empty_like(leaf, pin_memory=True).copy_(leaf)
            return pinned.to(self.device, non_blocking=True)
        if isinstance(leaf, Tensor):
            # BLAS may round differently on memory that torch did not align.
            return as_tensor(leaf, self.device, copy=bool(leaf.data_ptr() % 64))
        return leaf
