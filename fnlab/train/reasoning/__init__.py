"""Nova's two tasks: their data, scores and pictures."""

from fnlab.train.reasoning.sudoku import SudokuReasoner, SudokuTask, solve_file
from fnlab.train.reasoning.text import TextReasoner

__all__ = ["SudokuReasoner", "SudokuTask", "TextReasoner", "solve_file"]
