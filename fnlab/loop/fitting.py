"""`fit`, which trains one model, and how it hands back the weights when it is stopped."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch

from fnlab.core.tree import Tree
from fnlab.core.user_code import short_tracebacks
from fnlab.distributed import ranks
from fnlab.loop.callbacks import Callback
from fnlab.loop.console import quiet
from fnlab.loop.jobs import Job, Result
from fnlab.loop.monitor import Mode
from fnlab.loop.runners import SingleRunner
from fnlab.loop.sources import Data
from fnlab.loop.tracker import Tracker
from fnlab.loop.training import train
from fnlab.step.make_step import Init, Step

_WHERE_THE_WEIGHTS_ARE = (
    "The weights are in this exception's `result`. If you did not catch it, as in a notebook, run "
    "`import sys; result = sys.last_exc.result` next."
)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C has stopped training.

    Attributes:
        result: What the call would have returned, as of the last whole step. From `fit` it has
            `params`, `opt_state` and a `summary` with the `step`. From `sweep` it lists the members
            that have begun.
    """

    def __init__(self, progress: str, result: Any = None) -> None:
        super().__init__(progress)
        self.result = result

    def __str__(self) -> str:
        return f"{self.args[0]}. {_WHERE_THE_WEIGHTS_ARE}"


@short_tracebacks()
def fit(
    init: Init,
    step: Step,
    params: Tree,
    data: Data,
    *,
    num_steps: int = 0,
    num_epochs: float | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    resume: bool | str | os.PathLike[str] = False,
    seed: int = 0,
    device: torch.device | str | None = None,
    evaluate: Callable[[Tree, Tree], Mapping[str, Any]] | None = None,
    monitor: str = "val_loss",
    mode: Mode | None = None,
    return_best: bool = True,
    callbacks: Sequence[Callback] = (),
    rehearse: bool = True,
    finish: Callable[[Result], Mapping[str, Any]] | None = None,
    predict: Callable[[Tree, Tree], object] | None = None,
    estimate_validation: Callable[[], float] | None = None,
    num_params: int | None = None,
    log_every: int = 100,
    eval_every: int | None = None,
    save_every: int = 500,
    keep: int = 3,
    tensorboard: bool = False,
    check_health: bool = False,
    accuracy_score: str | None = None,
    score_definitions: Mapping[str, Mapping[str, Any]] | None = None,
    config: Mapping[str, Any] | None = None,
    may_change: Collection[str] = (),
    shard: bool = False,
    compile: bool | None = None,
    cache_key: str | None = None,
) -> Result:
    """Train a copy of the parameters with a step, with logging, checkpoints and resuming.

    A step that cannot be traced runs eagerly. Under `torchrun`, the ranks share each batch, and
    rank 0 writes the folder. If an error stops a run that has begun, for example one in `data` or
    `evaluate`, the exception has the weights so far in its attribute `result`.

    Args:
        init: `init(params, key) -> opt_state`, as from `make_step`.
        step: `step(params, opt_state, batch) -> (params, opt_state, metrics)`, where `metrics` is
            a dict of tensors that includes the scalar `"loss"`.
        params: The initial parameters, a tree of tensors. They are not changed.
        data: A function from the step number to a batch, or an iterable such as a `DataLoader`,
            which is restarted whenever it ends.
        num_steps: The step at which training ends, counted from the start of the run.
        num_epochs: The length in passes over the data, in place of `num_steps`. The data must have
            a length, or come from `fnlab.data.batches`.
        output_dir: The folder for the config, log, checkpoints, loss plot and summary. Without one,
            nothing is written.
        resume: `True` continues from the folder's newest readable checkpoint, and a path from that
            checkpoint. Hyperparameters come from `init`, unless a callback has changed them, and
            everything else comes from the checkpoint.
        seed: Seeds the key that `init` gets, and torch's CPU generator while batches are made.
        device: Where to train. By default, where `params` are.
        evaluate: `evaluate(params, opt_state)` returns a dict of scores, which are numbers or
            arrays.
        monitor: The score from `evaluate` that decides which checkpoint is the best.
        mode: `"min"` or `"max"`: whether the lowest or the highest such score is the best. It is
            needed unless the score's name ends in `loss`.
        return_best: Keep a copy of the best parameters in CPU memory, for `result.best_params`.
        callbacks: `Callback` objects, which may log, change the state or stop the run.
        rehearse: Call `evaluate` once before training, so that a mistake in it shows early.
        finish: `finish(result)` returns more scores for the summary, once training has ended.
        predict: `predict(params, batch)`, whose latency `fnlab.perf.profile` measures for a `Job`.
        estimate_validation: Returns the seconds that one validation will take, which the printed
            estimate of the run's time then includes.
        num_params: The count for the summary, if it is not the number of elements in `params`.
        log_every: Steps between rows of the log.
        eval_every: Steps between calls of `evaluate`. By default 500, or with `num_epochs` one
            epoch.
        save_every: Steps between checkpoints.
        keep: How many of the latest checkpoints are kept, besides the best and the last healthy.
        tensorboard: Also log to the subfolder `tensorboard`.
        check_health: Mark each checkpoint that has diverged or is worse than the start, for
            `Run.load_healthy`. If a run looks wrong, this calls `evaluate` on the checkpoint and on
            the initial state.
        accuracy_score: The name of a score from `evaluate` for which higher is better. A state
            that beats the initial one on it is healthy, even if its `val_loss` has risen.
        score_definitions: For a `Job` in a sweep, the scores that may rank it, in order of
            preference, each with the settings that decide what it measures. Lower is better.
        config: JSON that describes the run. A resume with a different one is refused. Keys that end
            in `digest` identify the data.
        may_change: The keys of `config` that a resume may change.
        shard: With several ranks, each keeps only a part of the parameters and optimizer state.
        compile: Whether to compile the step. By default it is compiled if the run is long enough
            to gain from that, and otherwise its traced operators are replayed.
        cache_key: As for `jit`.

    Returns:
        The trained `params`, the `opt_state`, the `best_params`, and the `summary` that
            `summary.json` holds.

    Raises:
        Interrupted: On Ctrl-C, with the weights so far.
        DivergedError: If 25 steps in a row are not finite.
        DataChangedError: If a resume finds other data than the run started with.
        ValueError: If the folder already holds a run, or the run cannot be resumed as given.

    Example:
        >>> import fnlab
        >>> def loss_fn(params, batch, key):
        ...     return (params["w"] - batch).square(), {}
        >>> init, step = fnlab.make_step(loss_fn, fnlab.optim.sgd(0.25))
        >>> params, data = {"w": torch.zeros(())}, lambda step: torch.tensor(8.0)
        >>> with quiet():
        ...     result = fit(init, step, params, data, num_steps=3)
        >>> result.params, result.summary["step"]
        ({'w': tensor(7.)}, 3)
    """
    job = Job(
        init,
        step,
        params,
        data,
        num_steps=num_steps,
        num_epochs=num_epochs,
        output_dir=output_dir,
        resume=resume,
        seed=seed,
        device=device,
        evaluate=evaluate,
        monitor=monitor,
        mode=mode,
        return_best=return_best,
        callbacks=callbacks,
        rehearse=rehearse,
        finish=finish,
        predict=predict,
        estimate_validation=estimate_validation,
        num_params=num_params,
        log_every=log_every,
        eval_every=eval_every,
        save_every=save_every,
        keep=keep,
        tensorboard=tensorboard,
        check_health=check_health,
        accuracy_score=accuracy_score,
        score_definitions=score_definitions,
        config=config,
        may_change=may_change,
        shard=shard,
        compile=compile,
        cache_key=cache_key,
    )
    return run(job)


