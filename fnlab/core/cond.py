"""`torch.cond` inside a module or a loss, in a form that gradients, `vmap` and `jit` can follow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnlab.core import private, scope, tree
from fnlab.core.binding import in_user_code
from fnlab.core.private import modules


def cond(
    pred: Tensor, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """Where the predicate's value is unknown, both branches run, and one's result is chosen."""
    if not (private.is_tracing() or "Vmap" in private.transforms()):
        return if_true(*operands) if pred else if_false(*operands)
    taken = pred.reshape(()).bool()
    with _Branch(taken):
        yes = if_true(*operands)
    with _Branch(~taken):
        no = if_false(*operands)
    return tree.map(lambda a, b: torch.where(taken, a, b), yes, no)


class _Branch(scope.Scope):
    """Stops the gradient of a branch that is not taken, which may be NaN."""

    def __init__(self, taken: Tensor) -> None:
        super().__init__()
        self.taken = taken
        self.inside: dict[int, Tensor] = {}  # By id, the form in which the branch reads a tensor.
        self.alive: list[Any] = []  # An id is unique only while its tensor lives.

    def call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        self.alive.append((args, kwargs))
        args, kwargs = tree.map_floats(self._guarded, (args, kwargs))
        result = fn(*args, **kwargs)
        self.inside |= {id(x): x for x in tree.split_tensors(result)[0]}
        return result

    def _guarded(self, x: Tensor) -> Tensor:
        if id(x) not in self.inside:
            self.inside[id(x)] = torch.where(self.taken, x, x.detach())
        return self.inside[id(x)]


modules.redirect_cond(in_user_code, cond)
