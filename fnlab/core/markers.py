"""The two operators that enclose a loop's body in a traced graph. `jit` turns them into a loop."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnlab.core import private
from fnlab.core.printing import PRINT

# One iteration. It takes the carry and a slice of each scanned tensor. It returns the new carry,
# the outputs, and for each output whether it is summed instead of stacked.
type Step = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor], list[bool]]]
type Results = tuple[list[Tensor], list[Tensor]]  # The last carry, and all iterations' outputs.


def trace_loop(step: Step, carry: list[Tensor], xs: list[Tensor], count: int) -> Results:
    """Trace one iteration between the markers. The loop passes no gradient."""
    axis, carried = len(private.transforms()), len(carry)
    with torch.no_grad():
        inputs = private.below_vmap(lambda flat: BEGIN(flat, carried, axis, count), carry + xs)
    carry, outputs, summed = step(inputs[:carried], inputs[carried:])
    with torch.no_grad():
        results = private.below_vmap(lambda flat: END(flat, summed, axis, count), carry + outputs)
    return results[:carried], results[carried:]


def request_unrolling() -> None:
    """Make `jit` discard the current trace, and trace the function again with no loops.

    `jit` does that for any graph in which a tensor escapes from a loop's body, so this adds one.
    """
    (escaping,) = BEGIN([torch.zeros(())], 1, 0, 2)
    END([escaping], [], 0, 2)
    escaping.clone()


def _begin(tensors: list[Tensor], carried: int, axis: int, count: int) -> list[Tensor]:
    sliced = [*tensors[:carried], *(x.select(axis, 0) for x in tensors[carried:])]
    return [x.new_empty(x.shape) for x in sliced]


def _end(tensors: list[Tensor], summed: list[bool], axis: int, count: int) -> list[Tensor]:
    kept = [True] * (len(tensors) - len(summed)) + summed
    return [
        x.new_empty(x.shape if same else (*x.shape[:axis], count, *x.shape[axis:]))
        for x, same in zip(tensors, kept, strict=True)
    ]


# The markers are only ever traced, so they define only the shapes of their results.
BEGIN = private.define(
    "scan_begin(Tensor[] xs, int carried, int axis, int count) -> Tensor[]", None, _begin
)
END = private.define(
    "scan_end(Tensor[] xs, bool[] summed, int axis, int count) -> Tensor[]", None, _end
)
MARKERS = (BEGIN, END)
# Python runs these nodes itself, between two compiled stages.
BETWEEN_STAGES = (*MARKERS, PRINT)


def unpacks_marker(node: Any) -> bool:
    """Whether a traced node takes one tensor out of a marker's results."""
    return node.target is operator.getitem and node.args[0].target in MARKERS
