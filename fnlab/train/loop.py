"""The one training loop."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from fnlab.core import random, tree
from fnlab.core.devices import device_of
from fnlab.core.jit import jit
from fnlab.core.tree import Tree
from fnlab.step.make_step import Init, Step
from fnlab.train.console import duration, progress, say, warn
from fnlab.train.record import DivergedError, Evaluate, Record, Result
from fnlab.train.run import Run
from fnlab.train.signals import deferred_signals
from fnlab.train.sources import Data, Source

MAX_SKIPPED = 25  # In a row. fp16 may skip 16 while its loss scale comes down.
READ_EVERY = 10  # Steps between reads of the metrics.


def fit(
    init: Init,
    step: Step,
    params: Tree,
    data: Data,
    *,
    num_steps: int,
    output_dir: str | os.PathLike[str] | None = None,
    resume: bool | str | os.PathLike[str] = False,
    seed: int = 0,
    evaluate: Evaluate | None = None,
    finish: Callable[[Result], Mapping[str, Any]] | None = None,
    log_every: int = 100,
    eval_every: int = 500,
    save_every: int = 500,
    keep: int = 3,
    tensorboard: bool = False,
    config: Mapping[str, Any] | None = None,
    may_change: Collection[str] = (),
    cache_key: str | None = None,
) -> Result:
    """Compile `step` and train a copy of `params`, on the device where they are.

    Args:
        data: A function from the step number to a batch, or an iterable such as a `DataLoader`.
        output_dir: Takes the config, log, checkpoints, loss plot and summary.
        resume: `True` goes on from the folder's newest good checkpoint, and a path from that one.
        evaluate: `(params, opt_state) -> scores`. The lowest `"val_loss"` is kept as best.
        finish: `(result) -> scores` for the summary, called once training has ended.
        keep: How many of the latest checkpoints stay.
        config: JSON that describes the run. Resuming with another is refused, except for the keys
            in `may_change`.
        cache_key: As for `jit`.
    """
    counts = {"num_steps": num_steps, "log_every": log_every, "eval_every": eval_every}
    for name, value in (counts | {"save_every": save_every, "keep": keep}).items():
        if value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
    if output_dir is None and (resume or tensorboard):
        raise ValueError("resume and tensorboard need an output_dir")
    params, device = tree.map(lambda x: x.detach().clone(), params), device_of(params)
    # The step overwrites its state, which may hold the caller's own tensors.
    opt_state = tree.map(torch.clone, init(params, random.key(seed, device)))
    run = None if output_dir is None else Run(output_dir)
    record = Record(params, opt_state, Source(data, seed, device), run, keep)
    fast = jit(step, donate=(0, 1), cache_key=cache_key)
    del params, opt_state

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if run:
            stack.enter_context(run.writing())
            described = {**(config or {}), "seed": seed, "num_steps": num_steps}
            origin = resume if isinstance(resume, bool) else Path(resume)
            record.open(described, {"num_steps", *may_change}, origin)
        if tensorboard:
            record.open_board()
            stack.callback(record.board.close)
        if record.step < num_steps:
            _train(record, fast, evaluate, num_steps, log_every, eval_every, save_every)
        elif not (run and run.path(num_steps).exists()):
            record.save()
        return record.close(finish)


def _train(
    record: Record,
    fast: Step,
    evaluate: Evaluate | None,
    num_steps: int,
    log_every: int,
    eval_every: int,
    save_every: int,
) -> None:
    def advance(batch: Tree) -> Any:
        record.params, record.opt_state, metrics = fast(record.params, record.opt_state, batch)
        record.step += 1
        return metrics

    # Compiling comes before signals are deferred: it is slow, and there is nothing to save yet.
    say(f"Compiling the step for {device_of(record.params)}.")
    if evaluate:
        evaluate(record.params, record.opt_state)
    pending = [advance(record.source(record.step))]
    timed_from: tuple[int, float] | None = (record.step, time.perf_counter())

    with deferred_signals() as received, progress(num_steps) as show:
        while True:
            step = record.step
            evaluates = evaluate if step % eval_every == 0 or step == num_steps else None
            logs = evaluates or step % log_every == 0 or step == num_steps
            saves = step % save_every == 0 or step == num_steps
            if logs or saves or step % READ_EVERY == 0:
                record.history.add(pending)
                pending = []
                if timed_from and (elapsed := time.perf_counter() - timed_from[1]) > 1:
                    left = elapsed / max(1, step - timed_from[0]) * (num_steps - step)
                    say(f"{num_steps:,} steps, with about {duration(left)} to go.")
                    timed_from = None
                show(step, record.log(evaluates) if logs else None)
                _stop_if_diverged(record, step == num_steps)
                if saves:
                    record.save()
            if step == num_steps:
                return
            if received:
                break
            try:
                batch = record.source(step)
            except Exception:
                if received:  # Ctrl-C has ended a DataLoader's workers too.
                    break
                raise
            pending.append(advance(batch))
        record.history.add(pending)
        record.save()
        if record.run:
            warn(f"Stopped and saved at step {step:,}. Resume to go on.")


def _stop_if_diverged(record: Record, last: bool) -> None:
    streak = record.history.state["streak"]
    if streak >= MAX_SKIPPED or (last and streak > record.step / 2):
        record.save()
        path = record.last_checkpoint()
        raise DivergedError(
            f"the {streak} steps up to step {record.step:,} were not finite: check the data, or "
            "start a new run at a lower learning rate"
            + (
                f". The state before them is in {path}, beside the earlier checkpoints"
                if path
                else ""
            )
        )
