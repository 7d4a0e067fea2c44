"""Finding out why a step is not finite, by running it once more with nothing compiled."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from fnlab.core import knobs, private, tree
from fnlab.core.tree import Tree
from fnlab.core.user_code import is_users_file
from fnlab.distributed import ranks
from fnlab.optim.transforms import global_norm

_LOWER_RATE = "start a new run at a lower learning rate"


class Computed(NamedTuple):
    """What a step has computed, before it decides whether to skip its update."""

    loss: Tensor
    grads: Tree
    updates: Tree
    model_state: Tree


# While this holds a list, each step from `make_step` appends to it.
watched: ContextVar[list[Computed] | None] = ContextVar("watched", default=None)


def find_cause(step: Callable[..., Tree], params: Tree, opt_state: Tree, batch: Tree) -> str | None:
    """Say what fails first in a step, and what to do about it.

    Returns:
        A sentence without its full stop, or `None` if nothing fails or the step is not one from
        `make_step`.
    """

    def run() -> list[Computed]:
        found: list[Computed] = []
        with watched.set(found), _eagerly():
            step(*tree.map_tensors(Tensor.clone, (params, opt_state, batch)))
        return found

    for computed in run():
        inputs = _non_finite(batch, "the batch")
        if not computed.loss.isfinite():
            loss = f"The loss is {computed.loss.item()}"
            if inputs:
                return f"{loss}, and {inputs}: check the data"
            return f"{loss} on a finite batch: look for a log or a division at 0, or {_LOWER_RATE}"
        if failed := _non_finite(computed.grads, "the gradient"):
            if inputs:
                return f"The loss is finite, but {failed}, and {inputs}: check the data"
            advice = _first_nan_in_backward(run) or "Look for a root, a log or a division at 0"
            return f"The loss is finite, but {failed}. {advice}"
        if failed := _non_finite(computed.updates, "the update"):
            return f"The loss and the gradient are finite, but {failed}: check the optimizer"
        if failed := _non_finite(computed.model_state, "the model's state"):
            return f"The loss and the gradient are finite, but {failed}"
        if not global_norm((computed.grads, computed.updates)).isfinite():
            return f"The loss is finite, but the gradient or the update is huge: {_LOWER_RATE}"
    return None


@contextmanager
def _eagerly() -> Iterator[None]:
    """Run a step on this rank alone. While knobs are read, a `jit` inside it runs eagerly too."""
    with (
        ranks.spread(False),
        torch.random.fork_rng(devices=[]),
        private.deterministic(),
        knobs.reading(lambda name, value: value),
    ):
        yield


def _non_finite(values: Tree, what: str) -> str | None:
    """Name the first leaf that is not finite, and the last if there are several."""
    leaves = {name: x for name, x in tree.named_leaves(values).items() if isinstance(x, Tensor)}
    names = [name for name, x in leaves.items() if not x.isfinite().all()]
    if not names:
        return None
    kind = "NaN" if leaves[names[0]].isnan().any() else "infinite"
    first = f"{what} is {kind}" + ("" if isinstance(values, Tensor) else f" at {names[0]}")
    if len(names) == 1:
        return first
    return f"{first} (the first of {len(names)} such leaves; the last is {names[-1]})"


def _first_nan_in_backward(run: Callable[[], object]) -> str | None:
    """Name the operator whose derivative first gives NaN, and the user's line that calls it."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            with torch.autograd.detect_anomaly():
                run()
        except RuntimeError as error:
            if found := re.match(r"Function '(\w+?)(Backward\d*)?' returned nan", str(error)):
                # torch's warning holds the traceback of the forward call.
                frames = re.findall(r'File "(.+)", line (\d+)', str(caught[-1].message))
                places = [f" at {file}:{line}" for file, line in frames if is_users_file(file)]
                return f"It first becomes NaN in the derivative of {found[1]}{''.join(places[-1:])}"
    return None
