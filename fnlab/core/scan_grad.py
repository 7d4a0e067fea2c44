"""A `scan` inside a loss, traced as one forward loop and one backward loop.

The forward loop keeps the carry of each iteration. The backward loop visits the iterations in
reverse: it repeats the body's traced operators, and then follows the autograd graph that the body
recorded. The body's Python code does not run in the backward pass, so it does not matter what has
become of its closure, its scopes and its modules by then.

Whenever the result might differ from that of the unrolled loop, `jit` is asked to unroll it.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fnlab.core import keyed, markers
from fnlab.core.markers import Results, Step
from fnlab.core.private.isolation import Isolation, history, leaf_ids
from fnlab.core.private.loop_body import LoopBody

type Gradients = dict[int, Tensor]  # By position. A tensor that gets no gradient is left out.


def trace_loop(step: Step, carry: list[Tensor], xs: list[Tensor], count: int) -> Results:
    """Like `markers.trace_loop`, for a loop that may pass gradients and draw from a key.

    Raises:
        NotImplementedError: If the loop has to be unrolled.
    """
    carry, xs = _through_scopes(carry), _through_scopes(xs)
    loop = _Loop(step, carry, xs, count)
    closed_over = loop.isolation.originals.values()
    results = list(_Attach.apply(loop, *carry, *xs, *closed_over))
    return results[: len(carry)], results[len(carry) :]


class _Loop:
    """Traces the forward loop when it is made, and keeps what the backward loop needs.

    Attributes:
        results: The last carry, followed by the stacked or summed outputs.
        scanned: The body's inputs for all iterations: the stream's offset, the carry and `xs`.
        leaves: The body's carry, its slices of `xs`, and the leaves for what it closes over.
        outputs: The body's new carry, followed by its outputs.
        summed: For each output, by its position in `outputs`, whether it is summed.
    """

    def __init__(self, step: Step, carry: list[Tensor], xs: list[Tensor], count: int) -> None:
        self.step, self.carry, self.xs, self.count = step, carry, xs, count
        self.carried = len(carry)
        offset = torch.zeros((), dtype=torch.int64, device=[*carry, *xs][0].device)
        (_, *last), outputs = markers.trace_loop(self._forward_step, [offset, *carry], xs, count)
        self.results = last + outputs[: len(self.summed)]
        self.scanned = outputs[len(self.summed) :] + [x.detach() for x in xs]
        if stream := keyed.current_stream():
            stream.position += count * self.draws

    def _forward_step(
        self, state: list[Tensor], x: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], list[bool]]:
        offset, *carry = state
        differentiated = torch.is_grad_enabled()
        for leaf, first in zip(carry, self.carry, strict=True):
            can_require_grad = leaf.is_floating_point() or leaf.is_complex()
            leaf.requires_grad = can_require_grad if differentiated else first.requires_grad
        for leaf, whole in zip(x, self.xs, strict=True):
            leaf.requires_grad = differentiated and whole.requires_grad
        self.body, self.isolation = LoopBody(state + x), Isolation(carry + x)

        def run() -> tuple[list[Tensor], list[bool]]:
            isolated = self.isolation.applied() if differentiated else nullcontext()
            recording = self.body.recording(self.isolation.leaves.values())
            with recording, self._drawing_from(offset), isolated:
                new_carry, outputs, summed = self.step(carry, x)
                if not differentiated and any(part.requires_grad for part in new_carry):
                    raise NotImplementedError  # The unrolled loop would return it with its history.
                return _through_scopes(new_carry + outputs), summed

        self.outputs, summed = run()
        run()  # A body that keeps state in Python shows it by doing something else this time.
        if not (self.body.merge_runs() and self.isolation.is_complete(self.outputs)):
            markers.request_unrolling()
        self.leaves = [*carry, *x, *self.isolation.leaves.values()]
        self.summed = dict(enumerate(summed, self.carried))
        saved = state if differentiated else []
        return (
            [offset + self.draws, *self.outputs[: self.carried]],
            self.outputs[self.carried :] + saved,
            summed + [False] * len(saved),
        )

    @contextmanager
    def _drawing_from(self, offset: Tensor) -> Iterator[None]:
        """Shift the stream by `offset` inside the block, count its draws, and rewind it."""
        stream = keyed.current_stream()
        if stream is None:
            self.draws = 0
            yield
            return
        before = copy.copy(stream)
        shifted = stream.offset = offset + before.offset
        try:
            yield
            self.draws = stream.position - before.position
            if stream.key is not before.key or stream.offset is not shifted:  # It was seeded.
                markers.request_unrolling()
        finally:
            vars(stream).update(vars(before))

    def backward(self, cotangents: Gradients) -> Gradients:
        """Trace the backward loop, from the gradients of `results` to those of the loop's inputs.

        Raises:
            NotImplementedError: If a loop cannot give exactly the unrolled loop's gradients.
        """
        if torch.is_grad_enabled() or not self.body.is_repeatable():
            raise NotImplementedError
        carry = {i: g for i, g in cotangents.items() if i < self.carried}
        ys = {i: g for i, g in cotangents.items() if i >= self.carried}
        total: Gradients = {}
        remaining = self.count
        while remaining and (carry or ys):
            if self.count - remaining > self.carried:
                raise NotImplementedError
            # A loop needs a gradient for the same parts of the carry in every iteration. Zeros will
            # do, unless they enter operators that get no gradient otherwise: 0 * inf is NaN. Until
            # that is so, iterations are traced one by one.
            nodes = self._history(carry | ys)
            ids = leaf_ids(nodes)
            reached = [i for i in range(self.carried) if id(self.leaves[i]) in ids]
            is_steady = self._history([*reached, *ys]) == nodes
            if is_steady:
                carry = {i: torch.zeros_like(self.results[i]) for i in reached} | carry
            start = 0 if is_steady else remaining - 1
            carry, part = self._backward_over(range(start, remaining), carry, ys)
            total |= {i: total[i] + g if i in total else g for i, g in part.items()}
            remaining = start
        return carry | total

    def _history(self, positions: Iterable[int]) -> set[Any]:
        """The autograd nodes behind these outputs, without the views of `_through_scopes`."""
        outputs = [self.outputs[i] for i in positions]
        return history(outputs) - {y.grad_fn for y in outputs}

    def _backward_over(
        self, iterations: range, carry: Gradients, ys: Gradients
    ) -> tuple[Gradients, Gradients]:
        """Return the gradients of the carry before these iterations, and of the other inputs."""
        stacked = [i for i in ys if not self.summed[i]]
        scanned = [*self.scanned, *(ys[i] for i in stacked)]
        scanned = [x[iterations.start : iterations.stop].flip(0) for x in scanned]
        first_closed_over, inputs = self.carried + len(self.xs), len(self.scanned)
        others: list[int] = []

        def iteration(old: Sequence[Tensor], x: list[Tensor]) -> Gradients:
            given = dict(zip((*carry, *stacked), (*old, *x[inputs:]), strict=True))
            with self.body.repeated(x[:inputs]):
                return self._differentiate_body(ys | given)

        def step(old: list[Tensor], x: list[Tensor]) -> Any:
            grads = iteration(old, x)
            others.extend(i for i in grads if i >= self.carried)
            new = [grads[i] if i in grads else torch.zeros_like(self.results[i]) for i in carry]
            return new, [grads[i] for i in others], [i >= first_closed_over for i in others]

        if len(iterations) == 1:
            grads = iteration([*carry.values()], [x[0].contiguous() for x in scanned])
            carry = {i: grads.pop(i) for i in range(self.carried) if i in grads}
        else:
            last, outputs = markers.trace_loop(step, [*carry.values()], scanned, len(iterations))
            carry = dict(zip(carry, last, strict=True))
            grads = dict(zip(others, outputs, strict=True))
        for i in grads.keys() & range(self.carried, first_closed_over):
            whole = torch.zeros_like(self.xs[i - self.carried])
            rows = grads[i][None] if len(iterations) == 1 else grads[i].flip(0)
            grads[i] = whole.slice_scatter(rows, 0, iterations.start, iterations.stop)
        return carry, grads

    def _differentiate_body(self, cotangents: Gradients) -> Gradients:
        cotangents = {i: g for i, g in cotangents.items() if self.outputs[i].requires_grad}
        wanted = [i for i, leaf in enumerate(self.leaves) if leaf.requires_grad]
        if not cotangents:
            return {}
        stream = keyed.current_stream()
        position = stream and stream.position
        grads = torch.autograd.grad(
            [self.outputs[i] for i in cotangents],
            [self.leaves[i] for i in wanted],
            list(cotangents.values()),
            retain_graph=True,
            allow_unused=True,
        )
        if stream and stream.position != position:  # Every iteration would draw the same numbers.
            raise NotImplementedError
        return {i: g for i, g in zip(wanted, grads, strict=True) if g is not None}


class _Attach(torch.autograd.Function):
    """Returns a traced loop's results, as a function of the tensors that the loop has read."""

    @staticmethod
    def forward(ctx: Any, loop: _Loop, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.loop, ctx.inputs = loop, inputs
        ctx.set_materialize_grads(False)
        pairs = zip(loop.results, loop.outputs, strict=True)
        ctx.mark_non_differentiable(*(result for result, y in pairs if not y.requires_grad))
        return tuple(loop.results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        try:
            grads = ctx.loop.backward({i: g for i, g in enumerate(cotangents) if g is not None})
        except Exception:  # If the error is the body's own, the unrolled loop raises it again.
            markers.request_unrolling()
            # The discarded trace must reach its end, through any gradient of this gradient.
            grads = {i: x * 0 for i, x in enumerate(ctx.inputs)}
        return None, *(grads.get(i) for i in range(len(ctx.inputs)))


def _through_scopes(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors as torch's functions see them, since a scope may replace a tensor."""
    return [x.view_as(x) for x in tensors]
