"""Logging, validation, checkpointing and the summary of one run in progress."""

import copy
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from torch import Tensor
lazy from torch.utils.tensorboard import SummaryWriter

from fnlab import checkpoint
from fnlab.compile.timer import CompileTimer
from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.extras import require
from fnlab.core.tree import Tree
from fnlab.distributed import ranks
from fnlab.loop import health, resuming
from fnlab.loop.compile_plan import CompilePlan
from fnlab.loop.console import quiet, say, warn
from fnlab.loop.hooks import RESUME_WITH, Hooks, Leaves, named, with_leaves
from fnlab.loop.jobs import DivergedError, Job, Result
from fnlab.loop.metrics import History
from fnlab.loop.plots import plot_losses
from fnlab.loop.run import SUMMARY, Row, Run
from fnlab.loop.runners import Runner
from fnlab.loop.sources import Source
from fnlab.loop.validation import Validation, are_finite
from fnlab.optim.evaluation import eval_params
from fnlab.step.diagnosis import find_cause

EVAL_EVERY = 500  # Steps, unless the job says otherwise.
MAX_SKIPPED_IN_A_ROW = 25  # fp16 may skip 16 steps while its loss scale comes down.
READ_METRICS_EVERY = 25  # Steps. Reading them makes the host wait for the accelerator.


