"""Reading, solving, splitting and batching Sudoku. A grid is 81 uint8 cells, 0 for a blank."""

from fnlab.data.sudoku.batches import puzzle_batches, reveal
from fnlab.data.sudoku.loading import load_puzzles
from fnlab.data.sudoku.puzzles import Puzzles
from fnlab.data.sudoku.reader import holds_puzzles, read_puzzles
from fnlab.data.sudoku.rules import UNITS, breaks_rules, to_lines
from fnlab.data.sudoku.splitting import split

__all__ = [
    "UNITS",
    "Puzzles",
    "breaks_rules",
    "holds_puzzles",
    "load_puzzles",
    "puzzle_batches",
    "read_puzzles",
    "reveal",
    "split",
    "to_lines",
]
