"""Callbacks that act when a score has stopped improving."""

from dataclasses import KW_ONLY, dataclass

from fnlab.core.ranges import require_at_least, require_fraction, require_positive
from fnlab.loop.callbacks import Callback, Event
from fnlab.loop.jobs import State
from fnlab.loop.monitor import Mode, Monitor
from fnlab.optim.hyperparameters import get_hyper, set_hyper


@dataclass(frozen=True)
class _Plateau(Callback):
    patience: int = 3
    _: KW_ONLY
    monitor: str | None = None
    mode: Mode | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.patience, str):  # Keras and Lightning take the score's name first.
            raise ValueError(f"the first argument is patience: write monitor={self.patience!r}")
        require_at_least(1, patience=self.patience)
        require_at_least(0, min_delta=self.min_delta)

    def on_start(self, event: Event) -> None:
        if event.job.evaluate is None:
            raise ValueError(f"{type(self).__name__} acts at validations, so it needs `evaluate`")
        self._monitor(event)

    def _monitor(self, event: Event) -> Monitor:
        job = event.job
        name = self.monitor or job.monitor
        return Monitor.of(name, self.mode or (job.mode if name == job.monitor else None))

    def _has_stalled(self, event: Event) -> bool:
        """Count this validation, and say whether `patience` in a row have brought no gain."""
        monitor, memory = self._monitor(event), event.memory
        score, watched = monitor.read(event.metrics), [monitor.name, monitor.mode]
        if memory.get("watched") != watched:  # A resumed run may be given another score to watch.
            memory.update(watched=watched, best=None, waited=0)
        if monitor.improves(score, memory["best"], self.min_delta):
            memory.update(best=score, waited=0)
        else:
            memory["waited"] += 1
        return bool(memory["waited"] >= self.patience)


@dataclass(frozen=True)
class EarlyStopping(_Plateau):
    """End a run when a score has stopped improving.

    `result.best_params` has the best weights by the run's `monitor`. So to stop on a score and also
    keep the weights that were best on it, give `monitor` and `mode` to `fit`.

    Args:
        patience: Stop at this many validations in a row without an improvement.
        monitor: The score, from `evaluate` or the step. By default, the run's `monitor`.
        mode: `"min"` or `"max"`, as for `fit`.
        min_delta: A score must beat the best one by more than this to count as an improvement.

    Example:
        >>> callbacks = [EarlyStopping(patience=5, monitor="accuracy", mode="max")]
    """

    def on_validation(self, event: Event) -> None:
        if self._has_stalled(event):
            name, waited = self._monitor(event).name, event.memory["waited"]
            event.stop(f"{name} has not improved in {waited} validation{'s' * (waited > 1)}")


@dataclass(frozen=True)
class ReduceLROnPlateau(_Plateau):
    """Lower every learning rate of the optimizer when a score has stopped improving.

    A schedule keeps its shape, and is scaled as a whole. `patience` counts as in Keras, so torch's
    scheduler of this name acts at the same validation if its `patience` is one less.

    Args:
        patience: Lower the rates at this many validations in a row without an improvement, and
            then count again.
        factor: What the rates are multiplied by.
        min_lr: The rate that `optim.get_hyper` reads is not lowered to less than this. The other
            rules keep their ratios to it.
        monitor: The score, from `evaluate` or the step. By default, the run's `monitor`.
        mode: `"min"` or `"max"`, as for `fit`.
        min_delta: A score must beat the best one by more than this to count as an improvement.

    Example:
        >>> callbacks = [ReduceLROnPlateau(patience=2, factor=0.5), EarlyStopping(patience=5)]
    """

    _: KW_ONLY
    factor: float = 0.1
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(factor=self.factor)
        require_fraction(factor=self.factor)
        require_at_least(0, min_lr=self.min_lr)

    def on_start(self, event: Event) -> None:
        super().on_start(event)
        self._lowered(event)  # Raises now if the optimizer has no rate that can be lowered.

    def on_validation(self, event: Event) -> State | None:
        if not self._has_stalled(event):
            return None
        event.memory["waited"] = 0
        return self._lowered(event)

    def _lowered(self, event: Event) -> State:
        params, opt_state = event.state()
        factor = self.factor
        if self.min_lr:
            rate = float(get_hyper(opt_state, "lr"))
            factor = max(factor, self.min_lr / rate) if rate > self.min_lr else 1
        return params, set_hyper(opt_state, lr=lambda lr: factor * lr)
