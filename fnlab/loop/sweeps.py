"""Trains a grid of runs. Those whose steps are the same function train as one vmapped step."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fnlab.compile.jit import Jitted
from fnlab.compile.stepper import compiled
from fnlab.core import knobs
from fnlab.core.ranges import require_at_least
from fnlab.core.tree import Tree
from fnlab.core.user_code import short_tracebacks
from fnlab.distributed import ranks
from fnlab.loop import grid as grids
from fnlab.loop.callbacks import Callback
from fnlab.loop.console import quiet, say
from fnlab.loop.fallback import Notices
from fnlab.loop.fitting import Interrupted, attach_result
from fnlab.loop.jobs import Job, State
from fnlab.loop.probe import Probe
from fnlab.loop.ranking import Member, rank_members, report
from fnlab.loop.resuming import require_same_config
from fnlab.loop.run import CONFIG, Run
from fnlab.loop.runners import Runner, SingleRunner, VmappedRunner
from fnlab.loop.tracker import Tracker
from fnlab.loop.training import train

# On a CPU, vmap helps only while operators are so small that calling them costs more than their
# work. A vmapped operator should write no more than this many bytes on average.
CPU_BYTES_PER_OPERATOR = 2**18
CPU_BYTES_PER_STEP = 2**32
MIN_CPU_WIDTH, MAX_WIDTH = 8, 64  # Members in one vmapped step.


@short_tracebacks()
def sweep(
    make: Callable[..., Job],
    grid: grids.Grid,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    chunk: int | None = None,
    config: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> list[Member]:
    """Train one run for every combination of values in a grid, and rank the runs.

    Members whose steps differ only in their states, batches and `knob` values share one compiled
    step, and small ones train together under `vmap`. Under `torchrun`, each rank trains its share
    of the members. If an error stops the sweep, the exception has the members so far in its
    attribute `result`.

    Args:
        make: `make(**values)` returns a member's `Job`. Before each call, torch's generator is
            seeded with the member's `seed`, or with 0 if the grid has none.
        grid: The values to try for each argument of `make`.
        output_dir: The sweep's folder. Each member is an ordinary run in a subfolder. Without one,
            the members' final states are kept in memory.
        resume: Continue the sweep in `output_dir`. The grid may have gained values.
        chunk: How many members train in one vmapped step, where 1 trains them one by one. By
            default, this depends on their size.
        config: More JSON for the sweep's own `config.json`.
        callbacks: Callbacks for every member, after those of its `Job`. Each member has its own
            `event.memory`, and may stop before the others.

    Returns:
        The members, with the best score first and those that diverged last.

    Raises:
        Interrupted: On Ctrl-C, with the members that have begun.
        ValueError: If the grid is not valid, or the folder cannot be started or resumed.

    Example:
        >>> import fnlab
        >>> def make(lr):
        ...     init, step = fnlab.make_step(lambda w, x, key: (w * x * w, {}), fnlab.optim.sgd(lr))
        ...     return Job(init, step, torch.ones(()), lambda i: torch.ones(()), num_steps=3)
        >>> with quiet():
        ...     best, other = sweep(make, {"lr": [0.01, 0.25]})
        >>> best.name, best.load()["params"]
        ('lr=0.25', tensor(0.1250))
    """
    named, run = grids.members(grid), None if output_dir is None else Run(output_dir)
    require_at_least(1, chunk=chunk)
    if resume and run is None:
        raise ValueError("resume needs an output_dir")
    ended: list[Member] = []

    def make_job(**values: Any) -> Job:
        return make(**values).with_callbacks(callbacks)

    with ranks.spread(), _returning_on_failure(ended):
        rank, count = ranks.index(), ranks.size()
        writer = run if rank == 0 else None
        with writer.writing() if writer else nullcontext(), quiet() if rank else nullcontext():
            if writer:
                _check_folder(writer, resume, named)
            ranks.broadcast_object(None)  # No rank starts before the folder has been checked.

            @cache
            def write_config() -> None:
                """Called once a member has started, since until then it may still be refused."""
                if writer:
                    writer.note_launch()
                    writer.write(CONFIG, {"sweep": grids.as_json(grid), **(config or {})})

            with ranks.spread(False), torch.random.fork_rng(devices=[]):
                own = dict(list(named.items())[rank::count])
                _train_all(make_job, own, run, resume, chunk, write_config, ended)
            write_config()
            return report(
                list(itertools.chain.from_iterable(ranks.all_gather_object(ended))), writer
            )


@contextmanager
def _returning_on_failure(ended: list[Member]) -> Iterator[None]:
    """Put the members so far, best first, on the exception that Ctrl-C or an error raises."""
    try:
        yield
    except KeyboardInterrupt as error:
        where = f"the sweep stopped after starting {len(ended)} of its members"
        raise Interrupted(where, rank_members(ended)) from error
    except Exception as error:
        if any(member.summary.get("step") for member in ended):
            attach_result(error, rank_members(ended))
        raise


def _check_folder(run: Run, resume: bool, names: Collection[str]) -> None:
    if not (resume or run.was_restarted()):
        run.require_new()
    if not run.exists():
        return
    if "sweep" not in run.config():
        raise ValueError(f"{run.folder} holds a single run, not a sweep")
    for name in grids.members(run.config()["sweep"]):
        if name not in names and Run(run.folder / name).exists():
            raise ValueError(f"a sweep's grid can only grow, and this one leaves out {name}")


def _train_all(
    make: Callable[..., Job],
    named: dict[str, dict[str, Any]],
    run: Run | None,
    resume: bool,
    chunk: int | None,
    on_start: Callable[[], None],
    ended: list[Member],
) -> None:
    """Make the members in turn, train each chunk as soon as it is full, and add it to `ended`."""
    groups: dict[str, _Group] = {}
    notices, names = Notices(), list(named)
    resumed = {name for name in names if resume and run and Run(run.folder / name).exists()}
    # Members that already exist come first. If their settings have changed, the resume is then
    # refused before any new member has trained with the changed ones.
    order = sorted(range(len(names)), key=lambda place: names[place] not in resumed)
    for place in order:
        name, values = names[place], named[names[place]]
        torch.manual_seed(int(values.get("seed", 0)))
        with nullcontext() if place == order[0] else quiet():  # They would all say the same.
            job = make(**values)
        folder, seed = run.folder / name if run else None, int(values.get("seed", job.seed))
        job = dataclasses.replace(job, output_dir=folder, resume=resume, seed=seed)
        if folder and name in resumed:
            require_same_config(Run(folder), job)
            # The member may have been trained further by itself.
            job = dataclasses.replace(job, num_steps=max(job.num_steps, Run(folder).last_step()))
        probe = Probe.of(job)
        if (key := probe.signature or name) not in groups:
            width = suitable_width(probe, len(names) - place, chunk)
            groups[key] = _Group(job, probe, width, len(names), on_start, notices)
        group = groups[key]
        group.waiting.append((Member(name, values, folder), job, probe))
        if len(group.waiting) == group.width:
            group.train_waiting(ended)
    for group in groups.values():
        if group.waiting:
            group.train_waiting(ended)


def suitable_width(probe: Probe, members: int, chunk: int | None = None) -> int:
    """Choose how many of `members` train in one vmapped step.

    Nothing is timed, so a sweep that resumes is cut into the same chunks as before.
    """
    if probe.signature is None:
        return 1
    if chunk:
        return chunk
    if probe.device.type == "cpu":
        budget = min(CPU_BYTES_PER_OPERATOR * probe.num_operators, CPU_BYTES_PER_STEP)
        most = budget // probe.bytes_written
        most = most if most >= MIN_CPU_WIDTH else 1
    else:
        most = torch.accelerator.get_memory_info(probe.device)[1] // probe.bytes_written
    num_chunks = math.ceil(members / max(1, min(most, MAX_WIDTH)))
    return math.ceil(members / num_chunks)


@dataclass
class _Group:
    """Members whose steps are the same function. They train in chunks of `width`."""

    first: Job
    probe: Probe
    width: int
    sweep_size: int
    on_start: Callable[[], None]
    notices: Notices
    waiting: list[tuple[Member, Job, Probe]] = field(default_factory=list)
    step: Jitted | None = None

    def train_waiting(self, ended: list[Member]) -> None:
        """Train the waiting members, and add them to `ended`, even if they are stopped early."""
        members, jobs, probes = zip(*self.waiting, strict=True)
        self.waiting = []
        if self.step is None:
            say(f"Preparing a step for {self.probe.device}.")
            self.width, self.step = len(jobs), self._compile(len(jobs))
        names = " ".join(member.name for member in members)
        say(f"Training {names} together" if len(members) > 1 else f"Training {names}")

        def make_runner(states: list[State]) -> Runner:
            self.on_start()
            plan = max(trackers, key=lambda tracker: tracker.step).plan
            for tracker in trackers:
                tracker.plan = plan
            if self.probe.signature is None:
                return SingleRunner(jobs[0], states[0], plan, self.notices, check=True)
            assert self.step
            values = [probe.knob_values() for probe in probes]
            return VmappedRunner(self.step, self.width, jobs, states, values, plan, self.notices)

        # Most sweeps have one group, whose chunks all share what is compiled.
        runs = math.ceil(self.sweep_size / self.width) if self.probe.signature else 1
        trackers = [
            Tracker(job, member.name, runs) for member, job in zip(members, jobs, strict=True)
        ]
        try:
            train(trackers, make_runner)
        finally:
            for member, tracker, probe in zip(members, trackers, probes, strict=True):
                if tracker.result or tracker.failure:
                    ended.append(member.with_outcome(tracker, probe.knobs))

    def _compile(self, width: int) -> Jitted:
        step, key, known_knobs = self.first.step, self.first.cache_key, list(self.probe.knobs)

        def member_step(params: Tree, opt_state: Tree, inputs: tuple[Tree, Tensor]) -> Tree:
            batch, values = inputs

            def read_knob(name: str, value: float) -> Tensor | float:
                return values[known_knobs.index((name, value))] if known_knobs else value

            with knobs.reading(read_knob):
                return step(params, opt_state, batch)

        shared = torch.func.vmap(member_step) if width > 1 else member_step
        return compiled(shared, key and f"{key} sweep")
