"""A step that is run over and over on one state, at the least cost a call."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from fnlab.core import private, tree
from fnlab.core.jit import Jitted, describe, jit, overwrite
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

    def __call__(self, batch: Tree) -> dict[str, Tensor]:
        tensors, signature = describe(batch)
        if signature not in self.variants:
            variant = self.step.variant((*self.state, batch), {})
            self.variants[signature] = variant and (variant.runner(), variant.rebuild)
        with private.deterministic():
            if self.variants[signature]:
                run, rebuild = self.variants[signature]
                return rebuild(run(self.tensors + tensors))[-1]
            results, rebuild = tree.split_tensors(self.step.fn(*self.state, batch))
            return rebuild(overwrite(self.tensors, [x.detach() for x in results]))[-1]
