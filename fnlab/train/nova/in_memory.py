"""Pairs, puzzles or text that are given in memory, as a file that `--data` reads."""

import json
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset
lazy import pandas as pd

from fnlab.data.pairs import holds_pairs
from fnlab.data.sudoku.spelling import COMMENT, GRID
from fnlab.train.text.in_memory import write_text

SAMPLED_ROWS = 50
EXPECTED = "give each puzzle as a string of 81 cells, or as 81 or 9 by 9 digits, with 0 for a blank"


def write_data(data: Any, folder: Path) -> Path:
    """Write the data as pairs if that is what it holds, and otherwise as text or puzzles."""
    data = _as_items(data)
    if _may_be_pairs(data):
        path = write_pairs(data, folder)
        if holds_pairs(path) or isinstance(data, Mapping) or not _has_puzzles(data):
            return path  # As for a file, `task` can say whether sentences are pairs or text.
        path.unlink()
    return _write_text_or_puzzles(data, folder)


def write_pairs(data: Any, folder: Path) -> Path:
    """Write a line of JSON for each pair, each dict, or each row of a table or a dict of arrays."""
    if isinstance(data := _as_items(data), pd.DataFrame):
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    elif isinstance(data, Mapping):
        is_arc = "train" in data
        data = [data] if is_arc else [dict(zip(data, x, strict=True)) for x in _rows_of(data)]
    rows = [x if isinstance(x, Mapping) else _as_row(x) for x in _items(data)]
    path = folder / ("pairs.json" if rows and "train" in rows[0] else "pairs.jsonl")
    lines = [json.dumps(row, default=_as_json) for row in rows]
    text = f"[{','.join(lines)}]" if path.suffix == ".json" else "\n".join(lines)
    path.write_text(text, encoding="utf-8")
    return path


def write_questions(data: Any, folder: Path) -> Path:
    """Write questions that have no answers."""
    if not isinstance(data, pd.DataFrame | Mapping):
        data = [x if isinstance(x, Mapping) else {"input": x} for x in _items(data)]
    return write_pairs(data, folder)


def _as_items(data: Any) -> Any:
    """A list in place of an iterator, a torch dataset, or a tuple of all questions and answers."""
    if isinstance(data, Dataset) or (isinstance(data, Iterable) and not isinstance(data, Sized)):
        return list(cast("Iterable[Any]", data))
    are_columns = isinstance(data, tuple) and len(data) == 2 and min(map(_length, data)) > 2
    if are_columns and not _is_one_grid(data[0]):  # Those would be two puzzles.
        return list(_rows_of({"input": data[0], "output": data[1]}))
    return data


def _has_puzzles(data: Any) -> bool:
    rows = data.to_numpy() if isinstance(data, pd.DataFrame) else data
    with suppress(ValueError):
        return any(GRID.search(_line(row)) for row in islice(rows, SAMPLED_ROWS))
    return False


def _may_be_pairs(data: Any) -> bool:
    if isinstance(data, pd.DataFrame | Mapping):
        return True
    if isinstance(data, str) or not isinstance(data, Iterable) or getattr(data, "ndim", 1) == 0:
        return False
    return all(isinstance(x, Mapping) or _length(x) == 2 for x in data)


def _length(item: Any) -> int:
    """The length of a list or an array. That of anything else is 0."""
    has_length = isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0
    return len(item) if has_length else 0


def _as_row(item: Any) -> dict[str, Any]:
    if _length(item) != 2:
        raise ValueError(f"give each pair as (question, answer), not as {str(item)[:40]}")
    return {"input": item[0], "output": item[1]}


def _items(data: Any) -> Iterable[Any]:
    if isinstance(data, str) or not isinstance(data, Iterable):
        raise ValueError(f"give a path or a list, also for a single item, not {str(data)[:40]!r}")
    return data


def _rows_of(columns: Mapping[str, Any]) -> Iterable[tuple[Any, ...]]:
    if len({len(list(_items(column))) for column in columns.values()}) != 1:
        raise ValueError("the questions and the answers must be equally many")
    return zip(*columns.values(), strict=True)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _write_text_or_puzzles(data: Any, folder: Path) -> Path:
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