def run(job: Job) -> Result:
    """Do what `fit` does, with its arguments taken from a `Job`."""
    with ranks.spread(), quiet() if ranks.index() else nullcontext():
        with torch.random.fork_rng(devices=[]):  # The job's `init` may draw from torch's generator.
            tracker = Tracker(job)
        try:
            train([tracker], lambda states: SingleRunner(job, states[0], tracker.plan, check=True))
        except KeyboardInterrupt as error:
            if tracker.result is None:
                raise
            where = f"training stopped at step {tracker.step:,}"
            raise Interrupted(where, tracker.result) from error
        except Exception as error:
            if tracker.result and tracker.step:
                attach_result(error, tracker.result)
            raise
        if tracker.failure:
            attach_result(tracker.failure, tracker.partial_result())
            raise tracker.failure
        assert tracker.result
        result = tracker.result
        result.summary, best = ranks.broadcast_object(
            (result.summary, tracker.validation.best_params)
        )
        result.best_params = result.best_params if tracker.is_rank_0 else tracker.on_device(best)
        return result


def attach_result(error: Exception, result: object) -> None:
    """Let the caller reach what was trained before an error, which keeps its type and message."""
    with suppress(AttributeError):  # An exception may be immutable.
        if not hasattr(error, "result"):
            error.result = result  # type: ignore[attr-defined]
            error.add_note(_WHERE_THE_WEIGHTS_ARE)
