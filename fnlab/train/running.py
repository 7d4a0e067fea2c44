"""Training a system: a single run, or a sweep of runs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from fnlab.core.extras import require
from fnlab.distributed import ranks
from fnlab.loop import grid
from fnlab.loop.callbacks import Callback
from fnlab.loop.console import duration, figures, quiet, say, warn
from fnlab.loop.fitting import Interrupted, run
from fnlab.loop.jobs import Job, Result
from fnlab.loop.resuming import DataChangedError
from fnlab.loop.run import Run
from fnlab.loop.sweeps import sweep
from fnlab.train.configs import read_config
from fnlab.train.options import TrainOptions
from fnlab.train.resolving import resolve_options
from fnlab.train.sweep_plan import SweepPlan, plan_sweep
from fnlab.train.system import System


def train(system: System, given: Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> Path:
    """Train with the options that a user gave, and return the folder of the run or the sweep."""
    folder = given.get("output_dir")
    resumes = given.get("resume") == () and folder and Run(folder).exists()
    stored = Run(given["output_dir"]).config() if resumes else {}
    if given.get("sweep") or "sweep" in stored:
        return _train_sweep(system, plan_sweep(system, given, stored), callbacks)
    return _train_one(system, resolve_options(system, given), callbacks)


def make_job[O: TrainOptions](system: System[O], options: O) -> Job:
    """The system's job for resolved options, with the weights of `--init_from` if it is given."""
    if options.tensorboard:
        require("tensorboard")
    if options.num_threads:
        torch.set_num_threads(options.num_threads)
    # A run with a checkpoint needs the earlier run only for `initial_val_loss`. By now that run
    # may have been deleted, emptied or replaced.
    has_weights = options.origin and Run(options.origin).has_checkpoint()
    tolerated = (ValueError, OSError) if has_weights else ()
    model = None
    if options.init_from:
        with suppress(*tolerated):
            read_config(Path(options.init_from), system.name)  # Refuses a run of another system.
            model = system.load(Path(options.init_from), "cpu")
    torch.manual_seed(options.seed)
    job = system.job(options)
    if model is not None:
        with suppress(*tolerated):
            params = model.initial_params(job.params)
            job = _compared_with_start(dataclasses.replace(job, params=params))
        if not has_weights:
            say(f"The initial weights are those of {options.init_from}.")
    return job


def _compared_with_start(job: Job) -> Job:
    """The job, with the `val_loss` of its initial weights in its summary.

    Trained weights can overfit a small set at once, and the user should know if nothing was gained.
    """

    def finish(result: Result) -> dict[str, Any]:
        scores = dict(job.finish(result)) if job.finish else {}
        best = result.summary.get("best_val_loss")
        if job.evaluate is None or best is None:
            return scores
        with torch.no_grad():
            initial = float(job.evaluate(*job.initial_state())["val_loss"])
        if best > initial:
            warn(
                f"The weights of --init_from had a val_loss of {initial:.4g} on this data, and the "
                f"best since is {best:.4g}: try a lower --lr, or fewer --num_steps"
            )
        return scores | {"initial_val_loss": initial}

    return dataclasses.replace(job, finish=finish)


def _train_one(system: System, options: TrainOptions, callbacks: Sequence[Callback]) -> Path:
    assert options.output_dir
    with ranks.spread(), quiet() if ranks.index() else nullcontext():
        try:
            with _pointing_to_init_from(options.origin):
                summary = dict(run(make_job(system, options).with_callbacks(callbacks)).summary)
        except Interrupted as stop:
            stop.add_note(
                f"The run is in {options.output_dir}. fnlab.load_model opens its last checkpoint, "
                "and resume=True continues from there."
            )
            raise
        trained, compiled = (duration(summary.pop(f"{x}_seconds")) for x in ("train", "compile"))
        say(f"Trained for {trained}, and compiled for {compiled}.")
        say(f"Results are in {options.output_dir}.")
        say("\n".join(figures({name: x}) for name, x in summary.items() if x is not None))
    return options.output_dir


def _train_sweep(system: System, plan: SweepPlan, callbacks: Sequence[Callback]) -> Path:
    with _pointing_to_init_from(plan.folder / "MEMBER"):
        sweep(
            lambda **values: make_job(system, plan.members[grid.name(values)]),
            plan.grid,
            output_dir=plan.folder,
            resume=plan.resumes,
            chunk=plan.shared.get("chunk"),
            config={"system": system.name, "options": plan.shared},
            callbacks=callbacks,
        )
    say(f"Results are in {plan.folder}.")
    return plan.folder


@contextmanager
def _pointing_to_init_from(origin: Path | None) -> Iterator[None]:
    try:
        yield
    except DataChangedError as error:
        raise DataChangedError(
            f"{error}. To train these weights on other data, start a new run with "
            f"--init_from {origin}"
        ) from None
