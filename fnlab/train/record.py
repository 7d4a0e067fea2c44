"""One run's books: its log, its best and last checkpoints, and where it resumes."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fnlab.core import tree
from fnlab.core.extras import require
from fnlab.core.jit import Jitted
from fnlab.core.tree import Tree
from fnlab.train import checkpoint
from fnlab.train.checkpoint_tree import shaped_like
from fnlab.train.console import say, warn
from fnlab.train.metrics import History
from fnlab.train.plots import plot_losses
from fnlab.train.run import CONFIG, SUMMARY, Row, Run
from fnlab.train.sources import Source

Evaluate = Callable[[Tree, Tree], Mapping[str, Any]]


class DivergedError(ValueError):
    """Training has stopped giving finite numbers."""


@dataclass
class Result:
    """Where training ended. `summary` is what `summary.json` holds."""

    params: Tree
    opt_state: Tree
    summary: Row


class Record:
    """The state of a run in progress. With no `run` it writes nothing."""

    def __init__(
        self, params: Tree, opt_state: Tree, source: Source, run: Run | None, keep: int
    ) -> None:
        self.params, self.opt_state, self.step = params, opt_state, 0
        self.source, self.run, self.keep = source, run, keep
        self.history, self.scores = History(), dict[str, float]()
        self.best: Row = {}
        self.board: Any = None
        self.compiled_before = Jitted.compile_seconds
        self.started = time.perf_counter()

    def compile_seconds(self) -> float:
        return Jitted.compile_seconds - self.compiled_before

    def seconds(self) -> float:
        """Time spent training, validating and saving, over all restarts."""
        return time.perf_counter() - self.started - self.compile_seconds()

    def open(self, config: Row, may_change: Collection[str], resume: bool | Path) -> None:
        """Start the folder, or go on from it. Every check comes before the first write."""
        run = self.run
        assert run is not None
        origin = Run(resume.absolute().parent.parent) if isinstance(resume, Path) else run
        if not resume or origin.folder.resolve() != run.folder.resolve():
            run.require_new()
        if resume and origin.exists():
            origin.require_same(config, may_change)
        if isinstance(resume, Path) or (resume and run.checkpoints()):
            saved = checkpoint.load(resume) if isinstance(resume, Path) else run.load()
            self._restore(saved, config["num_steps"])
            planned = origin.config()["num_steps"] if origin.exists() else config["num_steps"]
            say(f"Resuming from step {self.step:,}.")
            if planned != config["num_steps"]:
                verb = "stretches" if planned < config["num_steps"] else "shrinks"
                say(f"The schedule {verb} from {planned:,} to {config['num_steps']:,} steps.")
        elif resume:
            say(f"{run.folder} has no checkpoint yet, so training starts from step 0.")
        run.write(CONFIG, config)
        if run.best.exists():
            try:
                saved = checkpoint.load(run.best)
                self.best = {
                    "best_step": saved["step"],
                    "best_val_loss": saved["scores"]["val_loss"],
                }
            except checkpoint.CheckpointError as error:
                warn(f"{error}; the next validation replaces it")
        if best_is_later := self.best.get("best_step", 0) > self.step:
            self.best = {}
        run.rewind(self.step, best_is_later)
        if self.step < config["num_steps"]:
            (run.folder / SUMMARY).unlink(missing_ok=True)
        self.started -= max((row["seconds"] for row in run.metrics()), default=0)

    def _restore(self, saved: Tree, num_steps: int) -> None:
        if not isinstance(saved, dict) or saved.keys() != self._state().keys():
            raise ValueError("cannot resume from a checkpoint that fit did not write")
        if saved["step"] > num_steps:
            raise ValueError(f"the run is at step {saved['step']:,}, past num_steps {num_steps:,}")
        fresh = {"params": self.params, "opt_state": self.opt_state}
        old = shaped_like({name: saved[name] for name in fresh}, fresh, "the checkpoint")
        # A parameter may be called "hyper" too, and so then are its moments.
        namesakes = tuple(f"/{name}" for name in tree.named_leaves(self.params) if "hyper/" in name)

        def chosen(name: str, new: Any, old: Any) -> Any:
            ours = name.startswith("opt_state/") and not name.startswith("opt_state/model/")
            hyper = ours and "/hyper/" in name and not name.endswith(namesakes)
            return new if hyper else old.to(new.device)

        state = tree.map_named(chosen, fresh, old)
        self.params, self.opt_state, self.step = state["params"], state["opt_state"], saved["step"]
        self.history, self.scores = History(saved["history"]), saved["scores"]
        self.source.restore(saved["data"], self.step)

    def open_board(self) -> None:
        require("tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        assert self.run is not None
        self.board = SummaryWriter(self.run.folder / "tensorboard", purge_step=self.step + 1)

    def log(self, evaluate: Evaluate | None) -> Row:
        row = {"step": self.step} | self.history.flush()
        if evaluate:
            scores = evaluate(self.params, self.opt_state)
            self.scores = {name: float(value) for name, value in scores.items()}
            row |= self.scores
        row["seconds"] = round(self.seconds(), 3)
        if self.run:
            self.run.log(row)
        for name, value in row.items() if self.board else ():
            if name != "step" and value is not None:
                self.board.add_scalar(name, value, self.step)
        loss = row.get("val_loss", math.nan)
        if math.isfinite(loss) and loss < self.best.get("best_val_loss", math.inf):
            self.best = {"best_step": self.step, "best_val_loss": loss}
            if self.run:
                checkpoint.save(self.run.best, self._state())
        return row

    def save(self) -> None:
        """Good checkpoints are never given up for one from a run that is failing."""
        if not all(x.isfinite().all() for x in tree.leaves(self.params)):
            raise DivergedError(f"the parameters are not finite at step {self.step:,}")
        if self.run:
            self.run.save(self._state(), None if self.history.state["streak"] else self.keep)

    def last_checkpoint(self) -> Path | None:
        return next(reversed(self.run.checkpoints()), None) if self.run else None

    def _state(self) -> Tree:
        # Nothing here depends on the clock, so equal runs write equal files.
        return {
            "params": self.params,
            "opt_state": self.opt_state,
            "step": self.step,
            "scores": self.scores,
            "history": self.history.state,
            "data": self.source.state(),
        }

    def close(self, finish: Callable[[Result], Mapping[str, Any]] | None) -> Result:
        last = self.last_checkpoint()
        summary = {
            "step": self.step,
            "checkpoint": last and f"checkpoints/{last.name}",
            "num_params": tree.size(self.params),
            "train_seconds": round(self.seconds(), 3),
            "compile_seconds": round(self.compile_seconds(), 3),
            "val_loss": None,
        }
        result = Result(self.params, self.opt_state, summary)
        summary |= self.scores | self.best | self.history.summary()
        summary |= finish(result) if finish else {}
        if self.run:
            plot_losses(self.run.folder / "loss.png", self.run.metrics())
            self.run.write(SUMMARY, summary)
        return result
