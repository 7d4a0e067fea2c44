"""Logging, validation, checkpointing and the summary of one run in progress."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path

import torch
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
from fnlab.loop.console import quiet, warn
from fnlab.loop.jobs import DivergedError, Job, Result, State
from fnlab.loop.metrics import History
from fnlab.loop.plots import plot_losses
from fnlab.loop.run import SUMMARY, Row, Run
from fnlab.loop.sources import Source

MAX_SKIPPED_IN_A_ROW = 25  # fp16 may skip 16 steps while its loss scale comes down.
READ_METRICS_EVERY = 25  # Steps. Reading them makes the host wait for the accelerator.


class Tracker:
    """Everything that the loop does for one run, apart from taking its steps.

    It writes nothing if the job has no folder, or on a rank other than 0.

    Attributes:
        name: The member's name in a sweep, and otherwise empty.
        state: `(params, opt_state)`. While the run trains, a `Runner` holds them instead.
        plan: How much of the step is compiled. Members that train together share one.
        scores: What `evaluate` last returned.
        best: `best_step` and `best_val_loss`, once there has been a validation.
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
        self.history = History()
        self.scores: dict[str, float] = {}
        self.best: Row = {}
        self.failure: DivergedError | None = None
        self.result: Result | None = None
        self._scored_step: int | None = None
        self._faults: dict[int, str | None] = {}  # The health check's verdicts, by step.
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
        """Whether the run has taken its last step, or has failed."""
        return self.step == self.job.num_steps or self.failure is not None

    def drop_state(self) -> None:
        """Drop this reference to the training state, so that the step can reuse its memory."""
        self.state = (None, None)

    def evaluate_first(self) -> None:
        """Call `evaluate` before training, so that a mistake in it shows at once."""
        if self.job.rehearse and self.is_rank_0:
            self._evaluate(self.state)

    def steps_to_next_event(self) -> int:
        """Return how many steps may run before `log_and_checkpoint` must be called."""
        job = self.job
        periods = (READ_METRICS_EVERY, job.log_every, job.eval_every, job.save_every, job.num_steps)
        return min(period - self.step % period for period in periods)

    def add_metrics(self, columns: Mapping[str, Tensor]) -> None:
        """Count some steps that have run. Each metric has the shape `[steps]`."""
        self.history.add(columns)
        self.step += len(columns["loss"])

    def log_and_checkpoint(self, get_state: Callable[[], State]) -> Row | None:
        """Log, validate and save, as far as they are due at this step, and return the row to show.

        Raises:
            DivergedError: If the steps have stopped being finite.
        """
        job, is_last = self.job, self.step == self.job.num_steps
        logs, evaluates, saves = (
            is_last or self.step % period == 0
            for period in (job.log_every, job.eval_every, job.save_every)
        )
        evaluates, stuck = evaluates and job.evaluate is not None, self._is_stuck()
        if evaluates or saves or stuck:
            self.state = get_state()
        row = self._log(evaluates) if logs or evaluates else None
        if saves or stuck:
            self.save()
        if stuck:
            raise self._stuck_error()
        if not is_last:
            self.drop_state()
        if self.name:  # A sweep shows fewer rows, each after its member's name.
            return {self.name: ""} | row if row and (evaluates or is_last) else None
        return row

    def save(self) -> None:
        """Write a checkpoint. While steps are being skipped, no earlier one is deleted."""
        if not self._params_are_finite():
            raise DivergedError(f"the parameters are not finite at step {self.step:,}")
        if self.run:
            self.run.save(self._checkpoint(), None if self.history.streak else self.job.keep)

    def finish(self) -> None:
        """Make the result, the loss plot and the summary of a run that has reached its end."""
        if self.failure:
            return
        if self.run and not self.run.path(self.step).exists():
            self.save()
        last = self._last_checkpoint()
        summary = {
            "step": self.step,
            "checkpoint": last and f"checkpoints/{last.name}",
            "num_params": self.job.num_params or tree.size(self.state[0]),
            "train_seconds": round(self._train_seconds(), 3),
            "compile_seconds": round(self._compile_timer.seconds, 3),
            "compiled": self.plan.summary(),
            "val_loss": None,
        }
        summary |= self._progress()
        self.result = Result(*self.state, summary)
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
        summary = {"step": self.step} | self._progress()
        if self.job.check_health and self._faults and (fault := self._faults[max(self._faults)]):
            summary[health.FAULT] = fault
        return Result(*self.state, summary)

    def _progress(self) -> Row:
        return self.scores | self.best | self.history.summary()

    def _open_folder(self, run: Run) -> None:
        with quiet() if self.name else nullcontext():
            saved, self.best = resuming.open_folder(run, self.job, self._snapshot())
        if saved:
            self._restore(saved)
        if (run.folder / SUMMARY).exists():
            self._earlier_summary = run.summary()
        self._start_time -= max((row["seconds"] for row in run.metrics()), default=0)

    def _broadcast_from_rank_0(self) -> None:
        saved = ranks.broadcast_object(tree.to(self._snapshot(), "cpu") if self.is_rank_0 else None)
        if not self.is_rank_0:
            self._restore(saved)

    def _params_are_finite(self) -> bool:
        return all(x.isfinite().all() for x in tree.leaves(self.state[0]))

    def _is_stuck(self) -> bool:
        """Whether too many steps in a row were skipped. A short run may never reach the limit."""
        streak, is_last = self.history.streak, self.step == self.job.num_steps
        return streak >= MAX_SKIPPED_IN_A_ROW or (is_last and streak > self.step / 2)

    def _stuck_error(self) -> DivergedError:
        message = (
            f"the {self.history.streak} steps up to step {self.step:,} were not finite: check the "
            "data, or start a new run at a lower learning rate"
        )
        if path := self._last_checkpoint():
            message += f". The state before them is in {path}, beside the earlier checkpoints"
        return DivergedError(message)

    def _train_seconds(self) -> float:
        """Return the time spent training, validating and saving, over all restarts."""
        return time.perf_counter() - self._start_time - self._compile_timer.seconds

    def _evaluate(self, state: State) -> dict[str, float]:
        if self.job.evaluate is None:
            return {}
        # `evaluate` may keep the best weights so far, and the next step overwrites the state.
        params = tree.map_tensors(torch.clone, state[0])
        with ranks.spread(False):  # The other ranks are waiting.
            return {name: float(x) for name, x in self.job.evaluate(params, state[1]).items()}

    def _log(self, evaluates: bool) -> Row:
        row = {"step": self.step} | self.history.flush()
        if evaluates and self.is_rank_0:
            self.scores, self._scored_step = self._evaluate(self.state), self.step
            self.scores.pop("step", None)
            row |= self.scores
        # A resume cuts the log by `step`, so no metric of that name may replace it.
        row |= {"step": self.step, "seconds": round(self._train_seconds(), 3)}
        if self.run:
            self.run.log(row)
        if self._tensorboard:
            for name, value in row.items():
                if name != "step" and value is not None:
                    self._tensorboard.add_scalar(name, value, self.step)
        loss = self.scores.get("val_loss", math.nan)
        improved = math.isfinite(loss) and loss < self.best.get("best_val_loss", math.inf)
        # A score such as an error rate is finite even if the weights are NaN.
        if evaluates and improved and self._params_are_finite():
            self.best = {"best_step": self.step, "best_val_loss": loss}
            if self.run:
                checkpoint.save(self.run.best, self._checkpoint())
        return row

    def _last_checkpoint(self) -> Path | None:
        return next(reversed(self.run.checkpoints()), None) if self.run else None

    def _fault(self) -> str | None:
        """Say why the present state is not fit to use, if the job asks for that check."""
        if not self.job.check_health:
            return None
        if self.step not in self._faults:
            fault = health.find_fault(
                self.history.state,
                latest_val_loss=self.scores.get("val_loss"),
                is_current=self._scored_step == self.step,
                best_val_loss=self.best.get("best_val_loss", math.inf),
                validate=lambda: self._extra_scores(self.state).get("val_loss"),
                validate_start=lambda: self._initial_scores.get("val_loss"),
            )
            self._faults[self.step] = None if fault and self._has_gained_accuracy() else fault
        return self._faults[self.step]

    def _has_gained_accuracy(self) -> bool:
        """Whether the job's `accuracy_score` is above that of the initial state."""
        if (name := self.job.accuracy_score) is None or not self._params_are_finite():
            return False
        now = self.scores if self._scored_step == self.step else self._extra_scores(self.state)
        return now[name] > self._initial_scores[name]

    def _extra_scores(self, state: State) -> dict[str, float]:
        """Run an extra validation, which leaves torch's generator as it was."""
        with torch.random.fork_rng(devices=[]):
            return self._evaluate(state)

    @cached_property
    def _initial_scores(self) -> dict[str, float]:
        return self._extra_scores(self.job.initial_state())

    def _checkpoint(self) -> Tree:
        return self._snapshot() | ({health.FAULT: self._fault()} if self.job.check_health else {})

    def _snapshot(self) -> Tree:
        # Nothing here depends on the clock, so equal runs write equal files.
        return {
            "params": self.state[0],
            "opt_state": self.state[1],
            "step": self.step,
            "scores": self.scores,
            "history": self.history.state,
            "data": self.source.state(),
            "compile_plan": self.plan.state(),
        }

    def _restore(self, saved: Tree) -> None:
        self.state = tree.to((saved["params"], saved["opt_state"]), self.source.device)
        self.step, self.scores = saved["step"], saved["scores"]
        if self.is_rank_0:
            self._faults[self.step] = health.recorded_fault(saved)
        self.history = History(saved["history"])
        self.plan.restore(saved.get("compile_plan"))
        self.source.restore(saved["data"], self.step)
