"""What a job's step computes, found by watching it once, so that equal steps can be shared."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fnlab.core import knobs, private, tree
from fnlab.core.devices import device_of
from fnlab.loop.jobs import Job
from fnlab.loop.sources import Source


class Probe:
    """Two jobs with one `signature` run the same operators on the same constants. They differ
    only in their states, batches and `knobs`. A step that cannot be watched has no signature.

    Attributes:
        operators, produced: How many operators ran, and the bytes that they wrote.
    """

    def __init__(self, job: Job, turns_knobs: bool = True) -> None:
        self.operators = self.produced = 0
        self.knobs: dict[tuple[str, float], Tensor] = {}
        self._hash, self._numbers, self._count = xxhash.xxh3_128(), WeakIdKeyDictionary(), 0
        self._watching, self._turns_knobs, self.reads_values = True, turns_knobs, False
        state = job.initial_state()
        self.device = device_of(state)
        self.signature: str | None = None
        if isinstance(job.data, Iterable):  # It cannot spare a batch, and need not keep one shape.
            return
        with torch.random.fork_rng(devices=[]):
            inputs = (*state, Source(job.data, job.seed, self.device)(0))
        # A Python value in the batch may later lead to code that does not run now.
        if all(isinstance(x, Tensor) for x in tree.leaves(inputs)):
            self._note(inputs, own=True)
            # Such a member trains by itself, and meets any mistake in its step again there.
            with suppress(Exception):
                with knobs.reading(self._knob), private.intercepting(self._operator):
                    self._note(job.step(*inputs))
                self.signature = self._hash.hexdigest()

    @classmethod
    def of(cls, job: Job) -> Self:
        """With constants for knobs, if the step needs one as a Python number."""
        probe = cls(job)
        if probe.knobs and (probe.reads_values or probe.signature is None):
            return cls(job, turns_knobs=False)
        return probe

    def values(self) -> Tensor:
        return torch.tensor([float(value) for _, value in self.knobs], device=self.device)

    def _knob(self, name: str, value: float) -> Tensor | float:
        if not self._turns_knobs:
            return value
        if (name, value) not in self.knobs:
            with self._unwatched():
                self.knobs[name, value] = torch.tensor(float(value), device=self.device)
            self._note((name, self.knobs[name, value]), own=True)
        return self.knobs[name, value]

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        before, self._watching = self._watching, False
        yield
        self._watching = before

    def _operator(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._watching:
            return op(*args, **kwargs)
        self.reads_values |= torch.Tag.data_dependent_output in op.tags
        self._note((str(op), args, kwargs))
        result = op(*args, **kwargs)
        self._note(result, own=True)
        if not op.is_view:
            self.operators += 1
            self.produced += sum(x.nbytes for x in tree.leaves(result) if isinstance(x, Tensor))
        return result

    def _note(self, values: Any, own: bool = False) -> None:
        """Hash a tensor by where it came from, or by its content if it came from outside."""
        leaves, spec = tree.flatten(values)
        for i, x in enumerate(leaves):
            if isinstance(x, Tensor):
                if x not in self._numbers:
                    self._numbers[x], self._count = self._count, self._count + 1
                    if not own:
                        with self._unwatched():
                            flat = x.detach().cpu().reshape(-1).contiguous()
                            self._hash.update(flat.view(torch.uint8).numpy().data)
                leaves[i] = (self._numbers[x], x.shape, x.dtype, x.device)
        self._hash.update(repr((spec, leaves)).encode())
