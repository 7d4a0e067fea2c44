"""A grid of runs, of which those that share a step train as one vmapped, compiled step."""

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
from fnlab.core.tree import Tree
from fnlab.distributed import ranks
from fnlab.loop import fitting, grid as grids
from fnlab.loop.console import quiet, say
from fnlab.loop.fallback import Notices
from fnlab.loop.jobs import Job
from fnlab.loop.probe import Probe
from fnlab.loop.ranking import Member, report
from fnlab.loop.run import CONFIG, Run
from fnlab.loop.runners import Runner, SingleRunner, State, VmappedRunner

# On a CPU, vmap gains while operators are so small that calling them costs more than their work.
CPU_BYTES_AN_OPERATOR = 2**18
MAX_WIDTH = 64


def sweep(
    make: Callable[..., Job],
    grid: grids.Grid,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    chunk: int | None = None,
    config: Mapping[str, Any] | None = None,
) -> list[Member]:
    """Train `make(**values)` for every combination in `grid`, and give the members, best first.

    Each member is an ordinary run, in a folder of its own under `output_dir`. torch's generator is
    seeded before each `make`, by the member's `seed` or else by 0. Under `torchrun`, the ranks
    share out the members.

    Args:
        chunk: Members in one vmapped step, where 1 loops. By default, what suits their size.
        config: More JSON for the folder's `config.json`.

    Raises:
        Interrupted: On Ctrl-C, with the members that have begun.
    """
    named, run = grids.members(grid), None if output_dir is None else Run(output_dir)
    if chunk is not None and chunk < 1:
        raise ValueError(f"chunk must be at least 1, got {chunk}")
    if resume and run is None:
        raise ValueError("resume needs an output_dir")
    ended: list[Member] = []
    with ranks.spread(), _handing_back(ended):
        rank, count = ranks.index(), ranks.size()
        with (
            run.writing() if run and not rank else nullcontext(),
            quiet() if rank else nullcontext(),
        ):
            if run and not rank:
                _check(run, resume, named)
            ranks.broadcast_object(None)

            @cache
            def begun() -> None:
                """Until a member has started, the options may yet be refused."""
                if run and not rank:
                    run.note_launch()
                    run.write(CONFIG, {"sweep": grids.described(grid), **(config or {})})

            with ranks.spread(False), torch.random.fork_rng(devices=[]):
                own = dict(list(named.items())[rank::count])
                _train_all(make, own, run, resume, chunk, begun, ended)
            begun()
            everyone = itertools.chain(*ranks.all_gather_object(ended))
            return report(list(everyone), None if rank else run)


@contextmanager
def _handing_back(ended: list[Member]) -> Iterator[None]:
    """Turn Ctrl-C into an `Interrupted` that holds the members so far, best first."""
    try:
        yield
    except KeyboardInterrupt as error:
        with quiet():
            members = report(ended, None) if ended else []
        where = f"the sweep stopped after starting {len(members)} of its members"
        raise fitting.Interrupted(where, members) from error.__cause__ or error


def _check(run: Run, resume: bool, names: Collection[str]) -> None:
    if not (resume or run.was_restarted()):
        run.require_new()
    if run.exists() and "sweep" not in run.config():
        raise ValueError(f"{run.folder} holds a single run, not a sweep")
    for name in grids.members(run.config()["sweep"]) if run.exists() else ():
        if name not in names and Run(run.folder / name).exists():
            raise ValueError(f"a sweep's grid can only grow, and this one leaves out {name}")


def _train_all(
    make: Callable[..., Job],
    named: dict[str, Any],
    run: Run | None,
    resume: bool,
    chunk: int | None,
    begun: Callable[[], None],
    ended: list[Member],
) -> None:
    """Members are made in turn, trained as soon as they fill a chunk, and added to `ended`."""
    groups: dict[object, _Group] = {}
    notices = Notices()
    for place, (name, values) in enumerate(named.items()):
        torch.manual_seed(int(values.get("seed", 0)))
        with quiet() if place else nullcontext():  # The members would all say the same.
            job = make(**values)
        folder, seed = run.folder / name if run else None, int(values.get("seed", job.seed))
        job = dataclasses.replace(job, output_dir=folder, resume=resume, seed=seed)
        if folder and resume:  # It may have gone on alone.
            job = dataclasses.replace(job, num_steps=max(job.num_steps, Run(folder).last_step()))
        probe = Probe.of(job)
        if (key := probe.signature or name) not in groups:
            width = suitable_width(probe, len(named) - place, chunk)
            groups[key] = _Group(job, probe, width, begun, notices)
        group = groups[key]
        group.waiting.append((Member(name, values, job.output_dir), job, probe.values()))
        if len(group.waiting) == group.width:
            group.train(ended)
    for group in groups.values():
        if group.waiting:
            group.train(ended)


def suitable_width(probe: Probe, members: int, chunk: int | None = None) -> int:
    """Nothing here is timed, so a sweep that resumes is cut into the same chunks."""
    if probe.signature is None:
        return 1
    if chunk:
        return chunk
    if probe.device.type == "cpu":
        most = CPU_BYTES_AN_OPERATOR * probe.operators // probe.produced
        most = min(most, 2**32 // probe.produced)
        most = most if most >= 8 else 1
    else:
        most = torch.accelerator.get_memory_info(probe.device)[1] // probe.produced
    return math.ceil(members / math.ceil(members / max(1, min(most, MAX_WIDTH))))


@dataclass
class _Group:
    """Members whose steps are one function."""

    first: Job
    probe: Probe
    width: int
    begun: Callable[[], None]
    notices: Notices
    waiting: list[tuple[Member, Job, Tensor]] = field(default_factory=list)
    step: Jitted | None = None

    def train(self, ended: list[Member]) -> None:
        """Train the waiting members, and add them to `ended`, even if Ctrl-C stops them."""
        (chunk, jobs, values), self.waiting = zip(*self.waiting, strict=True), []
        if self.step is None:
            say(f"Compiling a step for {self.probe.device}.")
            self.width, self.step = len(jobs), self._compiled(len(jobs))
        names = [member.name for member in chunk]
        say(f"Training {' '.join(names)}" + " together" * (len(names) > 1))

        def lanes(states: list[State]) -> Runner:
            self.begun()
            if self.probe.signature is None:
                return SingleRunner(jobs[0], states[0], self.notices, check=True)
            assert self.step
            return VmappedRunner(self.step, self.width, jobs, states, values, self.notices)

        try:
            ended += map(Member.ended, chunk, fitting.train(jobs, lanes, names), strict=True)
        except fitting.RecordsInterrupted as stop:
            ended += map(Member.ended, chunk, stop.records, strict=True)
            raise

    def _compiled(self, width: int) -> Jitted:
        step, key, places = self.first.step, self.first.cache_key, list(self.probe.knobs)

        def member(params: Tree, opt_state: Tree, inputs: Sequence[Any]) -> Any:
            batch, values = inputs
            with knobs.reading(lambda *knob: values[places.index(knob)] if places else knob[1]):
                return step(params, opt_state, batch)

        return compiled(torch.func.vmap(member) if width > 1 else member, key and f"{key} sweep")
