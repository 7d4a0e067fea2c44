"""Running a training step over and over on one state, with the least overhead for each call."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from torch import Tensor

from fnlab.compile import strings, writes
from fnlab.compile.aliasing import storage_address
from fnlab.compile.costs import Extent
from fnlab.compile.cuda_graphs import Run
from fnlab.compile.failures import raise_explained
from fnlab.compile.jit import Jitted, jit
from fnlab.compile.signature import describe
from fnlab.compile.variant import Variant
from fnlab.core import knobs, private, tree
from fnlab.core.tree import Tree
from fnlab.distributed import ranks

type StepResult = tuple[Tree, Tree, Tree]  # The new parameters, optimizer state and metrics.


def compiled(step: Callable[..., StepResult], cache_key: str | None = None) -> Jitted:
    """Wrap `step(params, opt_state, batch)` in a `jit` that any number of `Stepper`s can share."""

    def checked(params: Tree, opt_state: Tree, batch: Tree) -> StepResult:
        new_params, new_state, metrics = step(params, opt_state, strings.as_unreadable(batch))
        tree.check_like((new_params, new_state), (params, opt_state), "the step's result")
        return new_params, new_state, metrics

    return jit(checked, donate=(0, 1), cache_key=cache_key)


class Stepper:
    """Updates one training state in place, without examining it again on each call as `jit` does.

    Args:
        step: A step from `compiled`.
        state: `(params, opt_state)`. Its tensors must be contiguous, and share no memory.
    """

    def __init__(self, step: Jitted, state: tuple[Tree, Tree]) -> None:
        self.step, self.state = step, state
        self.tensors = tree.leaves(state)
        self.variants: dict[Hashable, tuple[Variant, Run]] = {}  # By the batch's signature.
        self.hides_strings = False  # Whether batches have strings, which the step does not read.
        self.reads_strings = False

    def describe(self, batch: Tree) -> tuple[list[Tensor], Hashable]:
        """Return a batch's tensors and its signature. Only strings that the step reads count."""
        return describe(strings.hide(batch) if self.hides_strings else batch)

    def compile(self, batch: Tree, extent: Extent | float = "everything") -> Extent | None:
        """Compile the step for batches like this one.

        Args:
            batch: The batch.
            extent: How much to compile, or the number of calls from which to decide that.

        Returns:
            How much was compiled, or `None` if such batches run eagerly.
        """
        variant = None
        if strings.are_in(batch) and not self.reads_strings:
            # If the error has another cause, the next trace raises it again.
            with suppress(Exception, strings.StringWasRead):
                variant = self.step.variant((*self.state, strings.hide(batch)), {}, extent=extent)
            self.hides_strings, self.reads_strings = variant is not None, variant is None
        variant = variant or self.step.variant((*self.state, batch), {}, extent=extent)
        if variant is None:
            return None
        self.variants[self.describe(batch)[1]] = variant, variant.runner()
        return variant.program.extent

    def __call__(
        self, batch: Tree, described: tuple[list[Tensor], Hashable] | None = None
    ) -> dict[str, Tensor]:
        """Run the step that has been compiled for such a batch, and return its metrics.

        If a value that the step closes over has changed, the step is compiled again first. A
        caller that has the batch's `describe` may pass it on.
        """
        tensors, signature = described or self.describe(batch)
        variant, run = self.variants[signature]
        # All ranks must take the same path, because it decides which collectives they run.
        if ranks.on_any(variant.changed_value() is not None):
            if ranks.on_any(not self.compile(batch, variant.program.extent)):
                return self.adopt(self.eager(batch))
            variant, run = self.variants[self.describe(batch)[1]]
        try:
            with private.deterministic():
                return variant.rebuild(run(self.tensors + tensors))[-1]
        except Exception as error:
            raise_explained(error, variant, lambda: self.eager(batch))

    def eager(self, batch: Tree, on_copies: bool = False) -> StepResult:
        """Run the step with nothing compiled. Its result becomes the state only through `adopt`.

        Args:
            batch: The step's batch.
            on_copies: Pass copies of the state and the batch, in case the step writes to them.
        """
        inputs = (*self.state, batch)
        if on_copies:
            inputs = tree.map_tensors(Tensor.clone, inputs)
        # While knobs are read, a `jit` inside the step also runs eagerly.
        with private.deterministic(), knobs.reading(lambda name, value: value):
            return tree.map_tensors(Tensor.detach, self.step.fn(*inputs))

    def adopt(self, result: StepResult) -> dict[str, Tensor]:
        """Copy a result of `eager` into the state, and return its metrics."""
        tensors, rebuild = tree.split_tensors(result)
        count = len(self.tensors)
        metrics = [x.clone() for x in tensors[count:]]  # A metric may be a view of the old state.
        return rebuild(_overwrite(self.tensors, tensors[:count]) + metrics)[-1]


def _overwrite(state: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """Copy each output into the first unused tensor of `state` with its shape and dtype."""
    positions = writes.match_donations(state, outputs, range(len(state)))
    targets = [None if position is None else state[position] for position in positions]
    # An output may be a view of a tensor that is about to be overwritten.
    overwritten = set(map(storage_address, state))
    values = [
        x.clone() if x is not target and storage_address(x) in overwritten else x
        for x, target in zip(outputs, targets, strict=True)
    ]
    return [
        x if target is None or x is target else target.copy_(x)
        for x, target in zip(values, targets, strict=True)
    ]
