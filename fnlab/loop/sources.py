"""Where the loop's batches come from, and how each kind of source resumes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fnlab.core import tree
from fnlab.core.devices import as_tensor
from fnlab.core.tree import Tree

# A function from the step number to a batch, or an iterable of batches.
Data = Callable[[int], Tree] | Iterable[Tree]

_END = sentinel("_END")


def seed_generator(seed: int, step: int) -> None:
    """Seed torch's global CPU generator for one step of a run."""
    torch.default_generator.manual_seed((seed * 0x9E3779B1 + step) % 2**32)


def steps_per_epoch(data: Data) -> float:
    """Return how many batches make one pass over the data."""
    if hasattr(data, "steps_per_epoch"):
        return float(data.steps_per_epoch)
    with suppress(TypeError):  # A `DataLoader` has a length only if its dataset does.
        if isinstance(data, Sized):
            return len(data)
    raise ValueError(
        "num_epochs needs data with a length, such as fnlab.data.batches or a DataLoader: "
        "give num_steps instead"
    )


class Source:
    """Gives the batch for each step, on the training device. An iterable restarts when it ends."""

    def __init__(self, data: Data, seed: int, device: torch.device) -> None:
        self.data: Any = data
        self.seed, self.device = seed, device
        self.iterator: Iterator[Tree] | None = None
        self.latest: Tree = None  # The batch that was given last.

    def state(self) -> Tree:
        """Return the data's `state_dict` for a checkpoint, or `None` if it has none."""
        return self.data.state_dict() if hasattr(self.data, "state_dict") else None

    def restore(self, state: Tree, step: int) -> None:
        """Continue at `step`. An iterable that saved no state is replayed up to there."""
        if state is not None:
            self.data.load_state_dict(state)
        elif isinstance(self.data, Iterable):
            for earlier in range(step):
                self._fetch(earlier)

    def __call__(self, step: int) -> Tree:
        self.latest = self._to_device(self._fetch(step))
        return self.latest

    def _fetch(self, step: int) -> Tree:
        # This makes anything that uses torch's global generator reproducible, such as shuffling.
        seed_generator(self.seed, step)
        if not isinstance(self.data, Iterable):
            return self.data(step)
        for _ in range(2):  # The second try restarts an iterable that has ended.
            if self.iterator is None:
                self.iterator = iter(self.data)
            if (batch := next(self.iterator, _END)) is not _END:
                return batch
            self.iterator = None
        raise ValueError(f"the data ran out of batches at step {step:,}")

    def _to_device(self, batch: Tree) -> Tree:
        return tree.map(
            self._leaf_to_device, batch, is_leaf=lambda x: isinstance(x, PackedSequence)
        )

    def _leaf_to_device(self, leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # Its batch sizes must stay on the CPU.
            return leaf.to(self.device)  # type: ignore[arg-type]
        if isinstance(leaf, Mapping):  # Such as a tokenizer's output.
            return self._to_device(dict(leaf))
        if isinstance(leaf, np.ndarray | np.generic | float):
            leaf = torch.tensor(leaf)
        if isinstance(leaf, Tensor) and leaf.is_cpu and self.device.type == "cuda":
            # A copy from pinned memory is asynchronous, so it overlaps with the previous step.
            pinned = torch.empty_like(leaf, pin_memory=True).copy_(leaf)
            return pinned.to(self.device, non_blocking=True)
        if isinstance(leaf, Tensor):
            # BLAS may round differently on memory that torch did not align.
            return as_tensor(leaf, self.device, copy=bool(leaf.data_ptr() % 64))
        return leaf
