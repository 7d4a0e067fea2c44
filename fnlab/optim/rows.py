"""Gradients and updates that touch a few rows of a large table."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """A sparse gradient or update: a table that is zero outside some rows.

    Attributes:
        index: `[n]`, the sorted row numbers. A number may repeat, so that `n` is the same for
            every batch.
        values: `[n, width]`. A row's values are at its first position in `index`, and its other
            positions hold zeros.

    Example:
        >>> rows = Rows(torch.tensor([2, 2]), torch.tensor([[5.0], [0.0]]))
        >>> rows.added_to(torch.ones(3, 1)).flatten()
        tensor([1., 1., 6.])
    """

    index: Tensor  # type: ignore[assignment]
    values: Tensor

    def first_positions(self) -> Tensor:
        """Return `[n]`: for each entry of `index`, the position at which it first occurs."""
        return torch.searchsorted(self.index, self.index)

    def is_first(self) -> Tensor:
        """Return a boolean `[n, 1]` that is true at each row's first position."""
        positions = torch.arange(len(self.index), device=self.index.device)
        return (self.first_positions() == positions)[:, None]

    def put(self, table: Tensor) -> Tensor:
        """Return a copy of `table` with these rows in place of its own."""
        return table.index_put((self.index,), self.values[self.first_positions()].to(table.dtype))

    def added_to(self, table: Tensor) -> Tensor:
        """Return a copy of `table` with these rows added to its own."""
        return Rows(self.index, table[self.index] + self.values).put(table)
