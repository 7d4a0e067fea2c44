"""Starts a run's folder, or finds the checkpoint that it resumes from."""

import json
from collections.abc import Callable
from pathlib import Path

from fnlab import checkpoint
from fnlab.checkpoint.trees import shaped_like
from fnlab.core.files import to_json
from fnlab.core.tree import Tree
from fnlab.loop import differences
from fnlab.loop.console import say, warn
from fnlab.loop.hooks import CALLBACKS, RESUME_WITH, named, with_leaves
from fnlab.loop.jobs import Job
from fnlab.loop.monitor import Monitor
from fnlab.loop.run import CONFIG, SUMMARY, Row, Run
from fnlab.optim.evaluation import eval_params
from fnlab.optim.state import with_hyperparameters


class DataChangedError(ValueError):
    """A resume was refused because the data is not what the run started with.

    A job identifies its data by the keys of its `config` that end in `digest`.
    """


def open_folder(
    run: Run, job: Job, fresh: Tree, begin: Callable[[Tree | None], bool]
) -> Tree | None:
    """Prepare the folder for training. Every check comes before the first write.

    Args:
        run: The job's folder, which the caller has locked.
        job: The job that is about to train there.
        fresh: The checkpoint that the job would write at step 0.
        begin: Takes the checkpoint to resume from, with the structure of `fresh`, or `None` to
            start at step 0. It returns whether the run has already ended there.

    Returns:
        The `step`, `scores` and `params` of the best checkpoint so far, if there is one.
    """
    resume = job.resume if isinstance(job.resume, bool) else Path(job.resume)
    if run.was_restarted() and (run.has_checkpoint() or not resume):
        resume = True
    origin = Run(resume.absolute().parent.parent) if isinstance(resume, Path) else run
    if not resume or origin.folder.resolve() != run.folder.resolve():
        run.require_new()
    if resume and origin.exists():
        require_same_config(origin, job)
    run.metrics()  # Raises if the log is damaged.

    source: Path | None = None
    stored: Tree = None
    restored: Tree = None
    if isinstance(resume, Path) or (resume and run.has_checkpoint()):
        source, stored = (
            (resume, checkpoint.load(resume)) if isinstance(resume, Path) else run.find()
        )
        restored = _restore(stored, fresh, job.num_steps, source)
        say(f"Resuming from step {restored['step']:,}.")
        planned = origin.config()["num_steps"] if origin.exists() else job.num_steps
        if planned != job.num_steps:
            verb = "stretches" if planned < job.num_steps else "shrinks"
            say(
                f"The run {verb} from {planned:,} to {job.num_steps:,} steps, and so does any "
                "schedule that is set by num_steps."
            )
    elif resume:
        say(f"{run.folder} has no checkpoint yet, so training starts from step 0.")

    step = restored["step"] if restored else 0
    has_ended = begin(restored)
    best = _best_so_far(run, step, job.monitor, fresh["params"])
    outdated = [run.best] if run.best.exists() and not best else []
    if (run.folder / SUMMARY).exists():
        is_finished = has_ended and run.summary().get("step") == step
        if not (is_finished and source and source.resolve() == run.path(step).resolve()):
            outdated.append(run.folder / SUMMARY)
    run.note_launch()
    run.write(CONFIG, _config_of(job))
    run.rewind(step, source, outdated)
    if stored and not run.path(step).exists():
        # It came from best.msgpack, which will be replaced, or from another folder. A later resume
        # must find it here, even if this process dies before its first save.
        run.save(stored, keep=None)
    return best


def require_same_config(run: Run, job: Job) -> None:
    """Refuse to resume a run with a job whose config differs from its own, and name the cause."""
    may_change = {"num_steps", *job.may_change}
    old, new = (
        {name: value for name, value in side.items() if name not in may_change}
        for side in (run.config(), json.loads(to_json(_config_of(job))))
    )
    if "sweep" in old and "sweep" not in new and "seed" not in old:
        raise ValueError(f"cannot resume {run.folder} as a single run: it holds a sweep")
    options = differences.changed_options(old, new)
    if data := differences.changed_data(old, new):
        causes = [f"{data} is not the same as when the run started", *options]
        raise DataChangedError(f"cannot resume {run.folder}: {'; '.join(causes)}")
    if causes := options or differences.all_changes(old, new):
        raise ValueError(f"cannot resume {run.folder}: {'; '.join(causes)}")


def _config_of(job: Job) -> Row:
    config = {**(job.config or {}), "seed": job.seed, "num_steps": job.num_steps}
    monitor = Monitor.of(job.monitor, job.mode)
    return config if monitor == Monitor() else config | {"monitor": " ".join(monitor[::-1])}


def _best_so_far(run: Run, step: int, monitor: str, params: Tree) -> Tree | None:
    """Read the best checkpoint, unless it is damaged or is past `step`."""
    try:
        saved = checkpoint.load(run.best) if run.best.exists() else None
    except checkpoint.CheckpointError as error:
        warn(f"{error}; the next validation takes its place")
        return None
    if saved is None or not _is_from_fit(saved):
        return None
    if saved["step"] > step or monitor not in saved["scores"]:
        return None
    params = shaped_like(saved["params"], params, f"the model in {run.best}")
    params = eval_params(params, saved["opt_state"])
    return {"step": saved["step"], "scores": saved["scores"], "params": params}


def _is_from_fit(saved: Tree) -> bool:
    keys = {"params", "opt_state", "step", "scores", "history", "data"}
    return isinstance(saved, dict) and keys <= saved.keys()


def _restore(saved: Tree, fresh: Tree, num_steps: int, source: Path) -> Tree:
    """Return the checkpoint `saved` with the containers and the hyperparameters of `fresh`.

    A hyperparameter that a callback has changed keeps its saved value.
    """
    refusal = f"cannot resume from {source}"
    if not _is_from_fit(saved):
        raise ValueError(f"{refusal}: it is not a checkpoint that a training run wrote")
    if saved["step"] > num_steps:
        raise ValueError(
            f"{refusal}: it is at step {saved['step']:,}, past num_steps {num_steps:,}"
        )
    state: dict[str, Tree] = {}
    for key, part in [("params", "model"), ("opt_state", "training state")]:
        state |= shaped_like({key: saved[key]}, {key: fresh[key]}, f"{refusal}: its {part}")
    opt_state = with_hyperparameters(state["opt_state"], fresh["opt_state"], fresh["params"])
    if isinstance(opt_state, dict) and "model" in opt_state:  # No part of it is the optimizer's.
        opt_state["model"] = state["opt_state"]["model"]
    leaves = named((state["params"], state["opt_state"]))
    kept = {name: leaves[name] for name in saved.get(CALLBACKS, {}).get("changed", ())}
    kept |= saved.get(RESUME_WITH, {})
    params, opt_state = with_leaves((state["params"], opt_state), kept)
    return {**saved, "params": params, "opt_state": opt_state}
