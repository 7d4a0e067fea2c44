"""A step that runs compiled where that works, and eagerly where it does not."""

import logging
import os
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from fnlab.compile.jit import Jitted, describe
from fnlab.compile.stepper import Stepper
from fnlab.core import tree
from fnlab.core.devices import as_tensor, device_of
from fnlab.core.errors import ImpureError
from fnlab.core.tree import Tree
from fnlab.core.user_code import user_line
from fnlab.distributed import ranks
from fnlab.loop.console import warn
from fnlab.loop.step_check import Expected

# Writes a prepared step into the state, and gives its metrics. It must not be interrupted.
Commit = Callable[[], dict[str, Tensor]]

MAX_FAILED_TRACES = 3  # After so many, batches of yet another shape run eagerly without a try.
# On CUDA: a plain run, the capture of a graph with its first replay, and a replay on new inputs.
CHECKED_STEPS = 3


def needs_checking(device: torch.device) -> bool:
    """Whether the first compiled steps on this device are compared with eager ones."""
    return device.type != "cpu"


def allows_fallback(error: Exception) -> bool:
    """An impure step, an unknown mode and a warning that the user made an error must stop a run."""
    known_mode = os.environ.get("FNLAB_JIT", "on") in ("on", "trace", "off")
    return known_mode and not isinstance(error, ImpureError | Warning)


class Notices:
    """Tells the user why training is slower than it could be, once for each cause."""

    def __init__(self) -> None:
        self.causes: set[str] = set()

    def tell(self, cause: str, message: str) -> None:
        if cause not in self.causes and ranks.index() == 0:
            warn(message)
        self.causes.add(cause)

    def blame(self, error: Exception, consequence: str) -> None:
        line = user_line(error)
        self.tell(line, f"{consequence} The reason is at {line}: {_headline(error)}")


class FallbackStepper:
    """Takes each step in two parts: `prepare` may be slow or fail, but leaves the state alone.

    Args:
        check: On an accelerator, compare the first compiled steps with eager ones.
    """

    def __init__(
        self, step: Jitted, state: tuple[Tree, Tree], notices: Notices, check: bool
    ) -> None:
        self.stepper, self.state, self.notices = Stepper(step, state), state, notices
        self.device = device_of(state)
        self.checks = CHECKED_STEPS if check and needs_checking(self.device) else 0
        self.checks_left: dict[Hashable, int] = {}  # For each kind of batch that runs compiled.
        self.eager_kinds: set[Hashable] = set()
        self.tries_left = MAX_FAILED_TRACES

    def prepare(self, batch: Tree) -> Commit:
        """The compiled step if there can be one, and otherwise the eager step."""
        commit, failure = self.prepare_compiled(batch)
        if commit is None:
            # A mistake in the step is raised here, as it would be in a plain loop.
            commit = self.prepare_eager(batch)
            if failure:
                consequence = "The step cannot be compiled, so it runs eagerly, which is slower."
                self.notices.blame(failure, consequence)
        return commit

    def prepare_eager(self, batch: Tree) -> Commit:
        params, opt_state, metrics = self.stepper.eager(batch)
        metrics = tree.map(lambda x: as_tensor(x, self.device), metrics)  # It may call `.item()`.
        return partial(self.stepper.adopt, (params, opt_state, metrics))

    def prepare_compiled(self, batch: Tree) -> tuple[Commit | None, Exception | None]:
        """The compiled step if there is one, and the error if tracing has just failed."""
        try:
            kind = describe(batch)[1]
        except (
            ValueError,
            RuntimeError,
        ) as error:  # The batch holds an object that `jit` cannot pass.
            return None, error
        if kind not in self.checks_left:
            if kind in self.eager_kinds or not self.tries_left:
                return None, None
            failure = self._compile(batch, kind)
            if kind not in self.checks_left:
                return None, failure
        if self.checks_left[kind]:
            return self._prepare_checked(batch, kind), None
        return partial(self.stepper, batch), None

    def _compile(self, batch: Tree, kind: Hashable) -> Exception | None:
        compiles, failure = False, None
        try:
            with torch.random.fork_rng(devices=[]), _quiet_if_it_fails():
                compiles = self.stepper.compile(batch, kind)
        except Exception as error:
            if not allows_fallback(error):
                raise
            failure = error
        # A compiled step may hold other collectives than the eager one, so all ranks choose alike.
        if not ranks.on_any(not compiles):
            self.checks_left[kind] = self.checks
        else:
            self.eager_kinds.add(kind)
            self.tries_left -= 1
        return failure

    def _prepare_checked(self, batch: Tree, kind: Hashable) -> Commit:
        expected = None
        try:
            with torch.random.fork_rng(devices=[]):
                expected = Expected(self.state, self.stepper.eager(batch, on_copies=True))
        except torch.OutOfMemoryError:  # The compiled step may well fit.
            pass
        if ranks.on_any(expected is None):
            message = "The eager step does not fit in memory, so the compiled one runs unchecked."
            self.notices.tell("memory", message)
            self.checks_left[kind] = 0
            return partial(self.stepper, batch)
        assert expected
        return partial(self._commit_checked, batch, kind, expected)

    def _commit_checked(self, batch: Tree, kind: Hashable, expected: Expected) -> dict[str, Tensor]:
        try:
            metrics = self.stepper(batch)
            problem, overflowed = expected.difference(self.state, metrics)
        except Exception as error:
            problem, overflowed = f"it raised {_headline(error)}", False
        problems, overflows = zip(*ranks.all_gather_object((problem, overflowed)), strict=True)
        if not any(problems):
            self.checks_left[kind] -= not any(overflows)
            return metrics
        self.notices.tell(
            "check",
            f"The compiled step failed its check against the eager step on {self.device}, so "
            f"training goes on eagerly, which is slower: {next(filter(None, problems))}",
        )
        self.checks_left.clear()
        self.stepper.variants.clear()  # Frees a CUDA graph's memory.
        self.tries_left = 0
        return expected.restore(self.state)


@contextmanager
def _quiet_if_it_fails() -> Iterator[None]:
    """Keep the warnings of a failed trace, and torch's log of its error, from the terminal."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings(record=True) as held:
            yield
    finally:
        log.disabled = was_disabled
    for warning in held:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)


def _headline(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
