"""Answers in which an example that has halted leaves the batch, and costs nothing more."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnlab.compile.jit import jit
from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.methods.deep_supervision.segments import Recurrence, choose, per_example
from fnlab.optim.base import require


class Answer(NamedTuple):
    """Each unit's latest output, the segments that it has run, and whether it will run more."""

    output: Tree
    depth: Tensor
    going: Tensor


class Solver:
    """Runs `slots` examples at a time. A slot whose example has halted takes the next one.

    With `compile`, a full set of slots runs compiled. `cache_key` is as for `jit`. `state` is the
    model state that training ended with, if there is one.
    """

    def __init__(
        self,
        model: Recurrence,
        *,
        slots: int = 32,
        compile: bool = False,
        cache_key: str | None = None,
        state: Tree = None,
    ) -> None:
        require(slots >= 1, "slots", "at least 1", slots)
        self.model, self.slots, self.state = model, slots, state
        self.full: Any = jit(self._advance, cache_key=cache_key) if compile else self._advance

    def __call__(self, params: Tree, data: Tree, max_segments: int, halting: bool = True) -> Answer:
        """The answers to all of `data`, in order. Without `halting`, the depth is fixed."""
        return deque(self.progress(params, data, max_segments, halting), maxlen=1)[0]

    @torch.no_grad()
    def progress(
        self, params: Tree, data: Tree, max_segments: int, halting: bool = True
    ) -> Iterator[Answer]:
        """The answer so far, after each call of the segment. It is updated in place."""
        require(max_segments >= 1, "max_segments", "at least 1", max_segments)
        device, count = device_of(params), len(tree.leaves(data)[0])
        require(count >= 1, "the number of examples", "at least 1", count)
        limits = torch.tensor(max_segments, device=device), torch.tensor(halting, device=device)

        def load(first: int, end: int) -> dict[str, Any]:
            batch = tree.map(lambda x: torch.as_tensor(x[first:end], device=device), data)
            return self.model.slots(batch) | {"row": torch.arange(first, end, device=device)}

        taken, answer = min(count, self.slots), None
        slots = load(0, taken)
        while len(rows := slots["row"]):
            run = self.full if len(rows) == self.slots else self._advance
            ran, (output, slots) = slots["going"], run(params, self.state, slots, *limits)
            if answer is None:
                blank = tree.map(
                    lambda x: x.new_zeros(count, *x.shape[1:]), (output, slots["depth"])
                )
                answer = Answer(blank[0], blank[1], ran.new_ones(count, *ran.shape[1:]))
            if self.model.per_token:
                output = choose(ran, output, _rows(answer.output, rows))
            _put(answer, rows, Answer(output, slots["depth"], slots["going"]))
            yield answer
            stays = per_example(slots["going"]).any(1)
            free = (~stays).nonzero()[:, 0]
            if len(filled := free[: count - taken]):
                _put(slots, filled, load(taken, taken + len(filled)))
                taken, stays[filled] = taken + len(filled), True
            if len(filled) < len(free):
                slots = _rows(slots, stays)

    def _advance(
        self, params: Tree, state: Tree, slots: Tree, *limits: Tensor
    ) -> tuple[Tree, Tree]:
        result, _ = self.model.run(params, slots["carry"], slots["batch"], state=state)
        slots = self.model.after(result, slots, *limits)
        # Slots are written in place, and must not be the caller's data.
        return result.output, slots | tree.map(torch.clone, {n: slots[n] for n in ("batch", "row")})


def _rows(arrays: Tree, rows: Tensor) -> Tree:
    return tree.map(lambda x: x[rows], arrays)


def _put(arrays: Tree, rows: Tensor, values: Tree) -> None:
    tree.map(lambda x, new: x.index_copy_(0, rows, new), arrays, values)
