"""A `Job` describes a training run, and a `Result` is what it ends with."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fnlab.core import random, tree
from fnlab.core.devices import device_of
from fnlab.core.ranges import require_at_least, require_positive
from fnlab.core.tree import Tree
from fnlab.loop.callbacks import Callback, require_callbacks
from fnlab.loop.monitor import Mode, Monitor
from fnlab.loop.sources import Data, steps_per_epoch
from fnlab.step.make_step import Init, Step

State = tuple[Tree, Tree]  # (params, opt_state)


class DivergedError(ValueError):
    """Training has stopped giving finite numbers, or a run has no healthy checkpoint to use."""


@dataclass
class Result:
    """What training ended with.

    Attributes:
        params: The parameters after the last step, on the training device. With a schedule-free
            optimizer, these are its evaluation weights.
        opt_state: The step's state after the last step.
        summary: What `summary.json` holds, such as `step`, `val_loss` and `train_seconds`.
        best_params: The parameters at the validation with the best score, on the training device.
            They are `None` if there has been no such score.
    """

    params: Tree
    opt_state: Tree
    summary: dict[str, Any]
    best_params: Tree = None


@dataclass(frozen=True)
class Job:
    """The arguments of `fit`, held for later use by `sweep`, the profiler or a command.

    Each field has the meaning and the default of the argument of `fit` with the same name.
    `num_epochs` is turned into `num_steps` at once.

    Example:
        >>> import fnlab
        >>> init, step = fnlab.make_step(lambda w, x, key: (w * x, {}), fnlab.optim.sgd(0.1))
        >>> job = Job(init, step, torch.ones(()), lambda i: torch.ones(()), num_steps=100)
        >>> params, opt_state = job.initial_state()
        >>> opt_state["step"]
        tensor(0)
    """

    init: Init
    step: Step
    params: Tree
    data: Data
    _: KW_ONLY
    num_steps: int = 0
    num_epochs: InitVar[float | None] = None
    output_dir: str | os.PathLike[str] | None = None
    resume: bool | str | os.PathLike[str] = False
    seed: int = 0
    device: torch.device | str | None = None
    evaluate: Callable[[Tree, Tree], Mapping[str, Any]] | None = None
    monitor: str = "val_loss"
    mode: Mode | None = None
    return_best: bool = True
    callbacks: Sequence[Callback] = ()
    rehearse: bool = True
    finish: Callable[[Result], Mapping[str, Any]] | None = None
    predict: Callable[[Tree, Tree], object] | None = None
    estimate_validation: Callable[[], float] | None = None
    num_params: int | None = None
    log_every: int = 100
    eval_every: int | None = None
    save_every: int = 500
    keep: int = 3
    tensorboard: bool = False
    check_health: bool = False
    accuracy_score: str | None = None
    score_definitions: Mapping[str, Mapping[str, Any]] | None = None
    config: Mapping[str, Any] | None = None
    may_change: Collection[str] = ()
    shard: bool = False
    compile: bool | None = None
    cache_key: str | None = None

    def __post_init__(self, num_epochs: float | None) -> None:
        if (num_epochs is None) == (not self.num_steps):
            raise ValueError("give either num_steps or num_epochs, and above 0")
        if num_epochs is not None:
            require_positive(num_epochs=num_epochs)
            epoch = steps_per_epoch(self.data)
            object.__setattr__(self, "num_steps", math.ceil(round(num_epochs * epoch, 6)))
            if self.eval_every is None:
                object.__setattr__(self, "eval_every", max(1, round(epoch)))
        require_at_least(
            1,
            num_steps=self.num_steps,
            log_every=self.log_every,
            eval_every=self.eval_every,
            save_every=self.save_every,
            keep=self.keep,
        )
        if not isinstance(self.compile, bool | None):
            raise ValueError(f"compile must be True, False or None, got {self.compile!r}")
        if Monitor.of(self.monitor, self.mode) != Monitor() and self.evaluate is None:
            raise ValueError(f"monitor names a score from `evaluate`, so {self.monitor} needs one")
        require_callbacks(self.callbacks)

    def with_callbacks(self, callbacks: Sequence[Callback]) -> Job:
        """Return this job with more callbacks, which come after its own."""
        require_callbacks(callbacks)
        return replace(self, callbacks=(*self.callbacks, *callbacks))

    def initial_state(self) -> State:
        """Return `(params, opt_state)` at step 0, as copies that the loop may overwrite."""
        device = self.device or device_of(self.params)

        def copy(x: Tensor) -> Tensor:
            return x.detach().to(device, memory_format=torch.contiguous_format, copy=True)

        params = tree.map(copy, self.params)
        return params, tree.map(copy, self.init(params, random.key(self.seed, device)))
