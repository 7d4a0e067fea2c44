"""A gradient whose cost follows the rows of a table that a batch touches, not the table's size."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.core import ranks
from fnlab.core.scope import Scope
from fnlab.core.tree import Tree
from fnlab.optim.rows import Rows
from fnlab.step.gradients import Gradient, Metrics, Objective, backprop


def touched_rows(
    rows: Callable[[Tree], Mapping[str, Tensor]], inner: Gradient = backprop
) -> Gradient:
    """Give `Rows` for the tables that `rows(batch)` names, with every row that the batch reads.

    The model must read those tables only as embeddings. Update them with `optim.on_rows`.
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
            with _Lookups([(tables[n], Rows(index, compact[n])) for n, index in indices.items()]):
                return objective(compact | tables, *rest)

        compact = params | {name: tables[name][index] for name, index in indices.items()}
        grads, metrics, state = inner(on_compact, compact, batch, key, state)
        return grads | {n: Rows(index, grads[n]) for n, index in indices.items()}, metrics, state

    return gradient


class _Lookups(Scope):
    """Answers lookups in a table from a copy of its touched rows."""

    def __init__(self, copies: list[tuple[Tensor, Rows]]) -> None:
        super().__init__()
        self.copies = copies

    def call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        for table, rows in self.copies if fn is F.embedding else ():
            if args[1] is table:
                return _look_up(rows, args[0], **kwargs)
        return fn(*args, **kwargs)


def _look_up(rows: Rows, ids: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    if options.get("max_norm") or options.get("scale_grad_by_freq"):
        raise ValueError("touched_rows cannot follow an embedding's max_norm or scale_grad_by_freq")
    places = torch.searchsorted(rows.index, ids.contiguous()).clamp_max(len(rows.index) - 1)
    found = F.embedding(places, rows.values)
    if padding_idx is not None:
        found = found.where((ids != padding_idx)[..., None], found.detach())
    # A row that was left out must not pass for another.
    return found.where((rows.index[places] == ids)[..., None], torch.nan)
