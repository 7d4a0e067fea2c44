"""Runs a job's step once and hashes its operators, to find the jobs that can share a step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fnlab.core import knobs, private, tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.loop.jobs import Job
from fnlab.loop.sources import Source


class Probe:
    """A record of one eager call of a job's step.

    Args:
        job: The job. Its own state and data are not changed.
        knobs_as_tensors: Whether `knob` returns tensors during the call, or its Python numbers.

    Attributes:
        signature: Two jobs with the same signature run the same operators on the same constants,
            and differ only in their states, batches and knobs. It is `None` if the step could not
            be recorded.
        knobs: The tensor for each `(name, value)` that the step read through `knob`.
        num_operators: How many operators ran, not counting views.
        bytes_written: The total size of their results.
        reads_values: Whether the step read a tensor's value in Python, as `.item()` does.
    """

    def __init__(self, job: Job, knobs_as_tensors: bool = True) -> None:
        self.num_operators = self.bytes_written = 0
        self.knobs: dict[tuple[str, float], Tensor] = {}
        self._hash = xxhash.xxh3_128()
        self._tensor_ids, self._next_id = WeakIdKeyDictionary(), 0
        self.reads_values = False
        self._recording, self._knobs_as_tensors = True, knobs_as_tensors
        state = job.initial_state()
        self.device = device_of(state)
        self.signature: str | None = None
        # Taking a batch would advance an iterable, and its batches may vary in shape.
        if isinstance(job.data, Iterable):
            return
        with torch.random.fork_rng(devices=[]):
            inputs = (*state, Source(job.data, job.seed, self.device)(0))
        # A Python value in the batch may later lead to code that does not run now.
        if all(isinstance(x, Tensor) for x in tree.leaves(inputs)):
            self._record(inputs, is_internal=True)
            # If the step fails, the member trains by itself, where any real mistake is raised.
            with suppress(Exception):
                with knobs.reading(self._knob), private.intercepting(self._operator):
                    self._record(job.step(*inputs))
                self.signature = self._hash.hexdigest()

    @classmethod
    def of(cls, job: Job) -> Self:
        """Probe a job. If its step needs a knob as a Python number, the knobs become constants."""
        probe = cls(job)
        if probe.knobs and (probe.reads_values or probe.signature is None):
            return cls(job, knobs_as_tensors=False)
        return probe

    def knob_values(self) -> Tensor:
        """Return the values of the knobs as a vector, in the order in which they were read."""
        return torch.tensor([float(value) for _, value in self.knobs], device=self.device)

    def _knob(self, name: str, value: float) -> Tensor | float:
        if not self._knobs_as_tensors:
            return value
        if (name, value) not in self.knobs:
            with self._paused():
                self.knobs[name, value] = torch.tensor(float(value), device=self.device)
            self._record((name, self.knobs[name, value]), is_internal=True)
        return self.knobs[name, value]

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._recording = self._recording, False
        yield
        self._recording = before

    def _operator(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._recording:
            return op(*args, **kwargs)
        self.reads_values |= torch.Tag.data_dependent_output in op.tags
        self._record((str(op), args, kwargs))
        result = op(*args, **kwargs)
        self._record(result, is_internal=True)
        if not op.is_view:
            self.num_operators += 1
            self.bytes_written += sum(
                x.nbytes for x in tree.leaves(result) if isinstance(x, Tensor)
            )
        return result

    def _record(self, values: Tree, is_internal: bool = False) -> None:
        """Hash a tree. A tensor counts by its order of appearance, and a constant by value too."""
        leaves, spec = tree.flatten(values)
        for i, x in enumerate(leaves):
            if isinstance(x, Tensor):
                if x not in self._tensor_ids:
                    self._tensor_ids[x], self._next_id = self._next_id, self._next_id + 1
                    if not is_internal:
                        with self._paused():
                            flat = x.detach().cpu().reshape(-1).contiguous()
                            self._hash.update(flat.view(torch.uint8).numpy().data)
                leaves[i] = (self._tensor_ids[x], x.shape, x.dtype, x.device)
        self._hash.update(repr((spec, leaves)).encode())
