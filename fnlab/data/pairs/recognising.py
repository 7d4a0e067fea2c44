"""Telling a file of pairs from prose, chats and 9x9 Sudoku, which have readers of their own."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fnlab.data.pairs.arc import read_arc
from fnlab.data.pairs.examples import Example
from fnlab.data.pairs.headers import ANSWERS, QUESTIONS, Cells, count_titles, find_header, named
from fnlab.data.pairs.reader import ARRAYS, file_examples, pair_files
from fnlab.data.sudoku import holds_puzzles
from fnlab.data.sudoku.spelling import GRID
from fnlab.data.tables import is_table, read_rows

SAMPLED_FILES, SAMPLED_EXAMPLES = 5, 50
WORDS = re.compile(r"[^\W\d_]{2}[.,?!:]? [^\W\d_]{2}")
PROSE_LETTERS, ALPHABET_LETTERS = 8, 64  # A script with more letters may have no spaces.
FEWEST_CLUES = 17


def holds_pairs(path: str | os.PathLike[str]) -> bool:
    """Tell pairs from other data.

    Args:
        path: Any path. It need not exist.

    Returns:
        Whether its first rows have answers, and are neither sentences nor 9x9 Sudoku.

    Example:
        >>> holds_pairs(__file__)
        False
    """
    if Path(path).suffix.lower() == ".npz":  # No other reader could say what is wrong with it.
        return True
    examples: list[Example] = []
    with suppress(ValueError):  # The reader of text reports what cannot be read.
        for file in pair_files(path)[:SAMPLED_FILES]:
            with suppress(ValueError):
                if _may_hold_pairs(file):
                    examples += islice(file_examples(file), SAMPLED_EXAMPLES)
    answered = [x for x in examples if x.answer is not None]
    if 2 * len(answered) <= len(examples) or _is_prose(answered):
        return False
    return 2 * sum(map(_is_sudoku, answered)) < len(answered) or bool(answered[0].task)


def _may_hold_pairs(path: Path) -> bool:
    """Two columns alone do not show pairs, since they may as well be a label and a text."""
    if path.suffix.lower() in ARRAYS or read_arc(path):
        return True
    if not is_table(path):
        return holds_puzzles(path)
    rows = [row for _, row in islice(read_rows(path, header=False), SAMPLED_EXAMPLES)]
    if not rows or named(rows[0], ("instruction", "message", "text")):
        return False
    if "0" not in rows[0]:  # JSON and Parquet name their own columns.
        return _names_pairs(list(rows[0]))
    cells = [list(row.values()) for row in rows]
    if (header := find_header(cells)) is not None:
        return _names_pairs(cells[header])
    return holds_puzzles(path) or not count_titles(cells)


def _names_pairs(names: Cells) -> bool:
    """Without a target, a source more likely says where a text is from."""
    question = named(names, QUESTIONS)
    if named([question], ("source", "src")):
        return bool(named(names, ("target", "tgt")))
    return bool(question and named(names, ANSWERS))


def _is_prose(examples: list[Example]) -> bool:
    texts = [x for example in examples for x in example[:2] if isinstance(x, str)]
    letters = {x for x in "".join(texts) if x.isalpha()}
    has_words = 4 * sum(bool(WORDS.search(text)) for text in texts) >= len(texts)
    return len(letters) > ALPHABET_LETTERS or (has_words and len(letters) > PROSE_LETTERS)


def _is_sudoku(example: Example) -> bool:
    """Whether a side is a solved Sudoku, or is a puzzle beside a rating or an id."""
    texts = [str(side) for side in example[:2]]
    sides = [found[0] if (found := GRID.search(x)) else re.sub(r"\D", "", x) for x in texts]
    grids = [re.sub(r"\D", "0", side) for side in sides if len(side) == 81]
    fewest = FEWEST_CLUES if len(grids) == 1 else 81
    return any(81 - grid.count("0") >= fewest and _keeps_rules(grid) for grid in grids)


def _keeps_rules(grid: str) -> bool:
    clues = [(*divmod(i, 9), digit) for i, digit in enumerate(grid) if digit != "0"]
    places = {(unit, x) for r, c, x in clues for unit in (r, 9 + c, 18 + r // 3 * 3 + c // 3)}
    return len(places) == 3 * len(clues)
