"""What a training state really holds."""

import math
from dataclasses import dataclass

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.methods.ternary import packing


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str  # "trits", or a dtype such as "int8".
    count: int
    bytes: int
    zeros: float  # A share of the count.

    @property
    def bits(self) -> float:
        """For each weight or element. A ternary weight's include its share of the scales."""
        return 8 * self.bytes / max(1, self.count)


@dataclass(frozen=True)
class Audit:
    entries: list[Entry]

    @property
    def ternary_weights(self) -> int:
        return sum(entry.count for entry in self.entries if entry.kind == "trits")

    @property
    def state_bytes(self) -> int:
        return sum(entry.bytes for entry in self.entries)

    def __str__(self) -> str:
        arrays = [entry for entry in self.entries if entry.count > 2]
        width = max((len(entry.name) for entry in arrays), default=0)
        lines = [
            f"{'leaf':{width}} {'kind':>8} {'count':>12} {'bytes':>12} {'zeros':>6} {'bits':>6}"
        ]
        lines += [
            f"{e.name:{width}} {e.kind:>8} {e.count:12,} {e.bytes:12,} {e.zeros:6.0%} {e.bits:6.2f}"
            for e in arrays
        ]
        each = self.state_bytes / max(1, self.ternary_weights)
        lines.append(
            f"{self.ternary_weights:,} ternary weights in {self.state_bytes:,} bytes, {each:.3f} a "
            f"weight, with {len(self.entries) - len(arrays)} single counts and hyperparameters."
        )
        return "\n".join(lines)


def audit(params: Tree, opt_state: Tree = None) -> Audit:
    """Each leaf's kind, count, bytes and share of zeros. `print` it for a table."""
    entries = []
    state = {"params": params, "opt_state": opt_state}
    for name, leaf in tree.named_leaves(state, is_leaf=packing.is_packed).items():
        packed = packing.is_packed(leaf)
        values = packing.trits_of(leaf) if packed else leaf
        kind = "trits" if packed else str(leaf.dtype).removeprefix("torch.")
        count, size = math.prod(values.shape), sum(x.nbytes for x in tree.leaves(leaf))
        entries.append(
            Entry(name, kind, count, size, 1 - int(values.count_nonzero()) / max(1, count))
        )
    return Audit(entries)
