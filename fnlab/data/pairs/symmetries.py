"""Changes to a question and its answer that keep the answer right."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fnlab.data.pairs.examples import PAD, Pairs, padded, trimmed

SYMMETRIES = ("flips", "turns", "relabel")


@dataclass(frozen=True)
class Symmetries:
    """The symmetries of a task. By default there are none.

    Attributes:
        flips: Mirroring from left to right, and from top to bottom.
        turns: Quarter turns.
        renamed: The ids of the symbols that may take each other's places.
    """

    flips: bool = False
    turns: bool = False
    renamed: tuple[int, ...] = ()

    @classmethod
    def of(cls, names: Sequence[str], pairs: Pairs, fixed: Sequence[int] = ()) -> Symmetries:
        """The symmetries of these names, which are `flips`, `turns` and `relabel`.

        Relabelling renames the symbols that both questions and answers use, apart from `fixed`.
        So a blank, which only questions have, stays a blank.
        """
        for name in set(names) - set(SYMMETRIES):
            raise ValueError(f"there is no symmetry {name}: there are {', '.join(SYMMETRIES)}")
        shared = np.intersect1d(pairs.inputs, pairs.targets) if "relabel" in names else np.zeros(0)
        renamed = tuple(np.setdiff1d(shared, [PAD, *fixed]).astype(int).tolist())
        return cls("flips" in names, "turns" in names, renamed)

    def __bool__(self) -> bool:
        return self.flips or self.turns or bool(self.renamed)

    def apply(self, pairs: Pairs, rng: np.random.Generator) -> Pairs:
        """Change each pair by a random one of the symmetries."""
        inputs, targets, moves = [], [], self._moves()
        for question, answer in zip(pairs.inputs, pairs.targets, strict=True):
            names = np.arange(max(question.max(), answer.max(), *self.renamed) + 1)
            names[list(self.renamed)] = rng.permutation(self.renamed)
            move = moves[rng.integers(len(moves))]
            inputs.append(names[_moved(question, *move)])
            targets.append(names[_moved(answer, *move)])
        shape = pairs.inputs.shape[1], pairs.inputs.shape[2]
        return Pairs(padded(inputs, shape), padded(targets, shape), pairs.tasks)

    def canonical(self, question: np.ndarray) -> bytes:
        """Bytes that two questions share exactly if a symmetry turns one into the other."""
        if not self:
            return question.tobytes()
        copies = (self._in_order_of_use(_moved(question, *move)) for move in self._moves())
        return min(str(copy.shape).encode() + copy.tobytes() for copy in copies)

    def _moves(self) -> list[tuple[int, bool]]:
        """Each is a number of quarter turns, and whether to mirror after them."""
        turns = range(4) if self.turns else (0, 2) if self.flips else (0,)
        return [(k, mirror) for k in turns for mirror in {False, self.flips}]

    def _in_order_of_use(self, grid: np.ndarray) -> np.ndarray:
        names = np.arange(grid.max() + 1)
        used = list(dict.fromkeys(grid[np.isin(grid, self.renamed)].tolist()))
        names[used] = -1 - np.arange(len(used))
        return names[grid]


def _moved(grid: np.ndarray, turns: int, mirror: bool) -> np.ndarray:
    turned = np.rot90(trimmed(grid), turns)
    return turned[:, ::-1] if mirror else turned
