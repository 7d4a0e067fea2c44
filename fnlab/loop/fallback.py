"""A step that runs compiled where that works, and eagerly where it does not."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from fnlab.compile.costs import Extent
from fnlab.compile.jit import Jitted
from fnlab.compile.stepper import Stepper
from fnlab.core import tree
from fnlab.core.devices import as_tensor, device_of
from fnlab.core.errors import ImpureError
from fnlab.core.tree import Tree
from fnlab.core.user_code import user_line
from fnlab.distributed import ranks
from fnlab.loop.compile_plan import CompilePlan
from fnlab.loop.console import warn
from fnlab.loop.step_check import Expected

# Applies a prepared step to the state, and returns its metrics. It must not be interrupted.
Commit = Callable[[], dict[str, Tensor]]

MAX_FAILED_TRACES = 3  # After this many, a new shape of batch runs eagerly without being traced.
# On CUDA, the three are a plain run, a graph's capture and first replay, and a later replay.
CHECKED_STEPS = 3
_CHANGING_BATCHES = (
    "The batches keep changing in shape or in their Python values, so most steps run eagerly, "
    "which is slower. Pad to a few shapes, and pass changing numbers as tensors."
)


def needs_checking(device: torch.device) -> bool:
    """Whether the first compiled steps on this device are compared with eager ones."""
    return device.type != "cpu"


def allows_fallback(error: Exception) -> bool:
    """Whether training may go on eagerly: not if the step is impure, or a warning is an error."""
    return not isinstance(error, ImpureError | Warning)


class Notices:
    """Tells the user why training is slower than it could be, once for each cause."""

    def __init__(self) -> None:
        self.causes: set[str] = set()

    def tell(self, cause: str, message: str) -> None:
        """Show the message, unless one with this cause has been shown."""
        if cause not in self.causes and ranks.index() == 0:
            warn(message)
        self.causes.add(cause)

    def explain(self, error: Exception, consequence: str) -> None:
        """Say what follows from an error, and which line of the user's code raised it."""
        line = user_line(error)
        self.tell(line, f"{consequence} The reason is at {line}: {_first_line(error)}")


class FallbackStepper:
    """Takes each step in two parts: `prepare` may be slow or fail, but leaves the state alone.

    Args:
        step: The step, wrapped in `jit`.
        state: `(params, opt_state)`, which each step overwrites.
        plan: Says how much to compile for each shape of batch.
        notices: The messages that have been shown.
        check: On an accelerator, compare the first compiled steps with eager ones.
    """

    def __init__(
        self,
        step: Jitted,
        state: tuple[Tree, Tree],
        plan: CompilePlan,
        notices: Notices,
        check: bool,
    ) -> None:
        self.stepper, self.state, self.notices = Stepper(step, state), state, notices
        self.plan, self.device = plan, device_of(state)
        self.checks = CHECKED_STEPS if check and needs_checking(self.device) else 0
        # A batch's kind is its signature for `jit`. Each kind that runs compiled is a key here.
        self.checks_left: dict[Hashable, int] = {}
        self.eager_kinds: set[Hashable] = set()
        self.tries_left = MAX_FAILED_TRACES

    def prepare(self, batch: Tree) -> Commit:
        """Prepare the compiled step if there can be one, and otherwise the eager step."""
        commit, failure = self.prepare_compiled(batch)
        if commit is None:
            # A mistake in the step is raised here, as it would be in a plain loop.
            commit = self.prepare_eager(batch)
            if failure:
                consequence = "The step cannot be compiled, so it runs eagerly, which is slower."
                self.notices.explain(failure, consequence)
        return commit

    def prepare_eager(self, batch: Tree) -> Commit:
        """Compute the step eagerly now. The commit copies its result into the state."""
        params, opt_state, metrics = self.stepper.eager(batch)
        # An eager step may report Python numbers, from `.item()`.
        metrics = tree.map(lambda x: as_tensor(x, self.device), metrics)

        def commit() -> dict[str, Tensor]:
            self.plan.count_eager_step(batch)
            return self.stepper.adopt((params, opt_state, metrics))

        return commit

    def prepare_compiled(self, batch: Tree) -> tuple[Commit | None, Exception | None]:
        """Return the compiled step or `None`, and the error if tracing has just failed."""
        try:
            tensors, kind = self.stepper.describe(batch)
        except (ValueError, RuntimeError) as error:
            # The batch holds an object that `jit` cannot take as an argument.
            return None, error
        if kind not in self.checks_left:
            if kind in self.eager_kinds or not self.tries_left:
                return None, None
            if (extent := self.plan.extent_for(batch)) is None:
                if self.plan.has_too_many_shapes():
                    self.notices.tell("changing batches", _CHANGING_BATCHES)
                return None, None
            kind, failure = self._compile(batch, extent)
            if kind not in self.checks_left:
                return None, failure
        if self.checks_left[kind]:
            return self._prepare_checked(batch, kind), None
        return partial(self.stepper, batch, (tensors, kind)), None

    def _compile(self, batch: Tree, extent: Extent | float) -> tuple[Hashable, Exception | None]:
        """Return the batch's kind, which the trace may have changed, and the error if any."""
        compiled, failure = None, None
        try:
            with torch.random.fork_rng(devices=[]), _quiet_if_it_fails():
                compiled = self.stepper.compile(batch, extent)
        except Exception as error:
            if not allows_fallback(error):
                raise
            failure = error
        kind = self.stepper.describe(batch)[1]
        # The compiled and eager steps may run different collectives, so all ranks must agree.
        if not ranks.on_any(not compiled) and compiled:
            self.plan.record(batch, compiled, self.stepper.reads_strings)
            self.checks_left[kind] = self.checks
        else:
            self.eager_kinds.add(kind)
            self.tries_left -= 1
        return kind, failure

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
            problem, overflowed = f"it raised {_first_line(error)}", False
        problems, overflows = zip(*ranks.all_gather_object((problem, overflowed)), strict=True)
        if not any(problems):
            if not any(overflows):  # A step that overflowed in fp16 was not fully compared.
                self.checks_left[kind] -= 1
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
    """Hide the warnings of a trace if it fails."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)


def _first_line(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
