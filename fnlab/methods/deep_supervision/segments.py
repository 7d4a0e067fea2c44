"""The interface of a recurrent model, and how a batch advances by one segment.

A *unit* is whatever halts by itself: an example, or each of its tokens. Units lie along the first
axes of the halting values, and of every leaf of the carry and the output.

A batch in progress is a dict of *slots*, one for each example. It holds the `"batch"`, its
`"carry"`, whether each unit is still `"going"`, and each unit's `"depth"` in segments.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.knobs import knob
from fnlab.core.ranges import require_that
from fnlab.core.tree import Tree
from fnlab.methods.calling import call_model


class Segment(NamedTuple):
    """What one segment of a model returns. A plain tuple of the same fields will do.

    Attributes:
        output: The answer so far, such as logits.
        carry: The state that the next segment starts from.
        halt: `[*units, 1]` for a halt logit, `[*units, 2]` for the Q-values of halting and of
            continuing, or None for a fixed depth.
    """

    output: Tree
    carry: Tree
    halt: Tensor | None = None


@dataclass(frozen=True)
class Recurrence:
    """A recurrent model, as `make_step` and `Solver` take it.

    Attributes:
        segment: `(params, carry, batch) -> Segment`, which may be the `apply` of
            `fnlab.functional`. It is given `key=` in training and `train=False` in inference, if it
            takes them. With a model state it is given `state=`, and returns `(segment, new_state)`.
        start: `batch -> carry`, the carry before the first segment. In training, any noise that it
            draws follows the step's key.
        per_token: Whether each token halts by itself. The carry, the output and the halting values
            then start with `[batch, length]`.
        confidence: A unit halts once the sigmoid of its halt logit is above this. With Q-values, it
            halts once that of halting is the higher.

    Example:
        >>> model = Recurrence(lambda params, h, x: (h + x, h + x), start=torch.zeros_like)
        >>> x = torch.ones(1, 2)
        >>> model(None, model.start(x), x).output
        tensor([[1., 1.]])
    """

    segment: Callable[..., Any]
    start: Callable[[Tree], Tree]
    per_token: bool = False
    confidence: float = 0.5

    def __post_init__(self) -> None:
        require_that(lambda p: 0 < p < 1, "between 0 and 1", {"confidence": self.confidence})

    def __call__(self, params: Tree, carry: Tree, batch: Tree) -> Segment:
        """Run one segment of inference. The new carry is detached."""
        return self.run(params, carry, batch)[0]

    def run(
        self, params: Tree, carry: Tree, batch: Tree, key: Tensor | None = None, state: Tree = None
    ) -> tuple[Segment, Tree]:
        """Run one segment, in training if there is a key. Return it and the new model state."""
        result, state = call_model(self.segment, params, carry, batch, key=key, state=state)
        if not (isinstance(result, tuple) and len(result) in (2, 3)):
            raise ValueError("a segment must return (output, carry) or (output, carry, halt)")
        output, new, halt = Segment(*result)
        units = self._units(carry)
        if halt is not None and halt.shape not in ((*units, 1), (*units, 2)):
            expected = f"{[*units, 1]} or {[*units, 2]}"
            raise ValueError(f"the halting values must be {expected}, got {[*halt.shape]}")
        # Under mixed precision, the carry keeps the dtype that it started with.
        new = tree.map(lambda x, old: x.detach().to(old.dtype), new, carry)
        tree.check_like(new, carry, "the carry that a segment returns")
        return Segment(output, new, halt), state

    def slots(self, batch: Tree) -> dict[str, Any]:
        """Make the slots of a batch that has not run any segment yet."""
        carry = self.start(batch)
        going = torch.ones(self._units(carry), dtype=torch.bool, device=device_of(carry))
        depth = torch.zeros_like(going, dtype=torch.int64)
        return {"batch": batch, "carry": carry, "going": going, "depth": depth}

    def advance(
        self, params: Tree, slots: Tree, max_segments: int | Tensor, halting: bool | Tensor = True
    ) -> tuple[Segment, dict[str, Any]]:
        """Run one segment of inference, and return it with the slots after it."""
        result = self(params, slots["carry"], slots["batch"])
        return result, self.after(result, slots, max_segments, halting)

    def after(
        self,
        result: Segment,
        slots: Tree,
        max_segments: int | Tensor,
        halting: bool | Tensor = True,
    ) -> dict[str, Any]:
        """Return the slots after the segment `result`. A unit that has halted keeps its carry."""
        going = slots["going"]
        carry, depth = choose(going, result.carry, slots["carry"]), slots["depth"] + going
        going = going & (depth < max_segments)
        if (halt := result.halt) is not None:
            confident = knob("confidence", math.log(self.confidence / (1 - self.confidence)))
            threshold = halt[..., 1] if halt.shape[-1] == 2 else confident
            going = going & ~((halt[..., 0] > threshold) & halting)
        return slots | {"carry": carry, "going": going, "depth": depth}

    def _units(self, carry: Tree) -> torch.Size:
        return tree.leaves(carry)[0].shape[: 2 if self.per_token else 1]


def choose(which: Tensor, yes: Tree, no: Tree) -> Tree:
    """`torch.where` over trees, with `which` along the first axes."""
    return tree.map(lambda a, b: torch.where(leading(which, a), a, b), yes, no)


def leading(x: Tensor, like: Tensor) -> Tensor:
    """Add trailing axes to `x`, so that it broadcasts along the first axes of `like`."""
    if like.shape[: x.ndim] != x.shape:
        raise ValueError(
            f"each leaf of the batch, the carry and the output must start with the axes "
            f"{[*x.shape]} of what halts, and one has the shape {[*like.shape]}"
        )
    return x.reshape(*x.shape, *[1] * (like.ndim - x.ndim))


def per_example(x: Tensor) -> Tensor:
    """Flatten all axes but the first."""
    return x.reshape(len(x), -1)
