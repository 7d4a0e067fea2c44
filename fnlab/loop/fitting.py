"""The one training loop."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.distributed import ranks
from fnlab.loop.console import duration, progress, quiet, say, warn
from fnlab.loop.jobs import DivergedError, Job, Result
from fnlab.loop.record import Record
from fnlab.loop.runners import Runner, SingleRunner, State
from fnlab.loop.signals import Signals
from fnlab.loop.sources import Data
from fnlab.step.make_step import Init, Step


class Interrupted(KeyboardInterrupt):
    """Ctrl-C has stopped training.

    Attributes:
        result: What the call would have returned, as of the last whole step. From `fit` it has
            `params`, `opt_state` and a `summary` with the `step`. From `sweep` it lists the members
            that have begun.
    """

    def __init__(self, progress: str, result: Any = None) -> None:
        super().__init__(progress)
        self.result = result

    def __str__(self) -> str:
        return (
            f"{self.args[0]}. The weights are in this exception's `result`. If you did not catch "
            "it, as in a notebook, run `import sys; result = sys.last_exc.result` next."
        )


class RecordsInterrupted(KeyboardInterrupt):
    """Raised by `train`, whose caller makes an `Interrupted` from the records."""

    def __init__(self, records: list[Record]) -> None:
        super().__init__()
        self.records = records


def fit(init: Init, step: Step, params: Tree, data: Data, **options: Any) -> Result:
    """Compile `step` and train a copy of `params`. The options are those of `Job`.

    A step that cannot be compiled runs eagerly. Under `torchrun`, the ranks share each batch, and
    rank 0 writes the folder.

    Raises:
        Interrupted: On Ctrl-C, with the weights so far.
    """
    return run(Job(init, step, params, data, **options))


def run(job: Job) -> Result:
    """`fit`, for a job that has been made."""
    with ranks.spread(), quiet() if ranks.index() else nullcontext():
        try:
            (record,) = train([job], lambda states: SingleRunner(job, states[0], check=True))
        except RecordsInterrupted as stop:
            (record,) = stop.records
            where = f"training stopped at step {record.step:,}"
            raise Interrupted(where, record.result) from stop.__cause__
        if record.failure:
            raise record.failure
        assert record.result
        record.result.summary = ranks.broadcast_object(record.result.summary)
        return record.result


def train(
    jobs: Sequence[Job], lanes: Callable[[list[State]], Runner], names: Sequence[str] = ("",)
) -> list[Record]:
    """Take runs to their ends side by side. Each keeps its own step, books and failure."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        signals = stack.enter_context(Signals())
        records = [stack.enter_context(Record.opened(*x)) for x in zip(jobs, names, strict=True)]
        loop = _Loop(records, signals)
        try:
            if loop.going:
                loop.run(lanes)
            for record in records:
                record.close()
        except KeyboardInterrupt as error:
            signals.ignore_further()
            if loop.going and ranks.size() > 1 and jobs[0].shard:
                raise  # The ranks have not stopped together, so they cannot gather the state.
            loop.collect_results()
            raise RecordsInterrupted(records) from error
        return records


class _Loop:
    def __init__(self, records: list[Record], signals: Signals) -> None:
        self.records, self.signals = records, signals
        self.going = [record for record in records if not record.ended]
        self.lanes: Runner | None = None
        self.unread: list[dict[str, Tensor]] = []  # Metrics of steps that no record counts yet.
        self.data_interrupted = False

    def run(self, lanes: Callable[[list[State]], Runner]) -> None:
        if not self.records[0].name:
            say(f"Compiling the step for {self.records[0].source.device}.")
        self.going[0].try_evaluating()
        self.lanes = lanes([record.state for record in self.records])
        for record in self.going:
            record.release()
        # Compiling comes before signals are deferred: it is slow, and there is nothing to save yet.
        self.advance(1)
        self.signals.defers_first = True
        stopped = self.train_until_stopped()
        self.signals.defers_first = False
        if stopped or self.signals.received:
            self.signals.deliver()

    def train_until_stopped(self) -> bool:
        """Whether a request to stop came before the end."""
        total = max(record.job.num_steps for record in self.going)
        timed_from: tuple[int, float] | None = (self.going[0].step, time.perf_counter())
        with progress(total) as show:
            while self.log_and_checkpoint(show):
                step = self.going[0].step
                if timed_from and (elapsed := time.perf_counter() - timed_from[1]) > 1:
                    left = elapsed / max(1, step - timed_from[0]) * (total - step)
                    say(f"{total:,} steps, with about {duration(left)} to go.")
                    timed_from = None
                # Ranks stop together, so they ask each other about once a second.
                pace = math.ceil((self.steps + 1) / (time.perf_counter() - self.began))
                stop = bool(self.signals.received) or self.data_interrupted
                stops, paces = zip(*ranks.all_gather_object((stop, pace)), strict=True)
                if any(stops):
                    self.stop()
                    return True
                self.advance(min(*paces, *(record.steps_to_next_entry() for record in self.going)))
        return False

    def advance(self, steps: int) -> None:
        """Run some steps, and then read their metrics at once, since that makes a GPU wait."""
        assert self.lanes
        self.began, signals = time.perf_counter(), self.signals
        going = {lane: r for lane, r in enumerate(self.records) if r in self.going}
        may_stop_early = signals.defers_first and ranks.size() == 1
        while len(self.unread) < steps and not (may_stop_early and signals.received):
            try:
                batches = {lane: r.source(r.step + len(self.unread)) for lane, r in going.items()}
            except KeyboardInterrupt:
                if signals.delivered or not may_stop_early:
                    raise
                self.data_interrupted = True  # It counts as a first Ctrl-C, so the run is saved.
                break
            except Exception:
                if may_stop_early and signals.received:  # Ctrl-C ends a DataLoader's workers too.
                    break
                raise
            commit = self.lanes.prepare(batches)
            with signals.blocked():  # The state and the count of steps change together.
                self.unread.append(commit())
            del commit  # It may hold a second copy of the state.
        self.steps = len(self.unread)
        with signals.blocked():
            self.read_metrics()

    def read_metrics(self) -> None:
        unread, self.unread = self.unread, []
        if not unread:
            return
        columns = {name: torch.stack([x[name] for x in unread]) for name in unread[0]}
        stacked = columns["loss"].ndim > 1
        for record in self.going:
            lane = self.records.index(record)
            record.add({name: x[:, lane] for name, x in columns.items()} if stacked else columns)

    def log_and_checkpoint(self, show: Callable[..., None]) -> bool:
        """Whether any run goes on."""
        for record in self.going if self.steps else ():
            try:
                show(record.step, record.enter(partial(self.state, record)))
            except DivergedError as error:
                record.failure = error
        self.going = [record for record in self.going if not record.ended]
        return bool(self.going)

    def stop(self) -> None:
        stopping = self.take_states()
        for record in stopping:
            record.save()
        if stopping[0].run:
            warn(f"Stopped and saved at step {stopping[0].step:,}. Resume to go on.")

    def take_states(self) -> list[Record]:
        """End the runs that are going, and give each record its state."""
        for record in self.going if self.lanes else ():
            record.state = self.state(record)
        ended, self.going = self.going, []
        return ended

    def collect_results(self) -> None:
        """After an interruption, give a result to each run that has none."""
        self.read_metrics()
        self.take_states()
        for record in self.records:
            if record.result is None:
                summary = record.scores | record.best | record.history.summary()
                record.result = Result(*record.state, {"step": record.step} | summary)

    def state(self, record: Record) -> State:
        assert self.lanes
        return self.lanes.state(self.records.index(record))
