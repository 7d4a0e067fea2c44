"""The one training loop."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from fnlab.core import ranks
from fnlab.core.tree import Tree
from fnlab.step.make_step import Init, Step
from fnlab.train.console import duration, progress, quiet, say, warn
from fnlab.train.jobs import DivergedError, Job, Result
from fnlab.train.lanes import Alone, Lanes, State
from fnlab.train.record import Record
from fnlab.train.signals import deferred_signals
from fnlab.train.sources import Data


def fit(init: Init, step: Step, params: Tree, data: Data, **options: Any) -> Result:
    """Compile `step` and train a copy of `params`. The options are those of `Job`.

    Under `torchrun`, the ranks share each batch, and rank 0 writes the folder.
    """
    return run(Job(init, step, params, data, **options))


def run(job: Job) -> Result:
    """`fit`, for a job that has been made."""
    with ranks.spread(), quiet() if ranks.index() else nullcontext():
        (record,) = train([job], lambda states: Alone(job, states[0]))
        if record.failure:
            raise record.failure
        assert record.result
        record.result.summary = ranks.from_first(record.result.summary)
        return record.result


def train(
    jobs: Sequence[Job], lanes: Callable[[list[State]], Lanes], names: Sequence[str] = ("",)
) -> list[Record]:
    """Take runs to their ends side by side. Each keeps its own step, books and failure."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        records = [stack.enter_context(Record.opened(*x)) for x in zip(jobs, names, strict=True)]
        if not all(record.ended for record in records):
            _Loop(records, lanes).run()
        for record in records:
            record.close()
        return records


class _Loop:
    def __init__(self, records: list[Record], lanes: Callable[[list[State]], Lanes]) -> None:
        self.records, self.going = records, [r for r in records if not r.ended]
        if not records[0].name:
            say(f"Compiling the step for {records[0].source.device}.")
        self.going[0].try_evaluating()
        self.lanes = lanes([record.state for record in records])
        for record in self.going:
            record.release()

    def run(self) -> None:
        # Compiling comes before signals are deferred: it is slow, and there is nothing to save yet.
        self.advance(1, [])
        total = max(record.job.num_steps for record in self.going)
        timed_from: tuple[int, float] | None = (self.going[0].step, time.perf_counter())
        with deferred_signals() as received, progress(total) as show:
            while self.keep_books(show):
                step = self.going[0].step
                if timed_from and (elapsed := time.perf_counter() - timed_from[1]) > 1:
                    left = elapsed / max(1, step - timed_from[0]) * (total - step)
                    say(f"{total:,} steps, with about {duration(left)} to go.")
                    timed_from = None
                # Ranks stop together, so they ask each other about once a second.
                pace = math.ceil((self.steps + 1) / (time.perf_counter() - self.began))
                stops, paces = zip(*ranks.from_all((bool(received), pace)), strict=True)
                if any(stops):
                    return self.stop()
                steps = min(*paces, *(record.steps_to_next_entry() for record in self.going))
                self.advance(steps, received if ranks.size() == 1 else [])

    def advance(self, steps: int, received: list[int]) -> None:
        """Run some steps, and then read their metrics at once, since that makes a GPU wait."""
        pending, going, self.began = list[Any](), self.going, time.perf_counter()
        # A lane whose run has ended takes any batch.
        places = [going.index(r) if r in going else 0 for r in self.records]
        while len(pending) < steps and not received:
            try:
                batches = [record.source(record.step + len(pending)) for record in going]
            except Exception:
                if received:  # Ctrl-C has ended a DataLoader's workers too.
                    break
                raise
            pending.append(self.lanes([batches[place] for place in places]))
        self.steps = len(pending)
        if not pending:
            return
        columns = {name: torch.stack([x[name] for x in pending]) for name in pending[0]}
        stacked = columns["loss"].ndim > 1
        for record in going:
            lane = self.records.index(record)
            record.add({name: x[:, lane] for name, x in columns.items()} if stacked else columns)

    def keep_books(self, show: Callable[..., None]) -> bool:
        """Whether any run goes on."""
        for record in self.going if self.steps else ():
            try:
                show(record.step, record.enter(partial(self.state, record)))
            except DivergedError as error:
                record.failure = error
        self.going = [record for record in self.going if not record.ended]
        return bool(self.going)

    def stop(self) -> None:
        for record in self.going:
            record.state = self.state(record)
            record.save()
        if self.going[0].run:
            warn(f"Stopped and saved at step {self.going[0].step:,}. Resume to go on.")

    def state(self, record: Record) -> State:
        return self.lanes.state(self.records.index(record))
