"""A `Callback` is the user's code inside the training loop, and an `Event` is what it is given."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fnlab.core import tree
from fnlab.core.tree import Tree
lazy from fnlab.loop.jobs import Job, State

HOOKS = ("on_start", "on_log", "on_validation", "on_end")


class Event:
    """A moment in a run, as one callback sees it. The loop makes these.

    Attributes:
        step: The number of steps taken so far.
        metrics: The row that has just been logged, or in `on_end` the summary so far. It is empty
            in `on_start`.
        name: The member's name in a sweep, and otherwise `""`.
        job: The run's `Job`, with its `num_steps`, `output_dir`, `config` and so on.
        stop_reason: What was passed to `stop`, or `None` if it has not been called.
    """

    def __init__(
        self,
        job: Job,
        name: str,
        step: int,
        metrics: Mapping[str, Any],
        memory: dict[str, Any],
        state: State,
    ) -> None:
        self.job, self.name, self.step = job, name, step
        self.metrics, self._memory = dict(metrics), memory
        self.stop_reason: str | None = None
        self._state, self._copies = state, dict[int, Tree]()

    @property
    def memory(self) -> dict[str, Any]:
        """A dict that belongs to this callback in this run.

        It starts empty and is saved in each checkpoint. It may hold whatever `fnlab.save` takes.
        """
        return self._memory

    @memory.setter
    def memory(self, values: Mapping[str, Any]) -> None:
        values = dict(values)  # They may be the memory itself, as in `event.memory |= more`.
        self._memory.clear()
        self._memory.update(values)

    @property
    def params(self) -> Tree:
        """A copy of the parameters, which is made on first use. Later steps do not change it.

        With a schedule-free optimizer, these are its evaluation weights.
        """
        return self._copy(0)

    @property
    def opt_state(self) -> Tree:
        """A copy of the step's state, which is made on first use. Later steps do not change it."""
        return self._copy(1)

    @property
    def scalars(self) -> dict[str, float]:
        """Those of `metrics` that are single numbers, without `step`, as most loggers want them."""
        numbers = {name: x for name, x in self.metrics.items() if isinstance(x, int | float)}
        return {name: x for name, x in numbers.items() if name != "step"}

    def stop(self, reason: str = "") -> None:
        """End the run at this step, with a checkpoint and a summary.

        Args:
            reason: What to print, and to record in the summary under `stopped`.
        """
        self.stop_reason = reason

    def state(self) -> State:
        """Return `(params, opt_state)`, with any changes made to the copies. It copies nothing."""
        return self._copies.get(0, self._state[0]), self._copies.get(1, self._state[1])

    def _copy(self, part: int) -> Tree:
        if part not in self._copies:
            self._copies[part] = tree.map_tensors(torch.clone, self._state[part])
        return self._copies[part]


class Callback:
    """Code that a run calls between its steps. A subclass defines the methods that it needs.

    Each method gets an `Event`. To change the training state, it returns `(params, opt_state)` with
    the same shapes and dtypes. To end the run, it calls `event.stop()`. Keep settings on `self`,
    and whatever changes during a run in `event.memory`. The run then resumes exactly, and one
    callback can serve many runs. With several ranks, callbacks are called on rank 0 alone.

    Example:
        >>> import fnlab
        >>> from fnlab.loop.console import quiet
        >>> class GoodEnough(Callback):
        ...     def on_log(self, event):
        ...         if event.metrics["loss"] < 0.1:
        ...             event.stop()
        >>> init, step = fnlab.make_step(lambda w, x, key: (w * w, {}), fnlab.optim.sgd(0.25))
        >>> options = dict(num_steps=100, log_every=1, callbacks=[GoodEnough()])
        >>> with quiet():
        ...     result = fnlab.fit(init, step, torch.ones(()), lambda i: (), **options)
        >>> result.summary["step"]
        3
    """

    def __init_subclass__(cls) -> None:
        """Refuse the methods of other libraries' callbacks, which would never be called."""
        for name, value in vars(cls).items():
            if name.startswith("on_") and name not in HOOKS and callable(value):
                raise ValueError(
                    f"{cls.__name__}.{name} would never be called: there are {', '.join(HOOKS)}"
                )
        if "state_dict" in vars(cls):
            raise ValueError(
                f"{cls.__name__}.state_dict would never be called: keep the state in event.memory"
            )

    def on_start(self, event: Event) -> None:
        """Called when a run starts, and each time it resumes. It cannot change or stop the run."""

    def on_log(self, event: Event) -> State | None:
        """Called after each row of the log, which includes each validation."""

    def on_validation(self, event: Event) -> State | None:
        """Called after each validation, and after `on_log`. The scores are in `event.metrics`."""

    def on_end(self, event: Event) -> State | None:
        """Called when the run has reached its end or a callback has stopped it, before `finish`."""


def require_callbacks(callbacks: object) -> None:
    """Refuse anything but a list of callbacks, such as a class or a plain function."""
    if not (isinstance(callbacks, Sequence) and all(isinstance(x, Callback) for x in callbacks)):
        raise ValueError(f"callbacks must be a list of fnlab.Callback objects, got {callbacks!r}")
