"""How much of a run's step is compiled for each shape of batch, and the record of that choice."""

import collections
from enum import Enum
from typing import Any

import xxhash
from torch import Tensor

from fnlab.compile import strings
from fnlab.compile.costs import Extent
from fnlab.compile.jit import MAX_VARIANTS, jit_mode
from fnlab.core import tree
from fnlab.core.tree import Tree

EAGER_STEPS = 8  # A shape other than the first runs eagerly this often, before it is traced.
MAX_COMPILED_SHAPES = 3
MAX_COUNTED_SHAPES = 256


class CompilePlan:
    """Chooses from the run's length and its batches so far, and never from the clock or the cache.

    Compiled, replayed and eager steps round differently. So each checkpoint holds the plan, and a
    resumed run takes every step in the way that an uninterrupted one would.

    Args:
        compile: `True` or `False` overrides the choice.
        num_steps: The length of the run.
        device: The type of the device that it trains on.
        runs: How many runs will share what is compiled, as in a sweep.
    """

    def __init__(self, compile: bool | None, num_steps: int, device: str, runs: int = 1) -> None:
        self.compile = True if jit_mode() == "on" and compile is None else compile
        self.num_steps, self.device, self.runs = num_steps, device, runs
        self.step = 0  # The loop keeps this up to date.
        self.reads_strings = False  # Whether the step depends on the strings in its batch.
        self.extents: dict[str, Extent] = {}  # By the digest of a batch's shapes and values.
        self.eager_steps: collections.Counter[str] = collections.Counter()

    def extent_for(self, batch: Tree) -> Extent | float | None:
        """Return how much to compile, or the calls to expect, or `None` for an eager step."""
        shape = self._digest(batch)
        if self.compile:
            return "everything"
        if shape in self.extents:
            return "nothing" if self.compile is False else self.extents[shape]
        seen = self.eager_steps[shape]
        if self.extents and (seen < EAGER_STEPS or len(self.extents) >= MAX_VARIANTS):
            return None
        if self.compile is False:
            return "nothing"
        if list(self.extents.values()).count("everything") >= MAX_COMPILED_SHAPES:
            return "optimizer"  # Its kernels serve every shape.
        share = seen / max(self.step, 1) if self.extents else 1
        return share * (self.num_steps - (self.step if self.extents else 0)) * self.runs

    def record(self, batch: Tree, extent: Extent, reads_strings: bool) -> None:
        """Note how the step has been compiled for batches like this one."""
        self.reads_strings |= reads_strings
        self.extents[self._digest(batch)] = extent

    def count_eager_step(self, batch: Tree) -> None:
        """Note that a batch with these shapes has run eagerly."""
        if not self.extents:
            return
        shape = self._digest(batch)
        if shape in self.eager_steps or not self.has_too_many_shapes():
            self.eager_steps[shape] += 1

    def has_too_many_shapes(self) -> bool:
        """Whether so many shapes have run eagerly that further ones are not counted."""
        return len(self.eager_steps) >= MAX_COUNTED_SHAPES

    def summary(self) -> Extent:
        """Return how much is compiled for the first shape of batch."""
        return next(iter(self.extents.values()), "nothing")

    def state(self) -> dict[str, Any]:
        """Return the plan for a checkpoint."""
        return {
            "num_steps": self.num_steps,
            "device": self.device,
            "reads_strings": self.reads_strings,
            "extents": [list(item) for item in self.extents.items()],
            "eager_steps": dict(sorted(self.eager_steps.items())),
        }

    def restore(self, state: dict[str, Any] | None) -> None:
        """Continue from a checkpoint. A run with another length or device chooses again."""
        if state and (state["num_steps"], state["device"]) == (self.num_steps, self.device):
            self.reads_strings, self.extents = state["reads_strings"], dict(state["extents"])
            self.eager_steps = collections.Counter(state["eager_steps"])

    def _digest(self, batch: Tree) -> str:
        """Hash what sets a batch's trace apart, in a form that is the same in every process."""

        def described(leaf: object) -> str:
            if isinstance(leaf, Tensor):
                return f"{leaf.dtype}{list(leaf.shape)}"
            is_traced = (
                self.reads_strings if strings.is_text(leaf) else isinstance(leaf, int | Enum)
            )
            return repr(leaf) if is_traced else type(leaf).__name__

        return xxhash.xxh3_64_hexdigest(repr([*map(described, tree.leaves(batch))]).encode())
