"""Reading pairs from tables, text files, arrays and ARC's task files."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from fnlab.data.arrays import load_arrays
from fnlab.data.pairs.arc import read_arc, solutions_beside
from fnlab.data.pairs.examples import Example
from fnlab.data.pairs.headers import ANSWERS, QUESTIONS, count_titles, find_header, named
from fnlab.data.shards import data_files
from fnlab.data.tables import format_suffix, is_table, open_text, read_rows
from fnlab.data.tables.files import JSON, PARQUET, naming_errors

ARRAYS = (".npy", ".npz", ".safetensors", ".pt")
BETWEEN = ("\t", " -> ", ";", "|", ",", "=", " ")  # A question and its answer, in a text file.
SAMPLED_ROWS = 200
ROUNDED = re.compile(r"\d([.,]\d+)?([E]\+\d\d+)|\d[.,]\d+e\+\d\d+")  # As spreadsheets write them.
EXPECTED = "the columns question and answer, or input and output"

type Rows = Iterator[tuple[int, list[Any]]]  # The cells of each row, with its line.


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
    if symbols is None:
        # Two spaces in a row show that a space is a symbol, as a maze's floor may be.
        first = islice(_row_examples(path, ""), SAMPLED_ROWS)
        symbols = " " if any("  " in str(x.question) for x in first) else ""
    return _row_examples(path, symbols)


def _row_examples(path: Path, symbols: str) -> Iterator[Example]:
    if format_suffix(path) in (*JSON, *PARQUET):
        rows: Rows = ((line, _named_cells(row)) for line, row in read_rows(path))
    elif is_table(path):
        table = read_rows(path, header=False, strip=" " not in symbols)
        rows = _below_header(((line, list(row.values())) for line, row in table), symbols)
    else:
        rows = _below_header(_split_lines(path, symbols), symbols)
    for line, cells in rows:
        if any(x != "" for x in cells[2:]):
            raise ValueError(f"{path}, line {line}: expected {EXPECTED}, or just two columns")
        question, answer = (*cells, None, None)[:2]
        yield Example(question, None if answer == "" else answer, f"{path}, line {line}")


def _named_cells(row: dict[str, Any]) -> list[Any]:
    """The question and the answer of a row, or all of its cells if their names do not say."""
    if (question := named(row, QUESTIONS)) is None:
        return list(row.values())
    return [row[question], row.get(named(row, ANSWERS))]


def _below_header(rows: Rows, symbols: str) -> Rows:
    """The question and the answer of each row that is neither a title nor the header."""
    first = list(islice(rows, SAMPLED_ROWS))
    sample = [cells for _, cells in first]
    header = find_header(sample, symbols)
    start = count_titles(sample, symbols) if header is None else header + 1
    names = [] if header is None else sample[header]
    # Questions such as 3,1,2 fall apart into cells if they are not quoted.
    are_cut = "," in symbols and not any("," in str(x) for cells in sample[start:] for x in cells)
    for line, cells in chain(first[start:], rows):
        if sum(map(bool, names)) < 2 and are_cut:
            yield line, [",".join(filter(None, cells))]
        elif not names:
            yield line, cells
        elif cells != names or len(names) == 1:  # Files that were joined repeat their header.
            yield line, _named_cells(dict(zip_longest(names, cells[: len(names)])))


def _split_lines(path: Path, symbols: str) -> Rows:
    trim = (lambda text: text.rstrip("\n")) if " " in symbols else str.strip
    with naming_errors(path), open_text(path) as file:
        lines = ((line, trim(text)) for line, text in enumerate(file, 1) if text.strip())
        first = list(islice(lines, SAMPLED_ROWS))
        body = first[count_titles([[text] for _, text in first], symbols) :]
        fitting = (x for x in BETWEEN if all(text.count(x) == 1 for _, text in body))
        between = next((x for x in fitting if not set(x) <= set(symbols)), "\n")
        for line, text in chain(first, lines):
            yield line, list(map(trim, text.split(between, 1)))


def _answers_beside(path: Path) -> Path | None:
    """For an array such as `all__inputs.npy`, the file such as `all__labels.npy` beside it."""
    words = re.split("([A-Za-z]+)", path.stem)
    if path.suffix.lower() != ".npy" or not (word := named(words, QUESTIONS)):
        return None
    stems = ("".join(name if x == word else x for x in words) for name in _spellings(ANSWERS))
    return next(filter(Path.exists, map(path.with_stem, stems)), None)


def _spellings(words: Sequence[str]) -> list[str]:
    return [x + end for word in words for x in (word, word.upper()) for end in ("s", "")]


def _array_examples(path: Path) -> Iterator[Example]:
    loaded = load_arrays(path, _spellings(QUESTIONS + ANSWERS))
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
