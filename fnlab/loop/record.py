"""One run's books: its log, its best and last checkpoints, and its summary."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Self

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
from fnlab.loop.console import quiet, warn
from fnlab.loop.jobs import DivergedError, Job, Result
from fnlab.loop.metrics import History
from fnlab.loop.plots import plot_losses
from fnlab.loop.run import SUMMARY, Row, Run
from fnlab.loop.runners import State
from fnlab.loop.sources import Source

MAX_SKIPPED = 25  # In a row. fp16 may skip 16 while its loss scale comes down.
READ_EVERY = 25  # Steps between reads of the metrics.


class Record:
    """A run in progress. It writes nothing without a folder, or on a rank other than 0."""

    def __init__(self, job: Job, name: str) -> None:
        if job.output_dir is None and (job.resume or job.tensorboard):
            raise ValueError("resume and tensorboard need an output_dir")
        if job.tensorboard:
            require("tensorboard")
        self.job, self.name, self.leads = job, name, ranks.index() == 0
        self.state, self.step = job.initial_state(), 0
        self.source = Source(job.data, job.seed, device_of(self.state))
        self.run = Run(job.output_dir) if job.output_dir is not None and self.leads else None
        self.history, self.scores = History(), dict[str, float]()
        self.best: Row = {}
        self.scored_at: int | None = None  # The step that `scores` were measured at.
        self.faults: dict[int, str | None] = {}  # By step, for the states that have been judged.
        self.initial_val_loss: float | None = None
        self.board: Any = None
        self.failure: DivergedError | None = None
        self.result: Result | None = None
        self.compile_timer, self.started = CompileTimer(), time.perf_counter()

    @classmethod
    @contextmanager
    def opened(cls, job: Job, name: str = "") -> Iterator[Self]:
        """Start the job's folder or go on from it, as its one writer."""
        self = cls(job, name)
        advice = "seed torch alike on each before making the model"  # It may have frozen parts.
        ranks.require_same(job.params, f"the ranks start from different parameters: {advice}")
        with self.compile_timer.running(), ExitStack() as stack:
            if run := self.run:
                stack.enter_context(run.writing())
                with quiet() if name else nullcontext():
                    saved, self.best = resuming.open_folder(run, job, self._saved())
                if saved:
                    self._adopt(saved)
                self.started -= max((row["seconds"] for row in run.metrics()), default=0)
            if ranks.size() > 1:
                saved = ranks.broadcast_object(
                    tree.to(self._saved(), "cpu") if self.leads else None
                )
                if not self.leads:
                    self._adopt(saved)
            if run and job.tensorboard:
                board = SummaryWriter(run.folder / "tensorboard", purge_step=self.step + 1)
                self.board = stack.enter_context(board)
            yield self

    @property
    def ended(self) -> bool:
        return self.step == self.job.num_steps or self.failure is not None

    def release(self) -> None:
        """The state is now the lanes' to hold."""
        self.state = (None, None)

    def try_evaluating(self) -> None:
        if self.job.evaluate and self.job.rehearse and self.leads:
            self._evaluate(self.state)

    def steps_to_next_entry(self) -> int:
        job = self.job
        periods = (READ_EVERY, job.log_every, job.eval_every, job.save_every, job.num_steps)
        return min(period - self.step % period for period in periods)

    def add(self, columns: Mapping[str, Tensor]) -> None:
        self.history.add(columns)
        self.step += len(columns["loss"])

    def enter(self, state: Callable[[], State]) -> Row | None:
        """Log, validate and save, if this step is one for that. Gives the row to show."""
        job, last, streak = self.job, self.step == self.job.num_steps, self.history.state["streak"]
        logs, evaluates, saves = (
            last or self.step % period == 0
            for period in (job.log_every, job.eval_every, job.save_every)
        )
        evaluates = evaluates and job.evaluate is not None
        failing = streak >= MAX_SKIPPED or (last and streak > self.step / 2)
        if evaluates or saves or failing:
            self.state = state()
        row = self._log(evaluates) if logs or evaluates else None
        if saves or failing:
            self.save()
        if failing:
            path = self._last_checkpoint()
            raise DivergedError(
                f"the {streak} steps up to step {self.step:,} were not finite: check the data, or "
                "start a new run at a lower learning rate"
                + f". The state before them is in {path}, beside the earlier checkpoints"
                * bool(path)
            )
        if not last:
            self.release()
        if self.name:
            return {self.name: ""} | row if row and (evaluates or last) else None
        return row

    def save(self) -> None:
        """Good checkpoints are never given up for one from a run that is failing."""
        if not all(x.isfinite().all() for x in tree.leaves(self.state[0])):
            raise DivergedError(f"the parameters are not finite at step {self.step:,}")
        if self.run:
            keep = None if self.history.state["streak"] else self.job.keep
            self.run.save(self._checkpoint(), keep)

    def close(self) -> None:
        """Write the summary of a run that has reached its end."""
        if self.failure:
            return
        if self.run and not self.run.path(self.step).exists():
            self.save()
        last = self._last_checkpoint()
        summary = {
            "step": self.step,
            "checkpoint": last and f"checkpoints/{last.name}",
            "num_params": self.job.num_params or tree.size(self.state[0]),
            "train_seconds": round(self._seconds(), 3),
            "compile_seconds": round(self.compile_timer.seconds, 3),
            "val_loss": None,
        }
        self.result = Result(*self.state, summary)
        summary |= self.scores | self.best | self.history.summary()
        if self.leads and (fault := self._fault()):
            summary[health.FAULT] = fault
            warn(f"{self.name or 'The run'} has diverged: {fault}. A lower learning rate may help.")
        if self.job.finish and self.leads:
            # With no healthy checkpoint there is nothing to score, and the summary says why.
            no_weights = suppress(DivergedError) if health.FAULT in summary else nullcontext()
            with quiet() if self.name else nullcontext(), ranks.spread(False), no_weights:
                summary |= self.job.finish(self.result)
        if self.run:
            plot_losses(self.run.folder / "loss.png", self.run.metrics())
            self.run.write(SUMMARY, summary)

    def _seconds(self) -> float:
        """Time spent training, validating and saving, over all restarts."""
        compiling = self.compile_timer.seconds
        return time.perf_counter() - self.started - compiling

    def _evaluate(self, state: State) -> dict[str, float]:
        assert self.job.evaluate
        with ranks.spread(False):  # The other ranks are waiting.
            return {name: float(x) for name, x in self.job.evaluate(*state).items()}

    def _log(self, evaluates: bool) -> Row:
        row = {"step": self.step} | self.history.flush()
        if evaluates and self.job.evaluate and self.leads:
            self.scores, self.scored_at = self._evaluate(self.state), self.step
            row |= self.scores
        row["seconds"] = round(self._seconds(), 3)
        if self.run:
            self.run.log(row)
        for name, value in row.items() if self.board else ():
            if name != "step" and value is not None:
                self.board.add_scalar(name, value, self.step)
        loss = row.get("val_loss", math.nan)
        if evaluates and math.isfinite(loss) and loss < self.best.get("best_val_loss", math.inf):
            self.best = {"best_step": self.step, "best_val_loss": loss}
            if self.run:
                checkpoint.save(self.run.best, self._checkpoint())
        return row

    def _last_checkpoint(self) -> Any:
        return next(reversed(self.run.checkpoints()), None) if self.run else None

    def _fault(self) -> str | None:
        """Why the present state is not fit to use, if the job asks for that check."""
        if not (self.job.check_health and self.job.evaluate):
            return None
        if self.step not in self.faults:
            self.faults[self.step] = health.find_fault(
                self.history.state,
                self.scores.get("val_loss") if self.scored_at == self.step else None,
                self.best.get("best_val_loss", math.inf),
                lambda: self._val_loss(self.state),
                self._initial_val_loss,
            )
        return self.faults[self.step]

    def _val_loss(self, state: State) -> float:
        """An extra validation, which leaves torch's generator as it was."""
        with torch.random.fork_rng(devices=[]):
            return self._evaluate(state).get("val_loss", 0.0)

    def _initial_val_loss(self) -> float:
        if self.initial_val_loss is None:
            self.initial_val_loss = self._val_loss(self.job.initial_state())
        return self.initial_val_loss

    def _checkpoint(self) -> Tree:
        fault = self._fault()
        return self._saved() | ({health.FAULT: fault} if fault else {})

    def _saved(self) -> Tree:
        # Nothing here depends on the clock, so equal runs write equal files.
        return {
            "params": self.state[0],
            "opt_state": self.state[1],
            "step": self.step,
            "scores": self.scores,
            "history": self.history.state,
            "data": self.source.state(),
        }

    def _adopt(self, saved: Tree) -> None:
        self.state = tree.to((saved["params"], saved["opt_state"]), self.source.device)
        self.step, self.scores = saved["step"], saved["scores"]
        self.faults[self.step] = health.recorded_fault(saved)
        self.history = History(saved["history"])
        self.source.restore(saved["data"], self.step)
