"""A step that is run over and over on one state, at the least cost a call."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from fnlab.compile.jit import Jitted, describe, jit, overwrite
from fnlab.core import knobs, private, tree
from fnlab.core.tree import Tree


def compiled(step: Callable[..., Any], cache_key: str | None = None) -> Jitted:
    """`step(params, opt_state, batch)`, ready for any number of `Stepper`s."""

    def checked(params: Tree, opt_state: Tree, batch: Tree) -> Any:
        new_params, new_state, metrics = step(params, opt_state, batch)
        tree.check_like((new_params, new_state), (params, opt_state), "the step's result")
        return new_params, new_state, metrics

    return jit(checked, donate=(0, 1), cache_key=cache_key)


class Stepper:
    """Updates `state`, which is `(params, opt_state)`, in place. Its tensors must be contiguous,
    and share no memory."""

    def __init__(self, step: Jitted, state: tuple[Tree, Tree]) -> None:
        self.step, self.state, self.tensors = step, state, tree.leaves(state)
        self.variants: dict[Hashable, Any] = {}

    def compile(self, batch: Tree, signature: Hashable) -> bool:
        """Compile for batches that `describe` gives this signature. False if `jit` does not."""
        variant = self.step.variant((*self.state, batch), {})
        if variant is not None:
            self.variants[signature] = variant.runner(), variant.rebuild
        return variant is not None

    def __call__(self, batch: Tree) -> dict[str, Tensor]:
        """Run the step that has been compiled for such a batch, and give its metrics."""
        tensors, signature = describe(batch)
        run, rebuild = self.variants[signature]
        with private.deterministic():
            return rebuild(run(self.tensors + tensors))[-1]

    def eager(self, batch: Tree, on_copies: bool = False) -> tuple[Tree, Tree, Tree]:
        """The step's result, with nothing compiled, which is not yet the state.

        Args:
            on_copies: For a step that will be taken again, in case it writes to its inputs.
        """
        inputs = (*self.state, batch)
        inputs = tree.map_tensors(Tensor.clone, inputs) if on_copies else inputs
        # While knobs are read, a `jit` inside the step calls its function as it is.
        with private.deterministic(), knobs.reading(lambda name, value: value):
            return tree.map_tensors(Tensor.detach, self.step.fn(*inputs))

    def adopt(self, result: tuple[Tree, Tree, Tree]) -> dict[str, Tensor]:
        """Make a result of `eager` the state, and give its metrics."""
        tensors, rebuild = tree.split_tensors(result)
        count = len(self.tensors)
        metrics = [x.clone() for x in tensors[count:]]  # One may be a view of the old state.
        return rebuild(overwrite(self.tensors, tensors[:count]) + metrics)[-1]
