"""What a recurrent model gives, and how a batch goes on by one segment.

A *unit* is what halts by itself: an example, or each of its tokens. Units lie along the first axes
of the halting values, and of every leaf of the carry and the output.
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
from fnlab.core.tree import Tree
from fnlab.methods.calling import call_model
from fnlab.optim.base import require


class Segment(NamedTuple):
    """`halt` is `[*units, 1]` for a halt logit, `[*units, 2]` for the Q-values of halting and going
    on, or `None` for a fixed depth."""

    output: Tree
    carry: Tree
    halt: Tensor | None = None


@dataclass(frozen=True)
class Recurrence:
    """`segment(params, carry, batch)` gives a `Segment`, and `start(batch)` the first carry.

    Units are examples, or with `per_token` the first two axes. A unit halts once its halt logit
    gives a probability above `confidence`, or once the Q-value of halting is the higher.

    `segment` may be an `apply`. It is given `key=` in training and `train=False` in inference, if
    it takes them. With a model state it is given `state=`, and returns `(segment, new state)`.
    """

    segment: Callable[..., Any]
    start: Callable[[Tree], Tree]
    per_token: bool = False
    confidence: float = 0.5

    def __post_init__(self) -> None:
        require(0 < self.confidence < 1, "the confidence", "between 0 and 1", self.confidence)

    def __call__(self, params: Tree, carry: Tree, batch: Tree) -> Segment:
        """One segment of inference, with its carry detached."""
        return self.run(params, carry, batch)[0]

    def run(
        self, params: Tree, carry: Tree, batch: Tree, key: Tensor | None = None, state: Tree = None
    ) -> tuple[Segment, Tree]:
        """One segment with its carry detached, and the new model state. With a key it trains."""
        result, state = call_model(self.segment, params, carry, batch, key=key, state=state)
        if not (isinstance(result, tuple) and len(result) in (2, 3)):
            raise ValueError("a segment must return (output, carry) or (output, carry, halt)")
        output, new, halt = Segment(*result)
        units = self._units(carry)
        if halt is not None and halt.shape not in ((*units, 1), (*units, 2)):
            expected = f"{[*units, 1]} or {[*units, 2]}"
            raise ValueError(f"the halting values must be {expected}, got {[*halt.shape]}")
        # Under mixed precision, the carry is kept as it started.
        new = tree.map(lambda x, old: x.detach().to(old.dtype), new, carry)
        tree.check_like(new, carry, "the carry that a segment returns")
        return Segment(output, new, halt), state

    def slots(self, batch: Tree) -> dict[str, Any]:
        """A batch that has run no segment."""
        carry = self.start(batch)
        going = torch.ones(self._units(carry), dtype=torch.bool, device=device_of(carry))
        depth = torch.zeros_like(going, dtype=torch.int64)
        return {"batch": batch, "carry": carry, "going": going, "depth": depth}

    def advance(
        self, params: Tree, slots: Tree, max_segments: int | Tensor, halting: bool | Tensor = True
    ) -> tuple[Segment, dict[str, Any]]:
        """One segment of inference, and the slots after it."""
        result = self(params, slots["carry"], slots["batch"])
        return result, self.after(result, slots, max_segments, halting)

    def after(
        self,
        result: Segment,
        slots: Tree,
        max_segments: int | Tensor,
        halting: bool | Tensor = True,
    ) -> dict[str, Any]:
        """The slots after a segment. A unit that has halted keeps its carry."""
        going = slots["going"]
        carry, depth = choose(going, result.carry, slots["carry"]), slots["depth"] + going
        going = going & (depth < max_segments)
        if (halt := result.halt) is not None:
            sure = knob("confidence", math.log(self.confidence / (1 - self.confidence)))
            rival = halt[..., 1] if halt.shape[-1] == 2 else sure
            going = going & ~((halt[..., 0] > rival) & halting)
        return slots | {"carry": carry, "going": going, "depth": depth}

    def _units(self, carry: Tree) -> torch.Size:
        return tree.leaves(carry)[0].shape[: 1 + self.per_token]


def choose(which: Tensor, yes: Tree, no: Tree) -> Tree:
    """`torch.where` over trees, with `which` along the first axes."""
    return tree.map(lambda a, b: torch.where(leading(which, a), a, b), yes, no)


def leading(x: Tensor, like: Tensor) -> Tensor:
    """`x`, to broadcast along the first axes of `like`."""
    if like.shape[: x.ndim] != x.shape:
        raise ValueError(
            f"each leaf of the batch, the carry and the output must start with the axes "
            f"{[*x.shape]} of what halts, and one has the shape {[*like.shape]}"
        )
    return x.reshape(*x.shape, *[1] * (like.ndim - x.ndim))


def per_example(x: Tensor) -> Tensor:
    """`[batch, everything else]`."""
    return x.reshape(len(x), -1)
