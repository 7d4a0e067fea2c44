"""Finding the blocks that a trace repeats, such as a transformer's layers.

Each repetition becomes a stage. Stages with the same code share a kernel, so the time to compile a
model hardly grows with its depth.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor, fx

from fnlab.compile import aliasing
from fnlab.compile.matmuls import is_product

MIN_SAVED_NODES = 80  # A stage of its own takes about as long to compile as this many nodes.
MIN_PERIOD = 12
PERIODS_TRIED = 40


def split_at_repeats(nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """Cut straight-line code into consecutive pieces, many of which are alike."""
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault(node_kind(node), len(numbers)) for node in nodes])
    products = np.cumsum([0, *map(is_product, nodes)])
    allowed, cuts = _allowed_cuts(nodes), {0, len(nodes)}
    ranges = [(0, len(nodes))]
    while ranges:
        start, end = ranges.pop()
        if found := _best_cuts(tokens, start, end, products, allowed):
            cuts.update(found)
            ranges += (start, found[0]), (found[-1], end)
    return [nodes[start:end] for start, end in itertools.pairwise(sorted(cuts))]


def node_kind(node: fx.Node) -> Hashable:
    """Return all that describes a node, except for where its inputs come from."""
    return node.target, _describe(node.args), _describe(tuple(node.kwargs.items()))


def _describe(argument: object) -> Hashable:
    if isinstance(argument, list | tuple):
        return tuple(map(_describe, argument))
    if isinstance(argument, fx.Node):
        value = argument.meta.get("val")
        return (value.shape, value.dtype) if isinstance(value, Tensor) else None
    return repr(argument)


def _allowed_cuts(nodes: Sequence[fx.Node]) -> np.ndarray:
    """For each position, whether a stage may begin there.

    Only tensors pass between stages, and a tensor is written in place only by the stage that made
    it.
    """
    allowed = np.array([*(not aliasing.is_item(node) for node in nodes), True])
    positions = {node: i for i, node in enumerate(nodes)}
    for i, node in enumerate(nodes):
        for base in aliasing.mutated_bases(node):
            allowed[positions.get(base, i) + 1 : i + 1] = False
    return allowed


def _best_cuts(
    tokens: np.ndarray, start: int, end: int, products: np.ndarray, allowed: np.ndarray
) -> range | None:
    """Return the boundaries of the repetitions, within a range, that save the most nodes."""
    best, most_saved = None, MIN_SAVED_NODES - 1
    for period in _likely_periods(tokens[start:end]):
        same = tokens[start : end - period] == tokens[start + period : end]
        edges = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2) + start
        for first, last in edges[edges[:, 1] - edges[:, 0] > most_saved].tolist():
            # The nodes from `first` to `last` are repeated one period later.
            for offset in range(first, min(first + period, last - period + 1)):
                cuts = range(offset, last + period + 1, period)
                saved = (len(cuts) - 2) * period
                # Cutting a chain of pointwise operators would undo their fusion.
                has_product = products[offset + period] > products[offset]
                if saved > most_saved and has_product and allowed[cuts].all():
                    best, most_saved = cuts, saved
    return best


def _likely_periods(tokens: np.ndarray) -> list[int]:
    """Return the most common distances between equal tokens, in increasing order."""
    recent: dict[int, collections.deque[int]] = {}
    distances: collections.Counter[int] = collections.Counter()
    for i, token in enumerate(tokens.tolist()):
        earlier = recent.setdefault(token, collections.deque(maxlen=4))
        distances.update(i - j for j in earlier if i - j >= MIN_PERIOD)
        earlier.append(i)
    return sorted(distance for distance, _ in distances.most_common(PERIODS_TRIED))
