"""The names of questions and answers, and the rows above the pairs that are not pairs."""

from collections.abc import Iterable, Sequence
from typing import Any

QUESTIONS = ("question", "input", "puzzle", "quiz", "quizze", "problem", "src", "source", "x", "q")
ANSWERS = ("answer", "output", "solution", "target", "label", "tgt", "y", "a")

type Cells = Sequence[Any]


def named(names: Iterable[Any], choices: Sequence[str]) -> Any:
    """The name that is the earliest of the choices, in either case and perhaps in the plural."""
    found = {str(name).strip().lower().removesuffix("s"): name for name in names}
    return next((found[choice] for choice in choices if choice in found), None)


def count_titles(rows: Sequence[Cells], symbols: str = "") -> int:
    """How many rows at the top are words, in letters that the rows below and `symbols` lack."""
    letters = [_letters(row) for row in rows]
    known = _letters([symbols])
    # Where even the last row brings new letters, they say nothing about the first.
    if not rows or letters[-1] - known.union(*letters[:-1]):
        return 0
    count = 0
    while count < len(rows) - 1 and len(letters[count] - known.union(*letters[count + 1 :])) >= 3:
        count += 1
    return count


def find_header(rows: Sequence[Cells], symbols: str = "") -> int | None:
    """The index of the row that names the column of questions.

    A word such as `source` or `x` may also be data. So a header shows two of three signs: it is at
    the top, it names the answers too, and its name for the questions is unlikely to be data.
    """
    titles = count_titles(rows, symbols)
    for i, row in enumerate(rows):
        if name := named(row, QUESTIONS):
            others = _letters([symbols]).union(*map(_letters, (*rows[:i], *rows[i + 1 :])))
            is_unlikely = bool(named(row, QUESTIONS[:2]) or _letters([name]) - others)
            if (i <= titles) + bool(named(row, ANSWERS)) + is_unlikely >= 2:
                return i
    return None


def _letters(cells: Cells) -> set[str]:
    return {x for x in set("".join(map(str, cells)).lower()) if x.isalpha()}
