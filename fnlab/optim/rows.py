"""Gradients and updates that touch a few rows of a large table."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """A table that is zero outside the rows `index`.

    The index is sorted, and may repeat so that its length is fixed. A row's values lie at its
    first place, and its other places hold zeros.
    """

    index: Tensor  # type: ignore[assignment]
    values: Tensor

    def first(self) -> Tensor:
        return torch.searchsorted(self.index, self.index)

    def is_first(self) -> Tensor:
        """A column that is true at each row's first place."""
        return (self.first() == torch.arange(len(self.index), device=self.index.device))[:, None]

    def put(self, table: Tensor) -> Tensor:
        """`table` with these rows in place of its own."""
        return table.index_put((self.index,), self.values[self.first()].to(table.dtype))

    def added_to(self, table: Tensor) -> Tensor:
        return Rows(self.index, table[self.index] + self.values).put(table)
