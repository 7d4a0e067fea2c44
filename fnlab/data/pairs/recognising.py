"""Telling a file of pairs from prose, chats and 9x9 Sudoku, which have readers of their own."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fnlab.data.pairs.examples import Example
from fnlab.data.pairs.reader import (
    ANSWERS,
    ARRAYS,
    QUESTIONS,
    file_examples,
    looks_like_header,
    named,
    pair_files,
)
from fnlab.data.sudoku import holds_puzzles
from fnlab.data.tables import is_table, read_rows

SAMPLED_FILES, SAMPLED_EXAMPLES = 5, 50
WORDS = re.compile(r"[^\W\d_]{2}[.,?!:]? [^\W\d_]{2}")
PROSE_LETTERS, ALPHABET_LETTERS = 8, 64  # A script with more letters may have no spaces.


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
    if path.suffix.lower() in ARRAYS:
        return True
    if not is_table(path):
        return holds_puzzles(path)
    rows = [row for _, row in islice(read_rows(path, header=False), SAMPLED_EXAMPLES)]
    if not rows or named(rows[0], ("instruction", "message", "text")):
        return False
    if "0" not in rows[0]:  # JSON and Parquet name their own columns.
        return bool(named(rows[0], QUESTIONS)) or "train" in str(rows[0])
    cells = [list(row.values()) for row in rows]
    has_names = any(named(row, QUESTIONS) and named(row, ANSWERS) for row in cells)
    return has_names or holds_puzzles(path) or not looks_like_header(cells)


def _is_prose(examples: list[Example]) -> bool:
    texts = [x for example in examples for x in example[:2] if isinstance(x, str)]
    letters = {x for x in "".join(texts) if x.isalpha()}
    has_words = 4 * sum(bool(WORDS.search(text)) for text in texts) >= len(texts)
    return len(letters) > ALPHABET_LETTERS or (has_words and len(letters) > PROSE_LETTERS)


def _is_sudoku(example: Example) -> bool:
    """Whether either side is a full 9x9 grid that keeps the rules of Sudoku."""
    for side in example[:2]:
        digits = re.sub(r"\D", "", str(side))
        rows = [digits[i : i + 9] for i in range(0, 81, 9)]
        columns = [digits[i::9] for i in range(9)]
        boxes = [
            "".join(row[j : j + 3] for row in rows[i : i + 3]) for i in (0, 3, 6) for j in (0, 3, 6)
        ]
        if all(sorted(unit) == list("123456789") for unit in rows + columns + boxes):
            return True
    return False
