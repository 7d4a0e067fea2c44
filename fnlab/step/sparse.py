"""Sparse gradients of embedding tables, whose cost follows the rows that a batch reads."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import tree
from fnlab.core.scope import Scope
from fnlab.core.tree import Tree
from fnlab.distributed import ranks
from fnlab.optim.rows import Rows
from fnlab.step.gradients import Gradient, Metrics, Objective, backprop


def touched_rows(
    rows: Callable[[Tree], Mapping[str, Tensor]], inner: Gradient = backprop
) -> Gradient:
    """Compute the gradients of embedding tables for only the rows that a batch reads.

    This does the job of `nn.Embedding(sparse=True)` with fixed shapes, so the step still compiles.
    Wrap the tables' optimizer in `optim.on_rows`.

    Args:
        rows: `rows(batch)` maps each table's parameter name to an integer tensor, of any shape,
            with every row that the batch reads. Reading a row that it leaves out gives NaN.
        inner: How the gradient is computed, such as `accumulate(4)`.

    Returns:
        A function for the `gradient` argument of `make_step`. It gives `optim.Rows` for the tables.

    Raises:
        ValueError: From the step, if a table is read other than as an embedding, as by a tied head.

    Example:
        >>> import fnlab
        >>> params, apply = fnlab.functional(torch.nn.Embedding(4, 1, _weight=torch.zeros(4, 1)))
        >>> init, step = fnlab.make_step(
        ...     lambda params, ids, key: (apply(params, ids).sum(), {}),
        ...     fnlab.optim.on_rows(fnlab.optim.sgd(1.0)),
        ...     gradient=touched_rows(lambda ids: {"weight": ids}),
        ... )
        >>> opt_state = init(params, fnlab.random.key(0))
        >>> step(params, opt_state, torch.tensor([1, 3, 1]))[0]["weight"].flatten()
        tensor([ 0., -2.,  0., -1.])
    """

    def gradient(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        # Each rank's index lists the rows of all ranks, so that their gradients can be summed.
        indices = {
            name: ranks.all_gather_rows(ids.flatten()).sort().values
            for name, ids in rows(batch).items()
        }
        tables = {name: params[name] for name in indices}

        # `compact` is `params` with each table cut down to the rows of its index.
        def on_compact(
            compact: Tree, batch: Tree, key: Tensor, state: Tree
        ) -> tuple[Tensor, tuple[Metrics, Tree]]:
            copies = {n: (tables[n], Rows(index, compact[n])) for n, index in indices.items()}
            with _Lookups(copies):
                return objective(compact | tables, batch, key, state)

        compact = params | {name: tables[name][index] for name, index in indices.items()}
        grads, metrics, state = inner(on_compact, compact, batch, key, state)
        return grads | {n: Rows(index, grads[n]) for n, index in indices.items()}, metrics, state

    return gradient


class _Lookups(Scope):
    """Answers lookups in a table from a copy of its touched rows, and refuses any other use."""

    def __init__(self, copies: dict[str, tuple[Tensor, Rows]]) -> None:
        super().__init__()
        self.copies = {id(table): (name, table, rows) for name, (table, rows) in copies.items()}

    def call(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        read = [x for x in tree.leaves((args, kwargs)) if id(x) in self.copies]
        if not read:
            return fn(*args, **kwargs)
        name, _, rows = self.copies[id(read[0])]
        if fn is F.embedding:
            return _look_up(rows, args[0], **kwargs)
        result = fn(*args, **kwargs)
        returns_floats = tree.split_tensors(result, floats_only=True)[0] and fn not in _NO_GRADIENT
        if returns_floats and torch.is_grad_enabled():
            raise ValueError(
                f"touched_rows would lose the gradient of {name}, which is read by "
                f"{getattr(fn, '__name__', fn)} and not only as an embedding, as by a tied head: "
                "leave it out of touched_rows"
            )
        return result


# Functions through which no gradient reaches their argument.
_NO_GRADIENT = {
    torch.detach,
    torch.empty_like,
    torch.zeros_like,
    torch.ones_like,
    Tensor.detach,
    Tensor.new_empty,
    Tensor.new_zeros,
    Tensor.new_ones,
    Tensor.new_full,
    Tensor.new_tensor,
}


def _look_up(rows: Rows, ids: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    if options.get("max_norm") or options.get("scale_grad_by_freq"):
        raise ValueError("touched_rows cannot follow an embedding's max_norm or scale_grad_by_freq")
    positions = torch.searchsorted(rows.index, ids.contiguous()).clamp_max(len(rows.index) - 1)
    found = F.embedding(positions, rows.values)
    if padding_idx is not None:
        found = found.where((ids != padding_idx)[..., None], found.detach())
    # A row that is missing from the index gives NaN, and not the values of its neighbour.
    return found.where((rows.index[positions] == ids)[..., None], torch.nan)
