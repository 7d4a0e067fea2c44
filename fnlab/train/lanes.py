"""Where the loop's states live while they train: alone, split over ranks, or stacked."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from fnlab.core import ranks, shards, tree
from fnlab.core.devices import device_of
from fnlab.core.jit import Jitted
from fnlab.core.stepper import Stepper, compiled
from fnlab.core.tree import Tree
from fnlab.step.spreading import required
from fnlab.train.console import say
from fnlab.train.jobs import Job

State = tuple[Tree, Tree]


class Lanes(Protocol):
    def __call__(self, batches: Sequence[Tree]) -> dict[str, Tensor]:
        """One step of each run. A metric has an axis over the runs, or none if there is one."""

    def state(self, lane: int) -> State:
        """A run's whole state, good until the next step. All ranks must ask together."""


class Alone:
    """One run, whose batches the ranks share."""

    def __init__(self, job: Job, state: State) -> None:
        step, key, self.layout = job.step, job.cache_key, None
        if ranks.size() > 1:
            step, key = required(step), key and f"{key} {job.shard}"
        if ranks.size() > 1 and job.shard:
            self.layout, whole = shards.Layout(state), _bytes(state)
            step, state = self.layout.on_parts(step), self.layout.split(state)
            key = key and f"{key} {self.layout.like}"
            say(f"Each rank keeps {_bytes(state) / whole:.1%} of {whole:,} bytes of state.")
        self.stepper = Stepper(compiled(step, key), state)

    def __call__(self, batches: Sequence[Tree]) -> dict[str, Tensor]:
        if ranks.size() > 1 and not self.stepper.variants:
            advice = "give each the whole batch, of which it takes its part"
            ranks.require_same(batches[0], f"the ranks got different batches: {advice}")
        return self.stepper(batches[0])

    def state(self, lane: int) -> State:
        state = self.stepper.state
        if self.layout is None:
            return state
        return self.layout.gather(state, "cpu" if ranks.index() else device_of(state))


class Together:
    """Members of a sweep. `step` takes `(batch, knobs)`, and is vmapped if `width` is above 1.

    Spare lanes repeat the first member, so that a short chunk needs no compile of its own.
    """

    def __init__(
        self, step: Jitted, width: int, states: Sequence[State], knobs: Sequence[Tensor]
    ) -> None:
        self.width, self.knobs = width, self._stacked(width, knobs)
        self.stepper = Stepper(step, self._stacked(width, states))

    def __call__(self, batches: Sequence[Tree]) -> dict[str, Tensor]:
        return self.stepper((self._stacked(self.width, batches), self.knobs))

    def state(self, lane: int) -> State:
        state = self.stepper.state
        return state if self.width == 1 else tree.map(lambda x: x[lane].clone(), state)

    @staticmethod
    def _stacked(width: int, trees: Sequence[Tree]) -> Tree:
        try:
            return (
                trees[0] if width == 1 else tree.stack([*trees, *[trees[0]] * (width - len(trees))])
            )
        except RuntimeError as error:
            if "equal size" not in str(error):
                raise
            raise ValueError("the members' batches differ in shape: sweep with chunk=1") from None


def _bytes(state: Tree) -> int:
    return sum(x.nbytes for x in tree.leaves(state))
