"""What one run is made of."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from fnlab.core import random, tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.loop.sources import Data
from fnlab.step.make_step import Init, Step


class DivergedError(ValueError):
    """Training has stopped giving finite numbers."""


@dataclass
class Result:
    """Where training ended. `summary` is what `summary.json` holds."""

    params: Tree
    opt_state: Tree
    summary: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """The arguments of `fit`, to be run later, as a member of a sweep is.

    Args:
        data: A function from the step number to a batch, or an iterable such as a `DataLoader`.
        output_dir: Takes the config, log, checkpoints, loss plot and summary.
        resume: `True` goes on from the folder's newest good checkpoint, and a path from that one.
        device: By default, where `params` are.
        evaluate: `(params, opt_state) -> scores`. The lowest `"val_loss"` is kept as best.
        rehearse: Call `evaluate` once before training, so that a mistake in it shows early.
        finish: `(result) -> scores` for the summary, called once training has ended.
        predict: `(params, batch) -> anything`, whose latency `fnlab.perf.profile` measures.
        num_params: For the summary, where it is not the size of `params`.
        keep: How many of the latest checkpoints stay.
        check_health: Mark each checkpoint that has diverged or is worse than the start, for
            `Run.load_healthy`. In doubt, `evaluate` is called on it and on the initial state.
        score_definitions: The scores that may rank a sweep, lowest first and in order of
            preference, each with the settings that decide what it measures.
        config: JSON that describes the run. Resuming with another is refused, except for the keys
            in `may_change`.
        shard: With several ranks, each keeps only a part of the parameters and optimizer state.
        cache_key: As for `jit`.
    """

    init: Init
    step: Step
    params: Tree
    data: Data
    _: KW_ONLY
    num_steps: int
    output_dir: str | os.PathLike[str] | None = None
    resume: bool | str | os.PathLike[str] = False
    seed: int = 0
    device: torch.device | str | None = None
    evaluate: Callable[[Tree, Tree], Mapping[str, Any]] | None = None
    rehearse: bool = True
    finish: Callable[[Result], Mapping[str, Any]] | None = None
    predict: Callable[[Tree, Tree], object] | None = None
    num_params: int | None = None
    log_every: int = 100
    eval_every: int = 500
    save_every: int = 500
    keep: int = 3
    tensorboard: bool = False
    check_health: bool = False
    score_definitions: Mapping[str, Mapping[str, Any]] | None = None
    config: Mapping[str, Any] | None = None
    may_change: Collection[str] = ()
    shard: bool = False
    cache_key: str | None = None

    def __post_init__(self) -> None:
        for name in ("num_steps", "log_every", "eval_every", "save_every", "keep"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")

    def initial_state(self) -> tuple[Tree, Tree]:
        """Copies, since the loop overwrites its state, which may hold the caller's own tensors."""
        device = self.device or device_of(self.params)

        def copy(x: Tensor) -> Tensor:
            return x.detach().to(device, memory_format=torch.contiguous_format, copy=True)

        params = tree.map(copy, self.params)
        return params, tree.map(copy, self.init(params, random.key(self.seed, device)))
