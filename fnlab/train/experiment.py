"""From the options that every trainer takes to a device, an optimizer and a call of `fit`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnlab import optim
from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.extras import require
from fnlab.core.files import to_json
from fnlab.core.precision import compute_dtype
from fnlab.core.tree import Tree
from fnlab.distributed import ranks
from fnlab.loop import grid
from fnlab.loop.console import duration, figures, quiet, say
from fnlab.loop.fitting import run
from fnlab.loop.jobs import Job
from fnlab.loop.run import SUMMARY, Row, Run
from fnlab.loop.sources import Data
from fnlab.step.make_step import Init, Step
from fnlab.train.options import MAY_CHANGE, TrainOptions
from fnlab.train.precisions import step_precision, stored_precision
from fnlab.train.trace_keys import trace_key


def start(options: TrainOptions) -> torch.device:
    """Set the threads, seed the weights that are about to be made, and find the device."""
    if options.tensorboard:
        require("tensorboard")
    if options.num_threads:
        torch.set_num_threads(options.num_threads)
    torch.manual_seed(options.seed)
    return find_device(options.device)


def schedule(options: TrainOptions, gain: float = 1.0) -> optim.Schedule:
    """The options' schedule, times `gain`."""
    assert options.num_steps
    shape = (gain * options.lr, options.warmup_steps, options.num_steps)
    if options.schedule == "cosine":
        return optim.warmup_cosine(*shape, gain * options.min_lr)
    decay_steps = round(options.decay_share * options.num_steps)
    return optim.warmup_constant_decay(*shape, decay_steps, gain * options.min_lr)


def optimizer(
    options: TrainOptions,
    is_hidden: Callable[[str, Tensor], bool],
    rest: optim.Transform | None = None,
) -> optim.Transform:
    """Clipping, then the chosen optimizer for the matrices that `is_hidden` picks, and AdamW or
    `rest` for the other parameters."""
    decay = options.weight_decay
    adamw = optim.adamw(
        schedule(options), *options.betas, weight_decay=decay, mask=lambda _, p: p.ndim > 1
    )
    muon = optim.muon(schedule(options, options.muon_gain), weight_decay=decay, **_muon(options))
    # A step logs the first rate in its state, so the group at --lr itself sorts first.
    rules = {"base": rest or adamw, "hidden": muon if options.optimizer == "muon" else adamw}
    groups = optim.partition(rules, lambda name, p: "hidden" if is_hidden(name, p) else "base")
    return optim.chain(optim.clip_by_global_norm(options.grad_clip or float("inf")), groups)


def _muon(options: TrainOptions) -> dict[str, Any]:
    return {"momentum": options.muon_momentum, "quick": find_device(options.device).type == "cpu"}


def job(
    system: str,
    options: TrainOptions,
    init: Init,
    step: Step,
    params: Tree,
    data: Data,
    described: Mapping[str, Any],
    num_params: int | None = None,
    **hooks: Any,
) -> Job:
    """The job that the options ask for. `described` has the model and the data's digest."""
    assert options.num_steps
    device = find_device(options.device)
    config = {"system": system, **dataclasses.asdict(options), **described}
    del config["output_dir"], config["resume"], config["sweep"], config["chunk"]
    config["precision"] = step_precision(options.precision, options.device)
    for name in ("data", "val_data"):
        if config[name] and Path(config[name]).exists():
            config[name] = os.path.abspath(config[name])  # noqa: PTH100  (Links stay as typed.)
    dtype = str(compute_dtype(options.precision, device)).removeprefix("torch.")
    count = num_params or tree.size(params)
    say(f"{system}: {count:,} parameters, {dtype} on {device}, in {options.output_dir}")
    return Job(
        init,
        step,
        params,
        data,
        **options.given("num_steps", "output_dir", "seed", "keep", "tensorboard", "shard"),
        **options.given("log_every", "eval_every", "save_every"),
        resume=options.resume[0] if options.resume else options.resume is not None,
        device=device,
        rehearse=False,
        check_health=True,
        score_definitions=options.score_definitions(),
        num_params=count,
        config=config,
        may_change=_may_change(options, config["precision"]),
        cache_key=trace_key(options, config),
        **hooks,
    )


def _may_change(options: TrainOptions, precision: str) -> tuple[str, ...]:
    """A stored precision of `"auto"` may change, but only to the one that it stood for."""
    origin = Run(options.origin) if options.origin else None
    stored = origin.config() if origin and origin.exists() else {}
    if stored.get("precision") == "auto" and stored_precision(stored, options.device) == precision:
        return (*MAY_CHANGE, "precision")
    return MAY_CHANGE


def run_experiment(train: Callable[[Any], Job], options: TrainOptions) -> None:
    """Make the job, run it, and show its summary."""
    with ranks.spread(), quiet() if ranks.index() else nullcontext():
        summary = dict(run(train(options)).summary)
        trained, compiled = (duration(summary.pop(f"{x}_seconds")) for x in ("train", "compile"))
        say(f"Trained for {trained}, and compiled for {compiled}.")
        say(f"Results are in {options.output_dir}.")
        say("\n".join(figures({name: x}) for name, x in summary.items() if x is not None))


def stored_config(folder: Path, system: str) -> Row:
    """The config of a run of this system."""
    config = Run(folder).config()
    if "sweep" in config:
        ranked = Run(folder).summary()["members"] if (folder / SUMMARY).exists() else []
        first = ranked[0]["name"] if ranked else next(iter(grid.members(config["sweep"])))
        raise ValueError(f"{folder} is a sweep: name one of its members, such as {folder / first}")
    if config.get("system") != system:
        raise ValueError(f"{folder} is a run of {config.get('system', 'fit')}, not of {system}")
    return config


def require_same_data(config: Mapping[str, Any], described: Mapping[str, Any]) -> None:
    """Refuse to pass off a split of other data as the run's own."""
    if any(config[name] != value for name, value in described.items()):
        raise ValueError("the data has changed since training: name what to score with --data")


def best_params(folder: Path | None, device: str) -> Tree:
    """The parameters of a run's best healthy checkpoint."""
    assert folder is not None
    return tree.to(Run(folder).load_healthy(best=True)["params"], find_device(device))


def report(scores: Mapping[str, Any]) -> None:
    """Scores as JSON on standard output."""
    say(to_json(scores, indent=2).rstrip())
