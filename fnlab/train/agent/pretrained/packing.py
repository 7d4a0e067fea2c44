"""Laying examples out as a batch, so that the model computes as few tokens as it can.

A packed row holds several examples as a prefix tree: tokens with which they all start, such as a
system message, appear once. Each token still sees exactly the past that it has in its own example.

A batch is a dict of int64 tensors:

- `tokens`, `[rows, width]`: what the model reads.
- `sources` and `targets`, `[rows, count]`: the output at each source predicts that target. A target
  of -1 is padding.
- `paths`, `[rows, examples, length]`, only if it is packed: where each example's tokens lie.
- `places`, `[rows, width]`, likewise: for each token, one of its places in the flattened paths.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnlab.data.batching import shuffled
from fnlab.data.text.windows import PADDING, token_ids
from fnlab.train.agent.pretrained.examples import Examples

type Batch = dict[str, Tensor]

ROW_TOKENS = 2048  # A row is given as many examples as have about this many tokens in all.
SORTED_BATCHES = 16  # The examples of this many batches are arranged by length together.
MEASURED_BATCHES = 64
SIZE_RATIO = 2**0.5  # Between one padded size and the next.
SCORED_TOKENS = 1024  # In a batch that is only scored.


@dataclass
class Row:
    """One row of a batch, before it is padded."""

    tokens: list[int] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)


class Sizes(NamedTuple):
    """The most tokens in a row, targets in a row, and tokens in an example."""

    width: int
    targets: int
    length: int


def training_batches(
    examples: Examples, batch_size: int, seed: int, max_packed: int, parts: int = 1
) -> Callable[[int], Batch]:
    """Make a function from the step to a batch of `batch_size` examples, in one of a few shapes.

    Short examples are dealt out so that all rows are about equally full. Long ones get a row each,
    in a batch with others of a similar length. Each epoch visits each example once.

    Args:
        examples: The examples.
        batch_size: The number of examples in a batch.
        seed: Chooses the order.
        max_packed: The longest example that the model can read in a packed row. It may be 0.
        parts: The number of rows is a multiple of this, for micro-batches and ranks.
    """
    lengths = examples.lengths
    fitting = max(1, int(ROW_TOKENS / lengths.mean())) if lengths.mean() <= max_packed else 1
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

    def laid_out(step: int) -> list[Row]:
        chosen = arranged(step // together)[step % together]
        groups = _deal(chosen, lengths[chosen], math.ceil(rows / parts) * parts)
        return _layout([[examples[i] for i in group] for group in groups], max_packed)

    measured = np.array([_sizes(laid_out(step)) for step in range(MEASURED_BATCHES)])
    # The usual sizes hold every measured batch that is not much larger than most.
    usual = Sizes(*(int(x[x <= 1.2 * np.median(x)].max()) for x in measured.T))
    longest = int(lengths.max())

    def batch(step: int) -> Batch:
        layout = laid_out(step)
        needed = _sizes(layout)
        # The width and the targets grow together, which makes for fewer shapes.
        growth = max(_growth(needed.width, usual.width), _growth(needed.targets, usual.targets))
        width, targets = math.ceil(growth * usual.width), math.ceil(growth * usual.targets)
        if not _is_packed(layout):
            return _as_batch(layout, Sizes(min(width, longest), min(targets, longest), 0))
        length = math.ceil(max(1, _growth(needed.length, usual.length)) * usual.length)
        return _as_batch(layout, Sizes(width, targets, min(length, longest)))

    return batch


def scoring_batches(examples: Sequence[np.ndarray], max_packed: int) -> Iterator[Batch]:
    """Batches that hold each example once, and need no fixed shape."""
    group: list[np.ndarray] = []
    for example in sorted(examples, key=len):
        if group and (len(group) + 1) * len(example) > SCORED_TOKENS:
            yield pack([group], max_packed)
            group = []
        group.append(example)
    yield pack([group], max_packed)


def pack(groups: Sequence[Sequence[np.ndarray]], max_packed: int) -> Batch:
    """A batch with a row for each group, or for each example if one is too long to be packed."""
    layout = _layout(groups, max_packed)
    return _as_batch(layout, _sizes(layout))


def _deal(items: np.ndarray, lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """Deal items into groups of about the same total length, the longest to the emptiest first."""
    groups, totals = [list[int]() for _ in range(count)], np.zeros(count)
    order = (-lengths).argsort(stable=True)
    for first in range(0, len(order), count):
        for group, i in zip(totals.argsort(stable=True), order[first:], strict=False):
            groups[group].append(items[i])
            totals[group] += lengths[i]
    return [np.array(group) for group in groups]


def _layout(groups: Sequence[Sequence[np.ndarray]], max_packed: int) -> list[Row]:
    examples = [example for group in groups for example in group]
    if max(map(len, examples)) - 1 > max_packed:
        groups = [[example] for example in examples]
    return [_prefix_tree(group) for group in groups]


def _prefix_tree(examples: Sequence[np.ndarray]) -> Row:
    """In sorted order, each example shares with the one before it all that it shares with any."""
    row, path = Row(), list[int]()
    inputs = [(token_ids(torch.tensor(x[:-1])).tolist(), x[1:].tolist()) for x in examples]
    for ids, targets in sorted(inputs):
        shared, start = 0, len(row.tokens)
        while shared < min(len(ids), len(path)) and row.tokens[path[shared]] == ids[shared]:
            shared += 1
        row.tokens += ids[shared:]
        path = [*path[:shared], *range(start, len(row.tokens))]
        row.paths.append(path)
        row.sources += (place for place, target in zip(path, targets, strict=True) if target >= 0)
        row.targets += (target for target in targets if target >= 0)
    return row


def _is_packed(rows: list[Row]) -> bool:
    return any(len(row.paths) > 1 for row in rows)


def _sizes(rows: list[Row]) -> Sizes:
    return Sizes(
        max(len(row.tokens) for row in rows),
        max(len(row.targets) for row in rows),
        max(len(path) for row in rows for path in row.paths),
    )


def _growth(size: int, usual: int) -> float:
    """The lowest power of `SIZE_RATIO` that, multiplied by `usual`, holds `size`."""
    return SIZE_RATIO ** math.ceil(math.log(size / usual, SIZE_RATIO))


def _as_batch(rows: list[Row], sizes: Sizes) -> Batch:
    def padded(lists: Iterable[list[int]], size: int, filler: int = 0) -> Tensor:
        return torch.tensor([values + [filler] * (size - len(values)) for values in lists])

    batch = {
        "tokens": padded((row.tokens for row in rows), sizes.width),
        "sources": padded((row.sources for row in rows), sizes.targets),
        "targets": padded((row.targets for row in rows), sizes.targets, PADDING),
    }
    if not _is_packed(rows):
        return batch
    paths = np.zeros((len(rows), max(len(row.paths) for row in rows), sizes.length), np.int64)
    places = np.zeros((len(rows), sizes.width), np.int64)
    for i, row in enumerate(rows):
        for j, path in enumerate(row.paths):
            paths[i, j, : len(path)] = path
            places[i, path] = j * sizes.length + np.arange(len(path))
    return batch | {"paths": torch.from_numpy(paths), "places": torch.from_numpy(places)}
