"""Tables whose cells are all text: delimited files, and the sheets of a workbook."""

import csv
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, takewhile, zip_longest
from pathlib import Path

lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy from python_calamine import CalamineError, CalamineWorkbook

from fnlab.data.tables.files import CSV, EXCEL, format_suffix, open_bytes, open_text

SEPARATORS = "\t;|,"  # The comma is last, since decimal commas split rows evenly too.
SEARCHED_ROWS = 200  # The separator and the header are looked for in this many rows.
BATCH_CHARACTERS = 1 << 20

type Header = bool | Callable[[list[str]], bool]
type Row = tuple[int, list[str]]  # A line's number and its cells.


def read_cells(path: Path, header: Header, strip: bool) -> Iterator[pd.DataFrame]:
    """Yield the rows below the header in batches, indexed by line."""
    if format_suffix(path) in EXCEL:
        yield from _frames(_sheet_rows(path), header, strip, separator=None)
        return
    with open_text(path, errors="replace") as file:
        if "\0" in file.read(200):
            raise ValueError("it is not text: give it its format's suffix, such as .parquet or .gz")
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.
    with open_text(path) as file:
        top = list(islice(file, SEARCHED_ROWS))
        separator = _find_separator(top, otherwise="," if format_suffix(path) in CSV else " ")
        # A space after every separator is spacing, also where a cell's other spaces are data.
        is_spaced = all(f"{separator} " in line for line in top if separator in line)
        rows = _split(chain(top, file), separator, skip_spaces=strip or is_spaced)
        yield from _frames(rows, header, strip, separator)


def _find_separator(lines: list[str], otherwise: str) -> str:
    """The separator that splits the later lines, which lie below any title, and their header."""
    lines = [line for line in lines if line.strip()]
    scores = {}
    for separator in SEPARATORS:
        is_split = [len(row) > 1 for row in csv.reader(lines, delimiter=separator)]
        earlier, later = is_split[: len(is_split) // 2], is_split[len(is_split) // 2 :]
        if 2 * sum(later) >= max(1, len(later)):
            scores[separator] = sum(later) / len(later), sum(takewhile(bool, reversed(earlier)))
    return max(scores, key=scores.__getitem__, default=otherwise)


def _split(lines: Iterable[str], separator: str, skip_spaces: bool) -> Iterator[Row]:
    # Unlike the parsers of pandas and Arrow, this one notices a quote that swallows later rows,
    # and counts the lines within a cell.
    line, latest = 1, ""
    remembered = (latest := text for text in lines)
    split = partial(csv.reader, delimiter=separator, skipinitialspace=skip_spaces)
    reader = split(remembered, strict=True)
    while True:
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
            return
        except csv.Error:
            if reader.line_num > line or latest.count('"') % 2:
                raise ValueError(f"line {line}: a quote is not closed") from None
            # Text after a closing quote belongs to the cell, as in a spreadsheet.
            yield line, next(split([latest]))
            line += 1


def _sheet_rows(path: Path) -> Iterator[Row]:
    """The rows of the sheet that has the most cells. Other sheets tend to hold notes."""
    try:
        with open_bytes(path) as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = (book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names)
            sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    except CalamineError as error:
        raise ValueError(f"it is not a workbook that can be read ({error})") from None
    for line, cells in enumerate(sheet.to_python(skip_empty_area=False), 1):
        # Fifteen digits are what a spreadsheet shows, and a whole number then has no point.
        yield line, [f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in cells]


def _frames(
    rows: Iterator[Row], header: Header, strip: bool, separator: str | None
) -> Iterator[pd.DataFrame]:
    rows = (row for row in rows if "".join(row[1]).strip())
    top = list(islice(rows, SEARCHED_ROWS))
    names: list[str] = []
    if header and top:
        position, names = _find_header([cells for _, cells in top], header)
        top = top[position + 1 :]
    for batch in _batched(chain(top, rows)):
        lines, records = zip(*batch, strict=True)
        columns = [
            pa.array(cells, pa.large_string())
            for cells in zip_longest(*records, [""] * len(names), fillvalue="")
        ]
        columns = list(map(pc.utf8_trim_whitespace, columns)) if strip else columns
        frame = pa.table(columns, names=list(map(str, range(len(columns))))).to_pandas()
        frame = frame.iloc[:-1].set_axis(pd.Index(lines))
        if header:
            if (extra := frame.iloc[:, len(names) :].ne("").any(axis=1)).any():
                hint = f"; quote a cell that has {separator!r} in it" if separator else ""
                raise ValueError(f"line {extra.idxmax()} has more cells than the header{hint}")
            frame = frame.iloc[:, : len(names)].set_axis(names, axis=1)
        frame.attrs["separator"] = separator
        yield frame


def _find_header(rows: list[list[str]], header: Header) -> tuple[int, list[str]]:
    """The position of the header among the first rows, and its names."""
    widths = sorted(sum(bool(cell.strip()) for cell in cells) for cells in rows)
    for position, cells in enumerate(rows):
        names = [cell.strip() for cell in cells]
        while not names[-1]:  # An unnamed last column would hide a cell that lacks its quotes.
            names.pop()
        is_title = len(names) == 1 and widths[len(widths) // 2] > 1 and " " in names[0]
        if header(names) if callable(header) else not is_title:
            return position, [name or f"unnamed {i}" for i, name in enumerate(names, 1)]
    raise ValueError(f"it has no header with the expected columns; it begins with {rows[0][:6]}")


def _batched(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Lists of rows that are as long as fits `BATCH_CHARACTERS`, judging by the list before."""
    count = SEARCHED_ROWS
    while batch := list(islice(rows, count)):
        yield batch
        sample = batch[:: len(batch) // 50 + 1]
        length = sum(len(",".join(cells)) + 50 for _, cells in sample) // len(sample)
        count = max(SEARCHED_ROWS, BATCH_CHARACTERS // length)
