"""Starting a run's folder, or finding where it goes on from."""

from pathlib import Path
from typing import Any

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.train import checkpoint
from fnlab.train.checkpoint_tree import shaped_like
from fnlab.train.console import say, warn
from fnlab.train.jobs import Job
from fnlab.train.run import CONFIG, SUMMARY, Row, Run


def open_folder(run: Run, job: Job, fresh: Tree) -> tuple[Tree | None, Row]:
    """The checkpoint to go on from, in the form of `fresh`, and the best step so far.

    Every check comes before the first write.
    """
    config, saved = {**(job.config or {}), "seed": job.seed, "num_steps": job.num_steps}, None
    resume = job.resume if isinstance(job.resume, bool) else Path(job.resume)
    if run.was_restarted() and (run.checkpoints() or not resume):
        resume = True
    origin = Run(resume.absolute().parent.parent) if isinstance(resume, Path) else run
    if not resume or origin.folder.resolve() != run.folder.resolve():
        run.require_new()
    if resume and origin.exists():
        origin.require_same(config, {"num_steps", *job.may_change})
    if isinstance(resume, Path) or (resume and run.checkpoints()):
        saved = checkpoint.load(resume) if isinstance(resume, Path) else run.load()
        saved = _fitted(saved, fresh, job.num_steps)
        planned = origin.config()["num_steps"] if origin.exists() else job.num_steps
        say(f"Resuming from step {saved['step']:,}.")
        if planned != job.num_steps:
            verb = "stretches" if planned < job.num_steps else "shrinks"
            say(f"The schedule {verb} from {planned:,} to {job.num_steps:,} steps.")
    elif resume:
        say(f"{run.folder} has no checkpoint yet, so training starts from step 0.")
    run.note_launch()
    run.write(CONFIG, config)
    best, step = _best(run), saved["step"] if saved else 0
    best_is_later = best.get("best_step", 0) > step
    run.rewind(step, best_is_later)
    if step < job.num_steps:
        (run.folder / SUMMARY).unlink(missing_ok=True)
    return saved, {} if best_is_later else best


def _best(run: Run) -> Row:
    try:
        saved = checkpoint.load(run.best) if run.best.exists() else None
    except checkpoint.CheckpointError as error:
        warn(f"{error}; the next validation replaces it")
        return {}
    return (
        {"best_step": saved["step"], "best_val_loss": saved["scores"]["val_loss"]} if saved else {}
    )


def _fitted(saved: Tree, fresh: Tree, num_steps: int) -> Tree:
    """`saved`, with the hyperparameters of `fresh`."""
    if not isinstance(saved, dict) or saved.keys() != fresh.keys():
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
