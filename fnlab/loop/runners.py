"""Where the loop's states live while they train: alone, split over ranks, or stacked."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from fnlab.compile.jit import Jitted
from fnlab.compile.stepper import compiled
from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.distributed import ranks, shards
from fnlab.loop.console import say
from fnlab.loop.fallback import Commit, FallbackStepper, Notices, allows_fallback
from fnlab.loop.jobs import Job
from fnlab.step.data_parallel import require_data_parallel

State = tuple[Tree, Tree]


class Runner(Protocol):
    def prepare(self, batches: Mapping[int, Tree]) -> Commit:
        """One step of each run that has a batch under its lane's number. No state changes until
        the result is called. A metric has an axis over the lanes, or none if there is one."""

    def state(self, lane: int) -> State:
        """A run's whole state, good until the next step. All ranks must ask together."""


class SingleRunner:
    """One run, whose batches the ranks share.

    Args:
        check: On an accelerator, compare the first compiled steps with eager ones.
    """

    def __init__(
        self, job: Job, state: State, notices: Notices | None = None, check: bool = False
    ) -> None:
        step, key, self.layout = job.step, job.cache_key, None
        if ranks.size() > 1:
            step, key = require_data_parallel(step), key and f"{key} {job.shard}"
        if ranks.size() > 1 and job.shard:
            self.layout, whole = shards.Layout(state), _bytes(state)
            step, state = self.layout.shard_step(step), self.layout.split(state)
            key = key and f"{key} {self.layout.full_shapes}"
            say(f"Each rank keeps {_bytes(state) / whole:.1%} of {whole:,} bytes of state.")
        self.stepper = FallbackStepper(compiled(step, key), state, notices or Notices(), check)
        self.started = False

    def __call__(self, batches: Sequence[Tree]) -> dict[str, Tensor]:
        """Take a whole step."""
        return self.prepare({0: batches[0]})()

    def prepare(self, batches: Mapping[int, Tree]) -> Commit:
        if not self.started:
            advice = "give each the whole batch, of which it takes its part"
            ranks.require_same(batches[0], f"the ranks got different batches: {advice}")
            self.started = True
        return self.stepper.prepare(batches[0])

    def state(self, lane: int) -> State:
        state = self.stepper.state
        if self.layout is None:
            return state
        return self.layout.gather(state, "cpu" if ranks.index() else device_of(state))


class SequentialRunner:
    """Members of a sweep, each of which runs its own step. Metrics have `width` lanes."""

    def __init__(
        self, jobs: Sequence[Job], width: int, states: Sequence[State], notices: Notices
    ) -> None:
        self.width = width
        self.runs = [
            SingleRunner(*run, notices, check=True) for run in zip(jobs, states, strict=True)
        ]

    def prepare(self, batches: Mapping[int, Tree]) -> Commit:
        commits = {lane: self.runs[lane].prepare({0: batch}) for lane, batch in batches.items()}
        return lambda: _stacked(self.width, {lane: commit() for lane, commit in commits.items()})

    def state(self, lane: int) -> State:
        return self.runs[lane].state(0)


class VmappedRunner:
    """Members of a sweep. `step` takes `(batch, knobs)`, and is vmapped if `width` is above 1.

    Spare lanes repeat a member, so that a short chunk needs no compile of its own. If the shared
    step turns out not to work, the members go on in turn.
    """

    def __init__(
        self,
        step: Jitted,
        width: int,
        jobs: Sequence[Job],
        states: Sequence[State],
        knobs: Sequence[Tensor],
        notices: Notices,
    ) -> None:
        self.width, self.jobs, self.notices = width, jobs, notices
        self.knobs = _stacked(width, dict(enumerate(knobs)))
        state = _stacked(width, dict(enumerate(states)))
        self.runs: FallbackStepper | SequentialRunner = FallbackStepper(
            step, state, notices, check=True
        )

    def prepare(self, batches: Mapping[int, Tree]) -> Commit:
        if isinstance(self.runs, SequentialRunner):
            return self.runs.prepare(batches)
        commit, failure = self._prepare_shared(self.runs, batches)
        if commit:
            return commit
        states = [self.state(lane) for lane in range(len(self.jobs))]
        self.runs = SequentialRunner(self.jobs, self.width, states, self.notices)
        # A mistake in the step is raised here. A member that cannot be compiled says so itself.
        commit = self.runs.prepare(batches)
        if failure and self.width > 1 and not self.notices.causes:
            self.notices.blame(failure, "The step cannot be vmapped, so the members take turns.")
        return commit

    def _prepare_shared(
        self, stepper: FallbackStepper, batches: Mapping[int, Tree]
    ) -> tuple[Commit | None, Exception | None]:
        try:
            inputs = _stacked(self.width, batches), self.knobs
        except RuntimeError, TypeError, ValueError:
            self.notices.tell("shapes", "The members' batches differ in shape, so they take turns.")
            return None, None
        commit, failure = stepper.prepare_compiled(inputs)
        # Only a trace or vmap shows that the first member's Python code is right for the others,
        # since both refuse a branch on a value.
        if commit or failure or self.width == 1:
            return commit, failure
        try:
            return stepper.prepare_eager(inputs), None
        except Exception as error:
            if not allows_fallback(error):
                raise
            return None, error

    def state(self, lane: int) -> State:
        if isinstance(self.runs, SequentialRunner):
            return self.runs.state(lane)
        state = self.runs.state
        return state if self.width == 1 else tree.map(lambda x: x[lane].clone(), state)


def _stacked(width: int, trees: Mapping[int, Tree]) -> Tree:
    """The lanes' trees as one. A lane that has none, because its run has ended, takes any."""
    spare = next(iter(trees.values()))
    return spare if width == 1 else tree.stack([trees.get(lane, spare) for lane in range(width)])


def _bytes(state: Tree) -> int:
    return sum(x.nbytes for x in tree.leaves(state))
