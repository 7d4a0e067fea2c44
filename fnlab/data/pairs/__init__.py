"""Pairs of a question and its answer, each a sequence or a grid of symbols."""

from fnlab.data.pairs.batches import pair_batches
from fnlab.data.pairs.examples import Example, Pairs
from fnlab.data.pairs.layout import Layout
from fnlab.data.pairs.reader import pair_files, read_examples
from fnlab.data.pairs.recognising import holds_pairs
from fnlab.data.pairs.splitting import split
from fnlab.data.pairs.symmetries import Symmetries

__all__ = [
    "Example",
    "Layout",
    "Pairs",
    "Symmetries",
    "holds_pairs",
    "pair_batches",
    "pair_files",
    "read_examples",
    "split",
]
