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
    """`torch.cond`. If the predicate's value is unknown, run both branches and select a result."""
    if not (private.is_tracing() or "Vmap" in private.transforms()):
        return if_true(*operands) if pred else if_false(*operands)
    taken = pred.reshape(()).bool()
    with _Branch(taken):
        true_result = if_true(*operands)
    with _Branch(~taken):
        false_result = if_false(*operands)
    return tree.map(lambda a, b: torch.where(taken, a, b), true_result, false_result)


class _Branch(scope.Scope):
    """Blocks the gradient of a branch that is not taken, since that gradient may be NaN."""

    def __init__(self, taken: Tensor) -> None:
        super().__init__()
        self.taken = taken
        self.guarded: dict[int, Tensor] = {}  # By id, what the branch reads for each tensor.
        self.keep_alive: list[Any] = []  # An id is unique only while its tensor lives.

    def call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        self.keep_alive.append((args, kwargs))
        args, kwargs = tree.map_floats(self._guarded, (args, kwargs))
        result = fn(*args, **kwargs)
        self.guarded |= {id(x): x for x in tree.split_tensors(result)[0]}
        return result

    def _guarded(self, x: Tensor) -> Tensor:
        if id(x) not in self.guarded:
            self.guarded[id(x)] = torch.where(self.taken, x, x.detach())
        return self.guarded[id(x)]


modules.redirect_cond(in_user_code, cond)
