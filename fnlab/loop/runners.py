"""Runners hold the training states and take the steps: for one run, or for members of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from fnlab.compile.jit import Jitted
from fnlab.compile.stepper import compiled
from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.distributed import ranks, shards
from fnlab.loop.compile_plan import CompilePlan
from fnlab.loop.console import say
from fnlab.loop.fallback import Commit, FallbackStepper, Notices, allows_fallback
from fnlab.loop.jobs import Job, State
from fnlab.step.data_parallel import require_data_parallel


class Runner(Protocol):
    """Holds the states of one or more runs, which are numbered from 0."""

    def prepare(self, batches: Mapping[int, Tree]) -> Commit:
        """Prepare one step of each run that has a batch under its number.

        No state changes until the result is called. That call returns the metrics, which have an
        axis over the runs if there is more than one.
        """

    def state(self, index: int) -> State:
        """Return a run's whole state, valid until the next step. All ranks must call together."""

    def set_state(self, index: int, state: State) -> None:
        """Copy a whole state into a run's own tensors, so that the step needs no new compile."""


class SingleRunner:
    """Runs one job. With several ranks, they share each batch, and may shard the state.

    Args:
        job: The job whose step is compiled.
        state: Its state, which the steps overwrite.
        plan: Says how much to compile. By default, the whole step is compiled.
        notices: The messages that have been shown, if other runners share them.
        check: On an accelerator, compare the first compiled steps with eager ones.
    """

    def __init__(
        self,
        job: Job,
        state: State,
        plan: CompilePlan | None = None,
        notices: Notices | None = None,
        check: bool = False,
    ) -> None:
        step, key, self.layout = job.step, job.cache_key, None
        if ranks.size() > 1:
            step, key = require_data_parallel(step), key and f"{key} {job.shard}"
        if ranks.size() > 1 and job.shard:
            self.layout, whole = shards.Layout(state), _bytes(state)
            step, state = self.layout.shard_step(step), self.layout.split(state)
            key = key and f"{key} {self.layout.full_shapes}"
            say(f"Each rank keeps {_bytes(state) / whole:.1%} of {whole:,} bytes of state.")
        plan = plan or CompilePlan(job.compile is not False, job.num_steps, device_of(state).type)
        self.stepper = FallbackStepper(
            compiled(step, key), state, plan, notices or Notices(), check
        )
        self.started = False

    def __call__(self, batches: Sequence[Tree]) -> dict[str, Tensor]:
        """Take one step on `batches[0]`, and return its metrics."""
        return self.prepare({0: batches[0]})()

    def prepare(self, batches: Mapping[int, Tree]) -> Commit:
        if not self.started:
            advice = "give each the whole batch, of which it takes its part"
            ranks.require_same(batches[0], f"the ranks got different batches: {advice}")
            self.started = True
        return self.stepper.prepare(batches[0])

    def state(self, index: int) -> State:
        state = self.stepper.state
        if self.layout is None:
            return state
        return self.layout.gather(state, "cpu" if ranks.index() else device_of(state))

    def set_state(self, index: int, state: State) -> None:
        own = self.stepper.state
        tree.map(Tensor.copy_, own, self.layout.split(state) if self.layout else state)


class SequentialRunner:
    """Runs members of a sweep in turn, each with its own step. Metrics are padded to `width`."""

    def __init__(
        self,
        jobs: Sequence[Job],
        width: int,
        states: Sequence[State],
        plan: CompilePlan,
        notices: Notices,
    ) -> None:
        self.width = width
        self.runners = [
            SingleRunner(job, state, plan, notices, check=True)
            for job, state in zip(jobs, states, strict=True)
        ]

    def prepare(self, batches: Mapping[int, Tree]) -> Commit:
        commits = {i: self.runners[i].prepare({0: batch}) for i, batch in batches.items()}
        return lambda: _stack(self.width, {i: commit() for i, commit in commits.items()})

    def state(self, index: int) -> State:
        return self.runners[index].state(0)

    def set_state(self, index: int, state: State) -> None:
        self.runners[index].set_state(0, state)


class VmappedRunner:
    """Runs members of a sweep in one shared step, and falls back on running them in turn.

    Args:
        step: Takes `(batch, knobs)` as its batch, and is vmapped if `width` is above 1.
        width: The size of the vmapped axis. If there are fewer jobs, copies of one fill it, so that
            a short chunk needs no compile of its own.
        jobs: The members.
        states: Their states.
        knobs: For each member, a vector of the values that its step reads through `knob`.
        plan: Says how much to compile.
        notices: The messages that have been shown.
    """

    def __init__(
        self,
        step: Jitted,
        width: int,
        jobs: Sequence[Job],
        states: Sequence[State],
        knobs: Sequence[Tensor],
        plan: CompilePlan,
        notices: Notices,
    ) -> None:
        self.width, self.jobs, self.plan, self.notices = width, jobs, plan, notices
        self.knobs = _stack(width, dict(enumerate(knobs)))
        state = _stack(width, dict(enumerate(states)))
        self.inner: FallbackStepper | SequentialRunner
        self.inner = FallbackStepper(step, state, plan, notices, check=True)

    def prepare(self, batches: Mapping[int, Tree]) -> Commit:
        if isinstance(self.inner, SequentialRunner):
            return self.inner.prepare(batches)
        commit, failure = self._prepare_shared(self.inner, batches)
        if commit:
            return commit
        states = [self.state(i) for i in range(len(self.jobs))]
        self.inner = SequentialRunner(self.jobs, self.width, states, self.plan, self.notices)
        # A mistake in the step is raised here. A member that cannot be compiled says so itself.
        commit = self.inner.prepare(batches)
        if failure and self.width > 1 and not self.notices.causes:
            self.notices.explain(failure, "The step cannot be vmapped, so the members take turns.")
        return commit

    def _prepare_shared(
        self, stepper: FallbackStepper, batches: Mapping[int, Tree]
    ) -> tuple[Commit | None, Exception | None]:
        """Return the shared step, or else `None` with the error that prevents it, if any."""
        try:
            inputs = _stack(self.width, batches), self.knobs
        except RuntimeError, TypeError, ValueError:
            self.notices.tell("shapes", "The members' batches differ in shape, so they take turns.")
            return None, None
        commit, failure = stepper.prepare_compiled(inputs)
        # The shared step is the first member's Python code. It is right for the others only if it
        # has no branch on a tensor's value. Tracing and vmap check that, and a plain call does not.
        if commit or failure or self.width == 1:
            return commit, failure
        try:
            return stepper.prepare_eager(inputs), None
        except Exception as error:
            if not allows_fallback(error):
                raise
            return None, error

    def state(self, index: int) -> State:
        if isinstance(self.inner, SequentialRunner):
            return self.inner.state(index)
        state = self.inner.state
        return state if self.width == 1 else tree.map(lambda x: x[index].clone(), state)

    def set_state(self, index: int, state: State) -> None:
        if isinstance(self.inner, SequentialRunner):
            return self.inner.set_state(index, state)
        own = self.inner.state
        tree.map(lambda x, new: (x[index] if self.width > 1 else x).copy_(new), own, state)


def _stack(width: int, trees: Mapping[int, Tree]) -> Tree:
    """Stack the runs' trees. A run that has none, because it has ended, is given another's."""
    filler = next(iter(trees.values()))
    return filler if width == 1 else tree.stack([trees.get(i, filler) for i in range(width)])


def _bytes(state: Tree) -> int:
    return sum(x.nbytes for x in tree.leaves(state))
