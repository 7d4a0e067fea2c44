"""Inference in which an example that has halted leaves the batch, and costs nothing more."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnlab.compile.jit import jit
from fnlab.core import random, tree
from fnlab.core.devices import device_of
from fnlab.core.ranges import require_at_least
from fnlab.core.tree import Tree
from fnlab.methods.calling import require_same_statistics
from fnlab.methods.deep_supervision.segments import Recurrence, choose, per_example


class Answer(NamedTuple):
    """What a `Solver` has found. A unit is an example, or with `per_token` one of its tokens.

    Attributes:
        output: Each unit's output from the last segment that it ran.
        depth: How many segments each unit has run, int64 `[examples]` or `[examples, length]`.
        going: Whether each unit has yet to halt. It is all false in a final answer.
    """

    output: Tree
    depth: Tensor
    going: Tensor


class Solver:
    """Runs a trained recurrence on any number of examples, each until it halts.

    The batch has a fixed number of slots. When an example halts, the next one takes its slot.

    Args:
        model: The recurrence.
        slots: How many examples run at a time.
        compile: Whether to compile the segment. The last, smaller batches always run eagerly.
        cache_key: As for `fnlab.jit`.
        state: The model state that training ended with, if there is one.
        surest: Answer with the segment that had the highest halting value, and not with the last.
            That matters for an example that never halts, if its answer decays with depth.
        restart_every: An example that has run this many segments without halting starts again,
            from its first carry plus normal noise. That frees a model which has settled on a wrong
            answer. If it never halts, it gets its surest answer. The noise depends only on the
            depth and on the carry's shape, and not on the other examples. None or 0 never restarts.
        restart_noise: The standard deviation of that noise. The default suits a carry whose root
            mean square is 1. Much more can drown the question, and then wrong answers halt.

    Raises:
        ValueError: If a model whose tokens halt by themselves is given `restart_every`.

    Example:
        >>> def count_down(params, carry, batch):
        ...     carry = carry - params["step"]
        ...     return carry, carry, 0.5 - carry  # The output, the carry and the halt logit.
        >>> solver = Solver(Recurrence(count_down, start=lambda batch: batch))
        >>> solver({"step": torch.ones(1)}, torch.tensor([[1.0], [3.0]]), max_segments=9).depth
        tensor([1, 3])
    """

    def __init__(
        self,
        model: Recurrence,
        *,
        slots: int = 32,
        compile: bool = False,
        cache_key: str | None = None,
        state: Tree = None,
        surest: bool = False,
        restart_every: int | None = None,
        restart_noise: float = 0.4,
    ) -> None:
        require_at_least(1, slots=slots)
        require_at_least(0, restart_every=restart_every, restart_noise=restart_noise)
        if restart_every and model.per_token:
            raise ValueError("restart_every is for whole examples, and this model halts per token")
        self.model, self.slots, self.state, self.surest = model, slots, state, surest
        self.restart_every, self.restart_noise = restart_every, restart_noise
        self._advance_full: Any = (
            jit(self._advance, cache_key=cache_key) if compile else self._advance
        )

    def __call__(self, params: Tree, data: Tree, max_segments: int, halting: bool = True) -> Answer:
        """Answer all of the examples.

        Args:
            params: The model's parameters.
            data: A tree of arrays or tensors, each `[examples, ...]`.
            max_segments: The most segments that an example runs.
            halting: If false, every example runs `max_segments` segments, and none restarts.

        Returns:
            The answers, in the order of `data`.

        Raises:
            ValueError: If there is no example, the model updates its running statistics, or it
                has no halting value and is to restart.
        """
        return deque(self.progress(params, data, max_segments, halting), maxlen=1)[0]

    @torch.no_grad()
    def progress(
        self, params: Tree, data: Tree, max_segments: int, halting: bool = True
    ) -> Iterator[Answer]:
        """Like calling the solver, but yield the answer, updated in place, after every segment."""
        require_at_least(1, max_segments=max_segments)
        device, count = device_of(params), len(tree.leaves(data)[0])
        if not count:
            raise ValueError("there are no examples to solve")
        limits = torch.tensor(max_segments, device=device), torch.tensor(halting, device=device)

        def load(first: int, end: int) -> dict[str, Any]:
            batch = tree.map(lambda x: torch.as_tensor(x[first:end], device=device), data)
            slots = self.model.slots(batch) | {"row": torch.arange(first, end, device=device)}
            return slots | {"highest": torch.full(slots["going"].shape, -torch.inf, device=device)}

        taken, answer = min(count, self.slots), None
        slots = load(0, taken)
        while len(rows := slots["row"]):
            run = self._advance_full if len(rows) == self.slots else self._advance
            output, is_answer, slots, new_state = run(params, self.state, slots, *limits)
            require_same_statistics(self.state, new_state)
            if answer is None:
                blank = tree.map(
                    lambda x: x.new_zeros(count, *x.shape[1:]), (output, slots["depth"])
                )
                answer = Answer(blank[0], blank[1], is_answer.new_ones(blank[1].shape))
            if self.model.per_token or self.surest or self.restart_every:
                output = choose(is_answer, output, _rows(answer.output, rows))
            _put(answer, rows, Answer(output, slots["depth"], slots["going"]))
            yield answer
            stays = per_example(slots["going"]).any(1)
            if self.restart_every and halting:
                self._restart(slots, stays & (slots["depth"] % self.restart_every == 0))
            free = (~stays).nonzero()[:, 0]
            if len(filled := free[: count - taken]):
                _put(slots, filled, load(taken, taken + len(filled)))
                taken, stays[filled] = taken + len(filled), True
            if len(filled) < len(free):
                slots = _rows(slots, stays)

    def _restart(self, slots: Tree, which: Tensor) -> None:
        for row in which.nonzero():
            carry = self.model.start(_rows(slots["batch"], row))
            key = random.key(int(slots["depth"][row]), which.device)
            _put(slots["carry"], row, _with_noise(carry, key, self.restart_noise))

    def _advance(
        self, params: Tree, state: Tree, slots: Tree, max_segments: Tensor, halting: Tensor
    ) -> tuple[Tree, Tensor, Tree, Tree]:
        result, state = self.model.run(params, slots["carry"], slots["batch"], state=state)
        is_answer, highest = slots["going"].clone(), slots["highest"].clone()
        slots = self.model.after(result, slots, max_segments, halting)
        if self.restart_every and result.halt is None:
            raise ValueError("restart_every needs a halting value to choose among the attempts")
        if (self.surest or self.restart_every) and (halt := result.halt) is not None:
            sureness = halt[..., 0] - (halt[..., 1] if halt.shape[-1] == 2 else 0)
            is_answer &= ~((sureness < highest) & (halting | self.surest))
            highest = highest.maximum(sureness)
        # Slots are written in place, and must not be the caller's data.
        copies = tree.map(torch.clone, {"batch": slots["batch"], "row": slots["row"]})
        return result.output, is_answer, slots | copies | {"highest": highest}, state


def _with_noise(carry: Tree, key: Tensor, std: float) -> Tree:
    leaves, spec = tree.flatten(carry)
    noisy = [
        x + std * random.normal(leaf_key, x.shape).to(x.dtype) if x.is_floating_point() else x
        for x, leaf_key in zip(leaves, random.split(key, len(leaves)), strict=True)
    ]
    return tree.unflatten(spec, noisy)


def _rows(arrays: Tree, rows: Tensor) -> Tree:
    return tree.map(lambda x: x[rows], arrays)


def _put(arrays: Tree, rows: Tensor, values: Tree) -> None:
    tree.map(lambda x, new: x.index_copy_(0, rows, new), arrays, values)
