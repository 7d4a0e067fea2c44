"""Reading pairs from tables, text files, arrays and ARC's task files."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fnlab.data.arrays import load_arrays
from fnlab.data.pairs.arc import read_arc, solutions_beside
from fnlab.data.pairs.examples import Example
from fnlab.data.shards import data_files
from fnlab.data.tables import format_suffix, is_table, open_text, read_rows
from fnlab.data.tables.files import JSON, PARQUET, naming_errors

QUESTIONS = ("question", "input", "puzzle", "quiz", "quizze", "problem", "src", "source", "x")
ANSWERS = ("answer", "output", "solution", "target", "label", "tgt", "y")
ARRAYS = (".npy", ".npz", ".safetensors", ".pt")
BETWEEN = ("\t", " -> ", ";", "|", ",", "=", " ")  # A question and its answer, in a text file.
SAMPLED_ROWS = 200
ROUNDED = re.compile(r"\d([.,]\d+)?([E]\+\d\d+)|\d[.,]\d+e\+\d\d+")  # As spreadsheets write them.
EXPECTED = "the columns question and answer, or input and output"


def pair_files(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the data files in a folder."""
    files = [x for x in data_files(Path(path)) if x.suffix != ".py"]
    if not files:
        raise ValueError(f"{path} has no files of pairs")
    # Beside these, a data set keeps their answers and other files that are not questions.
    has_challenges = any(map(solutions_beside, files))
    challenges = [x for x in files if has_challenges and x.name.endswith("challenges.json")]
    return challenges or [x for x in files if _answers_beside(x)] or files


def read_examples(
    paths: str | os.PathLike[str] | Sequence[Path], symbols: str | None = None
) -> list[Example]:
    """Read questions, with any answers that are given.

    Args:
        paths: A file, a folder, or a list of files.
        symbols: The characters that questions are known to hold. None of them is then taken for a
            separator or for spacing.

    Returns:
        The examples in the files' order, including any duplicates.

    Raises:
        ValueError: If a file cannot be read, or has no questions.

    Example:
        >>> read_examples("mazes.csv")[0].answer[:17]  # doctest: +SKIP
        '################S'
    """
    examples: list[Example] = []
    for path in paths if isinstance(paths, list) else pair_files(paths):  # type: ignore[arg-type]
        if not (found := list(file_examples(path, symbols))):
            raise ValueError(f"{path} has no pairs: expected {EXPECTED}")
        examples += found
    for example in examples:
        for value in example[:2]:
            if isinstance(value, str) and ROUNDED.fullmatch(value):
                raise ValueError(
                    f"{example.where}: a spreadsheet has rounded a cell to {value}; import the "
                    "columns into it as text"
                )
    return examples


def file_examples(path: Path, symbols: str | None = None) -> Iterator[Example]:
    """The examples of one file, which are read as they are asked for."""
    if path.suffix.lower() in ARRAYS:
        return _array_examples(path)
    if tasks := read_arc(path):
        return iter(tasks)
    read = _table_examples if is_table(path) else _line_examples
    if symbols is None:
        # Two spaces in a row show that a space is a symbol, as a maze's floor may be.
        first = islice(read(path, ""), SAMPLED_ROWS)
        symbols = " " if any("  " in str(x.question) for x in first) else ""
    return read(path, symbols)


def named(names: Iterable[Any], choices: Sequence[str]) -> Any:
    """The name that is the earliest of the choices, in either case and perhaps in the plural."""
    found = {str(name).strip().lower().removesuffix("s"): name for name in names}
    return next((found[choice] for choice in choices if choice in found), None)


def has_header(path: Path) -> bool:
    """Whether a table names its column of questions, below any title."""
    first = islice(read_rows(path, header=False), SAMPLED_ROWS)
    return any(named(row.values(), QUESTIONS) for _, row in first)