class Tracker:
    """Everything that the loop does for one run, apart from taking its steps.

    It writes nothing if the job has no folder, or on a rank other than 0.

    Attributes:
        name: The member's name in a sweep, and otherwise empty.
        state: `(params, opt_state)`. While the run trains, a `Runner` holds them instead.
        plan: How much of the step is compiled. Members that train together share one.
        failure: Why the run stopped before its end, if it did.
        result: Set when the run has ended or was interrupted.
    """

    def __init__(self, job: Job, name: str = "", runs: int = 1) -> None:
        if job.output_dir is None and (job.resume or job.tensorboard):
            raise ValueError("resume and tensorboard need an output_dir")
        if job.tensorboard:
            require("tensorboard")
        self.job, self.name, self.is_rank_0 = job, name, ranks.index() == 0
        self.state, self.step = job.initial_state(), 0
        self.source = Source(job.data, job.seed, device_of(self.state))
        self.run = Run(job.output_dir) if job.output_dir is not None and self.is_rank_0 else None
        self.plan = CompilePlan(job.compile, job.num_steps, self.source.device.type, runs)
        self.history, self.validation, self.hooks = History(), Validation(job), Hooks(job, name)
        self.eval_every = job.eval_every or EVAL_EVERY
        self.failure: DivergedError | None = None
        self.result: Result | None = None
        self._earlier_summary: Row = {}  # That of a finished run which is being resumed.
        self._tensorboard: SummaryWriter | None = None
        self._compile_timer, self._start_time = CompileTimer(), time.perf_counter()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the job's folder, and start it or resume from it."""
        job = self.job
        advice = "seed torch alike on each before making the model"  # It may have frozen parts.
        ranks.require_same(job.params, f"the ranks start from different parameters: {advice}")
        with self._compile_timer.running(), ExitStack() as stack:
            if run := self.run:
                stack.enter_context(run.writing())
                self._open_folder(run)
            elif self.is_rank_0:
                self._begin(None)
            if ranks.size() > 1:
                self._broadcast_from_rank_0()
            if run and job.tensorboard:
                writer = SummaryWriter(run.folder / "tensorboard", purge_step=self.step + 1)
                self._tensorboard = stack.enter_context(writer)
            if self.ended and self._is_stuck():  # Resuming must not turn a failure into a success.
                self.failure = self._stuck_error()
            yield

    @property
    def ended(self) -> bool:
        """Whether the run has taken its last step, was stopped by a callback, or has failed."""
        return self.step == self.job.num_steps or bool(self.hooks.stops or self.failure)

    def drop_state(self) -> None:
        """Drop this reference to the training state, so that the step can reuse its memory."""
        self.state = (None, None)

    def evaluate_first(self) -> None:
        """Call `evaluate` before training, so that a mistake in it shows at once."""
        if self.job.rehearse and self.is_rank_0:
            self.validation.evaluate(self.state)

    def validation_seconds_left(self) -> float:
        """Estimate how long the remaining validations will take, if the job can tell."""
        if not (self.job.estimate_validation and self.is_rank_0):
            return 0.0
        count = math.ceil(self.job.num_steps / self.eval_every) - self.step // self.eval_every
        return count * self.job.estimate_validation()

    def steps_to_next_event(self) -> int:
        """Return how many steps may run before `log_and_checkpoint` must be called."""
        job = self.job
        periods = (job.log_every, self.eval_every, job.save_every, job.num_steps)
        return min(period - self.step % period for period in (READ_METRICS_EVERY, *periods))

    def add_metrics(self, columns: Mapping[str, Tensor]) -> None:
        """Count some steps that have run. Each metric has the shape `[steps, ...]`."""
        self.history.add(columns)
        self.step += len(columns["loss"])

    def log_and_checkpoint(self, runner: Runner, index: int) -> Row | None:
        """Log, validate, call back and save, as far as they are due, and return the row to show.

        Args:
            runner: Holds the run's state.
            index: The run's number in the runner.

        Raises:
            DivergedError: If the steps have stopped being finite.
        """
        job, is_last = self.job, self.step == self.job.num_steps
        logs, evaluates, saves = (
            is_last or self.step % period == 0
            for period in (job.log_every, self.eval_every, job.save_every)
        )
        evaluates, stuck = evaluates and job.evaluate is not None, self._is_stuck()
        if evaluates or saves or stuck or (logs and job.callbacks):
            self.state = runner.state(index)
        row: Row | None = None
        if logs or evaluates:
            row, is_best = self._log(evaluates)
            hooks = ["on_log", "on_validation"] if evaluates else ["on_log"]
            changes = self.hooks.call(hooks, self.step, row, self.state)
            if is_best and self.run:
                checkpoint.save(self.run.best, self._checkpoint(resume_with=changes))
            if changes:
                self._change(changes)
                runner.set_state(index, self.state)
        if saves or stuck or self.hooks.stops:
            self.save()
        if stuck:
            raise self._stuck_error()
        if not self.ended:
            self.drop_state()
        shown = row and {name: x for name, x in row.items() if not isinstance(x, list)}
        if self.name:  # A sweep shows fewer rows, each after its member's name.
            return {self.name: ""} | shown if shown and (evaluates or self.ended) else None
        return shown

    def save(self, resume_with: Leaves | None = None) -> None:
        """Write a checkpoint. While steps are being skipped, no earlier one is deleted."""
        if not are_finite(self.state[0]):
            raise DivergedError(f"the parameters are not finite at step {self.step:,}")
        if self.run:
            keep = None if self.history.streak else self.job.keep
            self.run.save(self._checkpoint(resume_with), keep)

    def finish(self) -> None:
        """Make the result, the loss plot and the summary of a run that has reached its end."""
        if self.failure:
            return
        if self.run and not self.run.path(self.step).exists():
            self.save()
        if reason := self.hooks.stop_reason:
            say(f"{self.name or 'The run'} has stopped at step {self.step:,}: {reason}.")
        summary = self._summary()
        if self._call_on_end(summary):
            summary = self._summary()
        self.result = self._result(summary)
        if self.is_rank_0 and (fault := self._fault()):
            summary[health.FAULT] = fault
            warn(f"{self.name or 'The run'} has diverged: {fault}. A lower learning rate may help.")
        if self.job.finish and self.is_rank_0:
            # With no healthy checkpoint there is nothing to score, and the summary says why.
            no_weights = suppress(DivergedError) if health.FAULT in summary else nullcontext()
            with quiet() if self.name else nullcontext(), ranks.spread(False), no_weights:
                summary |= self.job.finish(self.result)
        for name, value in self._earlier_summary.items():
            summary.setdefault(name, value)
        if self.run:
            plot_losses(self.run.folder / "loss.png", self.run.metrics())
            self.run.write(SUMMARY, summary)

    def partial_result(self) -> Result:
        """Return the state and the scores so far, of a run that has stopped before its end."""
        summary, faults = {"step": self.step} | self._progress(), self.validation.faults
        if self.job.check_health and faults and (fault := faults[max(faults)]):
            summary[health.FAULT] = fault
        return self._result(summary)

    def on_device(self, values: Tree) -> Tree:
        """Move a tree to the training device."""
        return tree.to(values, self.source.device)

    def _result(self, summary: Row) -> Result:
        best_params = self.on_device(self.validation.best_params)
        return Result(eval_params(*self.state), self.state[1], summary, best_params)

    def _summary(self) -> Row:
        last = self._last_checkpoint()
        summary: Row = {
            "step": self.step,
            "checkpoint": last and f"checkpoints/{last.name}",
            "num_params": self.job.num_params or tree.size(self.state[0]),
            "train_seconds": round(self._train_seconds(), 3),
            "compile_seconds": round(self._compile_timer.seconds, 3),
            "compiled": self.plan.summary(),
            "val_loss": None,
        }
        summary |= self._progress()
        if reason := self.hooks.stop_reason:
            summary["stopped"] = reason
        # A callback may have stopped the run between validations, or changed the parameters since.
        if self.job.callbacks and self.is_rank_0 and self.validation.scored_step != self.step:
            summary |= self.validation.extra_scores(self.state)
        return summary

    def _call_on_end(self, summary: Row) -> bool:
        """Call `on_end`, and return whether it changed the state.

        The last checkpoint then shows the new state, but a resumed run goes on from the old one.
        """
        if not self.hooks.listening("on_end"):
            return False
        before, hooks = named(self.state), copy.copy(self.hooks)
        hooks.memories, hooks.changed = copy.deepcopy(hooks.memories), set()
        if changes := hooks.call(["on_end"], self.step, summary, self.state):
            self._change(changes)
            self.save(resume_with={name: before[name] for name in changes})
        return bool(changes)

    def _change(self, changes: Leaves) -> None:
        self.state = with_leaves(self.state, changes)
        self.validation.forget(self.step)

    def _progress(self) -> Row:
        return self.validation.scores | self.validation.best | self.history.summary()

    def _open_folder(self, run: Run) -> None:
        with quiet() if self.name else nullcontext():
            best = resuming.open_folder(run, self.job, self._snapshot(), self._begin)
        if best:
            self.validation.set_best(best["step"], best["scores"][self.job.monitor], best["params"])
        if (run.folder / SUMMARY).exists():
            self._earlier_summary = run.summary()
        self._start_time -= max((row["seconds"] for row in run.metrics()), default=0)

    def _begin(self, saved: Tree | None) -> bool:
        """Start the run, or resume it from a checkpoint, and return whether it has ended."""
        if saved:
            self._restore(saved)
        rows = self.run.metrics() if self.run else []
        seconds = max((row["seconds"] for row in rows if row["step"] <= self.step), default=0)
        self.hooks.start(self.step, seconds, self.state)
        return self.ended

    def _broadcast_from_rank_0(self) -> None:
        saved = ranks.broadcast_object(tree.to(self._snapshot(), "cpu") if self.is_rank_0 else None)
        if not self.is_rank_0:
            self._restore(saved)

    def _is_stuck(self) -> bool:
        """Whether too many steps in a row were skipped. A short run may never reach the limit."""
        streak, is_last = self.history.streak, self.step == self.job.num_steps
        return streak >= MAX_SKIPPED_IN_A_ROW or (is_last and streak > self.step / 2)

    def _stuck_error(self) -> DivergedError:
        cause = None
        with suppress(Exception):  # An eager step may not fit in memory.
            batch = self.source(self.step - 1) if self.source.latest is None else self.source.latest
            params, opt_state = self.on_device(self.state)
            cause = find_cause(self.job.step, params, opt_state, batch)
        message = f"the {self.history.streak} steps up to step {self.step:,} were not finite. "
        message += cause or "Check the data, or start a new run at a lower learning rate"
        if path := self._last_checkpoint():
            message += f". The state before them is in {path}, beside the earlier checkpoints"
        return DivergedError(message)

    def _train_seconds(self) -> float:
        """Return the time spent training, validating and saving, over all restarts."""
        return time.perf_counter() - self._start_time - self._compile_timer.seconds

    def _log(self, evaluates: bool) -> tuple[Row, bool]:
        """Write a row of the log. Return it, and whether the state is the best so far."""
        row, is_best = {"step": self.step} | self.history.flush(), False
        if evaluates and self.is_rank_0:
            is_best = self.validation.validate(self.step, self.state)
            row |= self.validation.scores
        # A resume cuts the log by `step`, so no metric of that name may replace it.
        row |= {"step": self.step, "seconds": round(self._train_seconds(), 3)}
        if self.run:
            self.run.log(row)
        if self._tensorboard:
            for name, value in row.items():
                if name != "step" and isinstance(value, int | float):
                    self._tensorboard.add_scalar(name, value, self.step)
        return row, is_best

    def _last_checkpoint(self) -> Path | None:
        return next(reversed(self.run.checkpoints()), None) if self.run else None

    def _fault(self) -> str | None:
        return self.validation.fault(self.step, self.state, self.history)

    def _checkpoint(self, resume_with: Leaves | None) -> Tree:
        saved = self._snapshot() | ({RESUME_WITH: resume_with} if resume_with else {})
        return saved | ({health.FAULT: self._fault()} if self.job.check_health else {})

    def _snapshot(self) -> Tree:
        # Nothing here depends on the clock, so equal runs write equal files.
        return {
            "params": self.state[0],
            "opt_state": self.state[1],
            "step": self.step,
            "scores": self.validation.scores,
            "history": self.history.state,
            "data": self.source.state(),
            "compile_plan": self.plan.state(),
            **self.hooks.saved(),
        }

    def _restore(self, saved: Tree) -> None:
        self.state = self.on_device((saved["params"], saved["opt_state"]))
        self.step, self.validation.scores = saved["step"], saved["scores"]
        if self.is_rank_0:
            self.validation.faults[self.step] = health.recorded_fault(saved)
        self.history = History(saved["history"])
        self.hooks.restore(saved, self.source.device)
        self.plan.restore(saved.get("compile_plan"))
        self.source.restore(saved["data"], self.step)
