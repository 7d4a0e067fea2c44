"""The training loop, which advances one run, or several members of a sweep side by side."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from fnlab.core.contention import sharing_the_cores
from fnlab.distributed import ranks
from fnlab.loop.console import duration, progress, say, warn
from fnlab.loop.jobs import DivergedError, State
from fnlab.loop.metrics import require_one_shape
from fnlab.loop.run import Row
from fnlab.loop.runners import Runner
from fnlab.loop.signals import Signals
from fnlab.loop.tracker import Tracker


def train(trackers: Sequence[Tracker], make_runner: Callable[[list[State]], Runner]) -> None:
    """Train each tracker's job to its end, and set its `result` or its `failure`.

    If Ctrl-C or an error stops the loop, each tracker still gets a `result` with its latest state,
    as long as that state is whole.

    Args:
        trackers: The runs. They may be at different steps, and have different lengths.
        make_runner: Takes their states, and returns what runs their steps.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(sharing_the_cores())
        signals = stack.enter_context(Signals())
        for tracker in trackers:
            stack.enter_context(tracker.opened())
        loop = _Loop(trackers, signals)
        try:
            if loop.active:
                loop.run(make_runner)
            for tracker in trackers:
                tracker.finish()
        except KeyboardInterrupt:
            signals.ignore_further()
            loop.collect_partial_results()
            raise
        except Exception:
            if loop.runner:
                with suppress(Exception):  # The first error is the one to report.
                    loop.collect_partial_results()
            raise


class _Loop:
    def __init__(self, trackers: Sequence[Tracker], signals: Signals) -> None:
        self.trackers, self.signals = trackers, signals
        self.active = [tracker for tracker in trackers if not tracker.ended]
        self.runner: Runner | None = None
        self.unread: list[dict[str, Tensor]] = []  # Metrics of steps that no tracker has counted.
        self.state_is_whole = True  # False while a step overwrites it.
        self.data_interrupted = False
        # The number of steps in the latest call of `advance`, and when it began.
        self.latest_steps, self.latest_start = 0, time.perf_counter()

    def run(self, make_runner: Callable[[list[State]], Runner]) -> None:
        if not self.trackers[0].name:
            say(f"Preparing the step for {self.trackers[0].source.device}.")
        self.active[0].evaluate_first()
        self.runner = make_runner([tracker.state for tracker in self.trackers])
        for tracker in self.active:
            tracker.drop_state()
        # The first step compiles, which is slow, and there is nothing to save yet. So Ctrl-C acts
        # at once, and is deferred only afterwards.
        self.advance(1)
        self.signals.defers_first = True
        stopped = self.train_until_stopped()
        self.signals.defers_first = False
        if stopped or self.signals.received:
            self.signals.deliver()

    def train_until_stopped(self) -> bool:
        """Train, and return whether a request to stop came before the end."""
        total = max(tracker.job.num_steps for tracker in self.active)
        first_step, start_time, has_estimated = self.active[0].step, time.perf_counter(), False
        with progress(total) as show:
            while True:
                self.log_and_checkpoint(show)
                if not self.active:
                    return False
                step, elapsed = self.active[0].step, time.perf_counter() - start_time
                if not has_estimated and elapsed > 1:
                    left = elapsed / max(1, step - first_step) * (total - step)
                    left += sum(tracker.validation_seconds_left() for tracker in self.active)
                    say(f"{total:,} steps, with about {duration(left)} to go.")
                    has_estimated = True
                # Ranks must stop at the same step, so they check with each other once a second.
                speed = math.ceil(
                    (self.latest_steps + 1) / (time.perf_counter() - self.latest_start)
                )
                wants_stop = bool(self.signals.received) or self.data_interrupted
                stops, speeds = zip(*ranks.all_gather_object((wants_stop, speed)), strict=True)
                if any(stops):
                    self.save_and_stop()
                    return True
                next_event = min(tracker.steps_to_next_event() for tracker in self.active)
                self.advance(min(next_event, *speeds))

    def advance(self, steps: int) -> None:
        """Run some steps, and read their metrics only at the end, so that a GPU is kept busy."""
        assert self.runner
        self.latest_start, signals = time.perf_counter(), self.signals
        active = {i: tracker for i, tracker in enumerate(self.trackers) if tracker in self.active}
        may_stop_early = signals.defers_first and ranks.size() == 1
        while len(self.unread) < steps and not (may_stop_early and signals.received):
            try:
                batches = {i: x.source(x.step + len(self.unread)) for i, x in active.items()}
            except KeyboardInterrupt:
                if signals.delivered or not may_stop_early:
                    raise
                self.data_interrupted = True  # It counts as a first Ctrl-C, so the run is saved.
                break
            except Exception:
                if may_stop_early and signals.received:  # Ctrl-C ends a DataLoader's workers too.
                    break
                raise
            self.active[0].plan.step = self.active[0].step + len(self.unread)
            commit = self.runner.prepare(batches)
            with signals.blocked():  # The state and the count of steps change together.
                self.state_is_whole = False
                self.unread.append(commit())
                self.state_is_whole = True
            del commit  # It may hold a second copy of the state.
        self.latest_steps = len(self.unread)
        with signals.blocked():
            self.read_metrics()

    def read_metrics(self) -> None:
        unread, self.unread = self.unread, []
        if not unread:
            return
        for name, value in unread[0].items():
            if value.ndim:
                require_one_shape(name, (x[name] for x in unread))
        # Each column is [steps, ...], or [steps, runs, ...] for a sweep.
        columns = {name: torch.stack([x[name] for x in unread]) for name in unread[0]}
        has_run_axis = columns["loss"].ndim > 1
        for tracker in self.active:
            i = self.trackers.index(tracker)
            tracker.add_metrics(
                {n: x[:, i] for n, x in columns.items()} if has_run_axis else columns
            )

    def log_and_checkpoint(self, show: Callable[[int, Row | None], None]) -> None:
        """Let each run log and save, and take those that have ended out of `active`."""
        if not self.latest_steps:
            return
        assert self.runner
        for tracker in self.active:
            try:
                row = tracker.log_and_checkpoint(self.runner, self.trackers.index(tracker))
                show(tracker.step, row)
            except DivergedError as error:
                tracker.failure = error
        self.active = [tracker for tracker in self.active if not tracker.ended]

    def save_and_stop(self) -> None:
        stopping = self.end_active_runs()
        for tracker in stopping:
            try:
                tracker.save()
            except DivergedError as error:  # The other members must still be saved.
                tracker.failure = error
        if saved := [tracker for tracker in stopping if tracker.run and not tracker.failure]:
            warn(f"Stopped and saved at step {saved[0].step:,}. Resume to go on.")

    def end_active_runs(self) -> list[Tracker]:
        """Hand each active run its state back from the runner, and return those runs."""
        if self.runner:
            for tracker in self.active:
                tracker.state = self.state_of(tracker)
        ended, self.active = self.active, []
        return ended

    def collect_partial_results(self) -> None:
        """After an interruption or an error, give a result to each run that has none."""
        # Gathering a sharded state needs all ranks, and they have not stopped together.
        needs_all_ranks = bool(self.active) and ranks.size() > 1 and self.trackers[0].job.shard
        if needs_all_ranks or not self.state_is_whole:
            return
        self.read_metrics()
        self.end_active_runs()
        for tracker in self.trackers:
            tracker.result = tracker.result or tracker.partial_result()

    def state_of(self, tracker: Tracker) -> State:
        assert self.runner
        return self.runner.state(self.trackers.index(tracker))
