"""From a system's options and step to a `Job` for the training loop."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.precision import compute_dtype
from fnlab.core.tree import Tree
from fnlab.loop.console import say
from fnlab.loop.jobs import Job, Result
from fnlab.loop.sources import Data
from fnlab.step.make_step import Init, Step
from fnlab.train.configs import resumed_config
from fnlab.train.options import TrainOptions, with_absolute_paths
from fnlab.train.precisions import step_precision, stored_precision
from fnlab.train.trace_keys import trace_key

NOT_RECORDED = ("output_dir", "resume", "sweep", "chunk")


def job(
    system: str,
    options: TrainOptions,
    init: Init,
    step: Step,
    params: Tree,
    data: Data,
    described: Mapping[str, Any],
    num_params: int | None = None,
    *,
    evaluate: Callable[[Tree, Tree], Mapping[str, Any]] | None = None,
    finish: Callable[[Result], Mapping[str, Any]] | None = None,
    predict: Callable[[Tree, Tree], object] | None = None,
) -> Job:
    """Make the `Job` that a system's options ask for. `System.job` ends with this call.

    Args:
        system: The system's name.
        options: The training options, with `num_steps` set. The run's config records them.
        init: The first result of `fnlab.make_step`.
        step: The second result of `fnlab.make_step`.
        params: The initial parameters.
        data: A function from the step number to a batch, or an iterable of batches.
        described: More JSON for the run's config: whatever the trained model will need, and a
            `data_digest`. Resuming is refused if any of it has changed.
        num_params: The count to report, if it is not the size of `params`.
        evaluate: `(params, opt_state) -> scores`, with a `val_loss`, called at each validation.
        finish: `(result) -> scores` for the summary, called once after training.
        predict: `(params, batch) -> anything`, whose latency the profiler measures.

    Returns:
        The job. The manual's page "Adding a system" has an example.
    """
    if not options.num_steps:
        raise ValueError("a job needs --num_steps: give the option a default in your system")
    device = find_device(options.device)
    recorded = {n: x for n, x in dataclasses.asdict(options).items() if n not in NOT_RECORDED}
    config = {"system": system, **with_absolute_paths(recorded), **described}
    config["precision"] = step_precision(options.precision, options.device)
    dtype = str(compute_dtype(options.precision, device)).removeprefix("torch.")
    count = num_params or tree.size(params)
    say(f"{system}: {count:,} parameters, {dtype} on {device}, in {options.output_dir}")
    return Job(
        init,
        step,
        params,
        data,
        num_steps=options.num_steps,
        output_dir=options.output_dir,
        resume=options.resume[0] if options.resume else options.resume is not None,
        seed=options.seed,
        device=device,
        evaluate=evaluate,
        return_best=False,  # A trained model reads its weights from the folder.
        rehearse=False,
        finish=finish,
        predict=predict,
        num_params=count,
        log_every=options.log_every,
        eval_every=options.eval_every,
        save_every=options.save_every,
        keep=options.keep,
        tensorboard=options.tensorboard,
        check_health=True,
        score_definitions=options.score_definitions(),
        config=config,
        may_change=_may_change(options, config["precision"]),
        shard=options.shard,
        compile=options.compile,
        cache_key=trace_key(system, {n: x for n, x in config.items() if _is_traced(n, options)}),
    )


def _is_traced(name: str, options: TrainOptions) -> bool:
    """Whether an entry of the config may be a constant in the traced step."""
    return name != "seed" and name not in options.MAY_CHANGE


def _may_change(options: TrainOptions, precision: str) -> tuple[str, ...]:
    """A stored precision of `"auto"` may change too, but only to the one that it stood for."""
    stored = resumed_config(options) or {}
    if stored.get("precision") == "auto" and stored_precision(stored, options.device) == precision:
        return (*options.MAY_CHANGE, "precision")
    return options.MAY_CHANGE