def looks_like_header(rows: Sequence[Sequence[Any]]) -> bool:
    """Whether the first of these rows is words, in letters that the other rows do not use."""
    first, rest = "".join(map(str, rows[0])), set(str(rows[1:]).lower())
    return len(rows) > 1 and len({x for x in first.lower() if x.isalpha()} - rest) >= 3


def _table_examples(path: Path, symbols: str) -> Iterator[Example]:
    strip = " " not in symbols
    if format_suffix(path) in (*JSON, *PARQUET) or has_header(path):
        rows = read_rows(path, header=lambda names: bool(named(names, QUESTIONS)), strip=strip)
        pairs = ((line, _named_cells(row)) for line, row in rows)
    else:
        rows = read_rows(path, header=False, strip=strip)
        pairs = _below_header((line, list(row.values())) for line, row in rows)
    for line, cells in pairs:
        if len(cells) > 2:
            raise ValueError(f"{path}, line {line}: expected {EXPECTED}, or just two columns")
        question, answer = (*cells, None)[:2]
        if not named([question], QUESTIONS[:2]):  # Files that were joined repeat their header.
            yield Example(question, None if answer == "" else answer, f"{path}, line {line}")


def _named_cells(row: dict[str, Any]) -> list[Any]:
    """The question and the answer of a row, or all of its cells if their names do not say."""
    if (question := named(row, QUESTIONS)) is None:
        return list(row.values())
    return [row[question], row.get(named(row, ANSWERS))]


def _below_header(rows: Iterator[tuple[int, list[Any]]]) -> Iterator[tuple[int, list[Any]]]:
    first = list(islice(rows, SAMPLED_ROWS))
    while first and looks_like_header([cells for _, cells in first]):
        del first[0]
    return chain(first, rows)


def _line_examples(path: Path, symbols: str) -> Iterator[Example]:
    with naming_errors(path), open_text(path) as file:
        texts = (text.rstrip("\n") if " " in symbols else text.strip() for text in file)
        numbered = ((line, [text]) for line, text in enumerate(texts, 1) if text.strip())
        lines = _below_header(numbered)
        first = list(islice(lines, SAMPLED_ROWS))
        fitting = (x for x in BETWEEN if all(text.count(x) == 1 for _, (text,) in first))
        between = next((x for x in fitting if not set(x) <= set(symbols)), "\n")
        for line, (text,) in chain(first, lines):
            question, _, answer = text.partition(between)
            if " " not in symbols:
                question, answer = question.strip(), answer.strip()
            yield Example(question, answer or None, f"{path}, line {line}")


def _answers_beside(path: Path) -> Path | None:
    """For an array such as `all__inputs.npy`, the file such as `all__labels.npy` beside it."""
    found = re.fullmatch(r"(.*?)([a-z]+)(\.npy)", path.name, re.IGNORECASE)
    if not (found and named([found[2]], QUESTIONS)):
        return None
    names = (f"{found[1]}{word}{end}{found[3]}" for word in ANSWERS for end in ("s", ""))
    return next(filter(Path.exists, map(path.with_name, names)), None)


def _array_examples(path: Path) -> Iterator[Example]:
    names = [x + end for word in QUESTIONS + ANSWERS for x in (word, word.upper()) for end in "s "]
    loaded = load_arrays(path, [name.strip() for name in names])
    if not isinstance(loaded, dict):
        beside = _answers_beside(path)
        loaded = {"input": loaded} | ({"output": load_arrays(beside)} if beside else {})
    questions, answers = (loaded.get(named(loaded, x)) for x in (QUESTIONS, ANSWERS))
    if not getattr(questions, "ndim", 0):
        raise ValueError(f"{path}: expected arrays named inputs and outputs, with a row for each")
    if answers is not None and getattr(answers, "shape", ())[:1] != (len(questions),):
        raise ValueError(f"{path}: there must be one answer for each of {len(questions):,} inputs")
    for row, question in enumerate(questions):
        answer = None if answers is None else answers[row].tolist()
        yield Example(question.tolist(), answer, f"{path}, row {row}")
