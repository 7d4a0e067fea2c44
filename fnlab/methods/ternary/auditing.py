"""Lists the dtypes and sizes in a training state, to show that it holds no float copy."""

import math
from dataclasses import dataclass

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.loop.console import format_table
from fnlab.methods.ternary import packing


@dataclass(frozen=True)
class Entry:
    """One leaf of a state. A packed weight counts as one leaf."""

    name: str
    kind: str  # "trits", or a dtype such as "int8".
    count: int
    bytes: int
    zeros: float  # The share of the elements that are 0.

    @property
    def bits(self) -> float:
        """Bits for each element. For a ternary weight, this includes its share of the scales."""
        return 8 * self.bytes / max(1, self.count)


@dataclass(frozen=True)
class Audit:
    """The leaves of a state, with their totals. `print` shows them as a table."""

    entries: list[Entry]

    @property
    def ternary_weights(self) -> int:
        return sum(entry.count for entry in self.entries if entry.kind == "trits")

    @property
    def float_weights(self) -> int:
        """The number of parameters that are not packed."""
        params = [entry for entry in self.entries if entry.name.partition("/")[0] == "params"]
        return sum(entry.count for entry in params if entry.kind != "trits")

    @property
    def state_bytes(self) -> int:
        return sum(entry.bytes for entry in self.entries)

    def __str__(self) -> str:
        arrays = [entry for entry in self.entries if entry.count > 2]  # A random key has 2.
        rows = [
            {
                "leaf": entry.name,
                "kind": entry.kind,
                "count": entry.count,
                "bytes": entry.bytes,
                "zeros": f"{entry.zeros:.0%}",
                "bits": f"{entry.bits:.2f}",
            }
            for entry in arrays
        ]
        bytes_per_weight = self.state_bytes / max(1, self.ternary_weights + self.float_weights)
        floats = f" and {self.float_weights:,} float ones" if self.float_weights else ""
        return (
            f"{format_table(rows)}\n{self.ternary_weights:,} ternary weights{floats} in "
            f"{self.state_bytes:,} bytes, {bytes_per_weight:.3f} a weight, with "
            f"{len(self.entries) - len(arrays)} scalar counts and hyperparameters."
        )


def audit(params: Tree, opt_state: Tree = None) -> Audit:
    """List each leaf of a training state with its kind, size and share of zeros.

    Args:
        params: The parameters, packed or not.
        opt_state: The step's state, to list as well.

    Returns:
        An object with `entries`, `ternary_weights`, `float_weights` and `state_bytes`, which prints
            as a table.

    Example:
        >>> import torch
        >>> print(audit(packing.pack({"w": torch.eye(10)})))
        leaf      kind   count  bytes  zeros  bits
        params/w  trits  100    40     90%    3.20
        100 ternary weights in 40 bytes, 0.400 a weight, with 0 scalar counts and hyperparameters.
    """
    entries = []
    state = {"params": params, "opt_state": opt_state}
    for name, leaf in tree.named_leaves(state, is_leaf=packing.is_packed).items():
        packed = packing.is_packed(leaf)
        values = packing.trits_of(leaf) if packed else leaf
        kind = "trits" if packed else str(leaf.dtype).removeprefix("torch.")
        count, size = math.prod(values.shape), sum(x.nbytes for x in tree.leaves(leaf))
        zeros = 1 - int(values.count_nonzero()) / max(1, count)
        entries.append(Entry(name, kind, count, size, zeros))
    return Audit(entries)
