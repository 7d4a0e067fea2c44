"""Laying examples out as a batch, so that the model computes as few tokens as it can.

A packed row holds several examples as a prefix tree: tokens with which they all start, such as a
system message, appear once. The attention mask and the positions give each token exactly the past
that it has in its own example.

A batch is a dict of int64 tensors:

- `tokens`, `[rows, width]`: what the model reads.
- `sources` and `targets`, `[rows, count]`: the output at each source predicts that target. A target
  of -1 is padding.
- `positions` and `ends`, `[rows, width]`, only if it is packed: each token's position in its
  example, and the place in the row before which other tokens see it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fnlab.data.batching import shuffled
from fnlab.data.text.windows import PADDING, token_ids
from fnlab.train.agent.pretrained.examples import Examples

type Batch = dict[str, Tensor]
type Row = dict[str, list[int]]

ROW_TOKENS = 768  # Attention costs the square of a row's width, so rows are packed up to this.
SORTED_BATCHES = 16  # The examples of this many batches are arranged by length together.
MEASURED_BATCHES = 64
SIZE_RATIO = 2**0.5  # Between one padded size and the next.
SCORED_TOKENS = 1024  # In a batch that is only scored.


def training_batches(
    examples: Examples, batch_size: int, seed: int, max_width: int, parts: int = 1
) -> Callable[[int], Batch]:
    """Make a function from the step to a batch of `batch_size` examples, in one of a few shapes.

    Short examples are dealt out so that all rows are about equally full. Long ones get a row each,
    in a batch with others of a similar length. Each epoch visits each example once.

    Args:
        examples: The examples.
        batch_size: The number of examples in a batch.
        seed: Chooses the order.
        max_width: The widest packed row that the model can read, or 0 if it can read none.
        parts: The number of rows is a multiple of this, for micro-batches and ranks.
    """
    lengths = examples.lengths
    fitting = max(1, int(min(ROW_TOKENS, max_width) / lengths.mean()))
    per_row = max(n for n in range(1, fitting + 1) if batch_size % n == 0)
    rows = batch_size // per_row
    together = max(1, min(SORTED_BATCHES, len(examples) // batch_size))
    draw = shuffled(len(examples), together * batch_size, seed)

    @lru_cache(maxsize=2)
    def arranged(block: int) -> np.ndarray:
        drawn = draw(block)[0]
        groups = np.array(_deal(drawn, lengths[drawn], together * rows))
        groups = groups[lengths[groups].sum(1).argsort(stable=True)].reshape(together, -1)
        return np.random.default_rng([seed, block]).permutation(groups)

    def laid_out(step: int) -> tuple[list[Row], bool]:
        chosen = arranged(step // together)[step % together]
        groups = _deal(chosen, lengths[chosen], math.ceil(rows / parts) * parts)
        return _layout([[examples[i] for i in group] for group in groups], max_width)

    measured = np.array([_sizes(laid_out(step)[0]) for step in range(MEASURED_BATCHES)])
    # The usual sizes hold every measured batch that is not much larger than most.
    usual = [int(x[x <= 1.2 * np.median(x)].max()) for x in measured.T]

    def batch(step: int) -> Batch:
        layout, is_packed = laid_out(step)
        needed = _sizes(layout)
        rung = max(_rung(size, base) for size, base in zip(needed, usual, strict=True))
        width, count = (math.ceil(base * SIZE_RATIO**rung) for base in usual)
        widest = max_width if is_packed else int(lengths.max())
        return _as_batch(layout, is_packed, min(width, widest), count)

    return batch


def scoring_batches(examples: Sequence[np.ndarray], max_width: int) -> Iterator[Batch]:
    """Batches that hold each example once, and need no fixed shape."""
    group: list[np.ndarray] = []
    limit = min(ROW_TOKENS, max_width) or SCORED_TOKENS
    ordered = sorted(examples, key=len)
    for i, example in enumerate(ordered, 1):
        group.append(example)
        if i == len(ordered) or sum(map(len, group)) + len(ordered[i]) > limit:
            yield pack([group], max_width)
            group = []


def pack(groups: Sequence[Sequence[np.ndarray]], max_width: int) -> Batch:
    """A batch with a row for each group, or for each example if a row would be too wide."""
    layout, is_packed = _layout(groups, max_width)
    return _as_batch(layout, is_packed, *_sizes(layout))


def _deal(items: np.ndarray, lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """Deal items into groups of about the same total length, the longest to the emptiest first."""
    groups, totals = [list[int]() for _ in range(count)], np.zeros(count)
    order = (-lengths).argsort(stable=True)
    for first in range(0, len(order), count):
        for group, i in zip(totals.argsort(stable=True), order[first:], strict=False):
            groups[group].append(items[i])
            totals[group] += lengths[i]
    return [np.array(group) for group in groups]


def _layout(groups: Sequence[Sequence[np.ndarray]], max_width: int) -> tuple[list[Row], bool]:
    """The rows, and whether they are packed."""
    if any(len(group) > 1 for group in groups):
        rows = [_prefix_tree(group) for group in groups]
        if _sizes(rows)[0] <= max_width:
            return rows, True
    return [_prefix_tree([example]) for group in groups for example in group], False


def _prefix_tree(examples: Sequence[np.ndarray]) -> Row:
    """In sorted order, each example shares with the one before it all that it shares with any."""
    row: Row = {name: [] for name in ("tokens", "positions", "ends", "sources", "targets")}
    path: list[int] = []  # Where the tokens of the latest example lie in the row.
    inputs = [(token_ids(torch.tensor(x[:-1])).tolist(), x[1:].tolist()) for x in examples]
    for ids, targets in sorted(inputs):
        shared, start = 0, len(row["tokens"])
        while shared < min(len(ids), len(path)) and row["tokens"][path[shared]] == ids[shared]:
            shared += 1
        row["tokens"] += ids[shared:]
        row["positions"] += range(shared, len(ids))
        row["ends"] += [0] * (len(ids) - shared)
        path = [*path[:shared], *range(start, len(row["tokens"]))]
        for place, target in zip(path, targets, strict=True):
            row["ends"][place] = len(row["tokens"])
            if target >= 0:
                row["sources"].append(place)
                row["targets"].append(target)
    return row


def _sizes(rows: list[Row]) -> tuple[int, int]:
    return max(len(row["tokens"]) for row in rows), max(len(row["targets"]) for row in rows)


def _rung(size: int, usual: int) -> int:
    """The lowest power of `SIZE_RATIO` that, multiplied by `usual`, holds `size`."""
    return math.ceil(math.log(size / usual, SIZE_RATIO))


def _as_batch(rows: list[Row], is_packed: bool, width: int, count: int) -> Batch:
    def padded(name: str, size: int, filler: int = 0) -> Tensor:
        return torch.tensor([row[name] + [filler] * (size - len(row[name])) for row in rows])

    batch = {"sources": padded("sources", count), "targets": padded("targets", count, PADDING)}
    names = ("tokens", "positions", "ends") if is_packed else ("tokens",)
    return batch | {name: padded(name, width) for name in names}
