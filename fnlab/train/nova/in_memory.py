"""Puzzles or text that are given in memory, as a file that `--data` reads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy import pandas as pd

from fnlab.data.sudoku.spelling import COMMENT, GRID
from fnlab.train.text.in_memory import write_text

EXPECTED = "give each puzzle as a string of 81 cells, or as 81 or 9 by 9 digits, with 0 for a blank"


def write_text_or_puzzles(data: Any, folder: Path) -> Path:
    """Write text as text, and anything else as puzzles."""
    if isinstance(data, pd.DataFrame):
        return write_puzzles(data, folder)
    if isinstance(data, str) or not isinstance(data, Iterable) or getattr(data, "ndim", 0) == 1:
        # A file of puzzles is recognised by its lines, also when it was written as text.
        return write_text("\n".join(data) if _are_grids(data) else data, folder)
    items = list(data)
    is_text = all(isinstance(item, str) for item in items) and not _are_grids(items)
    return write_text(items, folder) if is_text else write_puzzles(items, folder)


def write_puzzles(data: Any, folder: Path) -> Path:
    """Write a line for each puzzle, or for each pair of a puzzle and its solution."""
    if isinstance(data, torch.Tensor):
        data = data.numpy(force=True)
    if isinstance(data, pd.DataFrame):
        data = data.to_numpy()
    if not isinstance(data, Iterable):
        raise ValueError(f"{EXPECTED}, not a {type(data).__name__}")
    items = [data] if isinstance(data, str) or _is_one_grid(data) else data
    path = folder / "puzzles.txt"
    lines = [_line(item) for item in items]
    if not isinstance(data, str):
        # A file may have titles and blank lines. To skip an item would misalign the answers.
        for i, line in enumerate(lines):
            if not GRID.search(line) or COMMENT.match(line):
                raise ValueError(f"{EXPECTED}: item {i} is {line[:40]!r}")
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def _are_grids(data: Any) -> bool:
    if isinstance(data, str) or not isinstance(data, Iterable):
        return False
    return all(isinstance(item, str) and GRID.search(item) for item in data)


def _is_one_grid(data: Any) -> bool:
    cells = np.asarray(data, dtype=object)
    return cells.shape in ((81,), (9, 9)) and all(
        isinstance(x, int | np.integer) for x in cells.flat
    )


def _line(item: Any) -> str:
    if isinstance(item, str):
        return item.strip()
    if _is_one_grid(item):
        return "".join(map(str, np.asarray(item).flat))
    if isinstance(item, Iterable) and any(isinstance(x, str) or _is_one_grid(x) for x in item):
        return ",".join(_line(x) for x in item if isinstance(x, str) or _is_one_grid(x))
    raise ValueError(f"{EXPECTED}: got {str(item)[:40]}")
