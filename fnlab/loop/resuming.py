"""Starting a run's folder, or finding where it goes on from."""

from pathlib import Path
from typing import Any

from fnlab import checkpoint
from fnlab.checkpoint.trees import shaped_like
from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.loop.console import say, warn
from fnlab.loop.jobs import Job
from fnlab.loop.run import CONFIG, SUMMARY, Row, Run


def open_folder(run: Run, job: Job, fresh: Tree) -> tuple[Tree | None, Row]:
    """The checkpoint to go on from, in the form of `fresh`, and the best step so far.

    Every check comes before the first write.
    """
    config = {**(job.config or {}), "seed": job.seed, "num_steps": job.num_steps}
    resume = job.resume if isinstance(job.resume, bool) else Path(job.resume)
    if run.was_restarted() and (run.has_checkpoint() or not resume):
        resume = True
    origin = Run(resume.absolute().parent.parent) if isinstance(resume, Path) else run
    branches = origin.folder.resolve() != run.folder.resolve()
    if not resume or branches:
        run.require_new()
    if resume and origin.exists():
        origin.require_same(config, {"num_steps", *job.may_change})
    run.metrics()  # Refuses a log that is damaged.
    source, stored, saved = None, None, None
    if isinstance(resume, Path) or (resume and run.has_checkpoint()):
        source, stored = (resume, checkpoint.load(resume)) if resume is not True else run.find()
        saved = _fitted(stored, fresh, job.num_steps)
        planned = origin.config()["num_steps"] if origin.exists() else job.num_steps
        say(f"Resuming from step {saved['step']:,}.")
        if planned != job.num_steps:
            verb = "stretches" if planned < job.num_steps else "shrinks"
            say(f"The schedule {verb} from {planned:,} to {job.num_steps:,} steps.")
    elif resume:
        say(f"{run.folder} has no checkpoint yet, so training starts from step 0.")
    step = saved["step"] if saved else 0
    best = _best(run, step)
    outdated = [run.best] if run.best.exists() and not best else []
    if (run.folder / SUMMARY).exists() and not run.summary().get("step") == step == job.num_steps:
        outdated.append(run.folder / SUMMARY)
    run.note_launch()
    run.write(CONFIG, config)
    run.rewind(step, source, outdated)
    if stored and not branches and not run.path(step).exists():
        run.save(stored, keep=None)  # It came from the best one, which a better one will replace.
    return saved, best


def _best(run: Run, step: int) -> Row:
    """The step and the score of the best checkpoint, unless it is damaged or lies past `step`."""
    try:
        saved = checkpoint.load(run.best) if run.best.exists() else None
    except checkpoint.CheckpointError as error:
        warn(f"{error}; the next validation takes its place")
        return {}
    if not _is_from_fit(saved) or saved["step"] > step:
        return {}
    return {"best_step": saved["step"], "best_val_loss": saved["scores"]["val_loss"]}


def _is_from_fit(saved: Tree) -> bool:
    keys = {"params", "opt_state", "step", "scores", "history", "data"}
    return isinstance(saved, dict) and keys <= saved.keys()


def _fitted(saved: Tree, fresh: Tree, num_steps: int) -> Tree:
    """`saved`, with the hyperparameters of `fresh`."""
    if not _is_from_fit(saved):
        raise ValueError("cannot resume from a checkpoint that fit did not write")
    if saved["step"] > num_steps:
        raise ValueError(f"the run is at step {saved['step']:,}, past num_steps {num_steps:,}")
    new = {name: fresh[name] for name in ("params", "opt_state")}
    old = shaped_like({name: saved[name] for name in new}, new, "the checkpoint")
    # A parameter may be called "hyper" too, and so then are its moments.
    namesakes = tuple(f"/{name}" for name in tree.named_leaves(new["params"]) if "hyper/" in name)

    def chosen(name: str, new: Any, old: Any) -> Any:
        ours = name.startswith("opt_state/") and not name.startswith("opt_state/model/")
        return new if ours and "/hyper/" in name and not name.endswith(namesakes) else old

    return saved | tree.map_named(chosen, new, old)
