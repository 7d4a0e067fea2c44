"""A gradient whose cost follows the rows of a table that a batch touches, not the table's size."""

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
    """Give `Rows` for the tables that `rows(batch)` names, with every row that the batch reads.

    A table that is read in any other way than as an embedding is refused. Update the tables with
    `optim.on_rows`.
    """

    def gradient(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        # With all ranks' rows in each rank's index, their gradients add up as dense ones do.
        indices = {
            name: ranks.joined(ids.flatten()).sort().values for name, ids in rows(batch).items()
        }
        tables = {name: params[name] for name in indices}

        def on_compact(compact: Tree, *rest: Any) -> Any:
            copies = {n: (tables[n], Rows(index, compact[n])) for n, index in indices.items()}
            with _Lookups(copies):
                return objective(compact | tables, *rest)

        compact = params | {name: tables[name][index] for name, index in indices.items()}
        grads, metrics, state = inner(on_compact, compact, batch, key, state)
        return grads | {n: Rows(index, grads[n]) for n, index in indices.items()}, metrics, state

    return gradient


class _Lookups(Scope):
    """Answers lookups in a table from a copy of its touched rows, and refuses any other use."""

    def __init__(self, copies: dict[str, tuple[Tensor, Rows]]) -> None:
        super().__init__()
        self.copies = {id(table): (name, table, rows) for name, (table, rows) in copies.items()}

    def call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        read = [x for x in tree.leaves((args, kwargs)) if id(x) in self.copies]
        if not read:
            return fn(*args, **kwargs)
        name, _, rows = self.copies[id(read[0])]
        if fn is F.embedding:
            return _look_up(rows, args[0], **kwargs)
        result = fn(*args, **kwargs)
        gives_values = tree.split_tensors(result, floats_only=True)[0] and fn not in _NO_GRADIENT
        if gives_values and torch.is_grad_enabled():
            raise ValueError(
                f"touched_rows would lose the gradient of {name}, which is read by "
                f"{getattr(fn, '__name__', fn)} and not only as an embedding, as by a tied head: "
                "leave it out of touched_rows"
            )
        return result


_NO_GRADIENT = {
    *(torch.detach, torch.empty_like, torch.zeros_like, torch.ones_like, Tensor.detach),
    *(Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor),
}


def _look_up(rows: Rows, ids: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    if options.get("max_norm") or options.get("scale_grad_by_freq"):
        raise ValueError("touched_rows cannot follow an embedding's max_norm or scale_grad_by_freq")
    places = torch.searchsorted(rows.index, ids.contiguous()).clamp_max(len(rows.index) - 1)
    found = F.embedding(places, rows.values)
    if padding_idx is not None:
        found = found.where((ids != padding_idx)[..., None], found.detach())
    # A row that was left out must not pass for another.
    return found.where((rows.index[places] == ids)[..., None], torch.nan)
