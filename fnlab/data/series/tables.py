"""Reading a CSV or Parquet file as a table, with any separator and any title above its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import pandas as pd

PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET)
HEADER_SEARCH_LINES = 200
SEPARATORS = "\t;|,"  # The comma is last, since decimal commas split rows evenly too.
TIME_NAMES = {
    "date", "time", "datetime", "timestamp", "ds", "dt", "ts", "t", "period", "step", "epoch",
    "day", "week", "month", "quarter", "year", "datum", "zeit", "fecha", "opentime", "index",
    "monat", "woche", "yearweek", "yearmonth",
}  # fmt: skip
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    rf"\d{{4}}[-/]\d|\d{{1,4}}[-/.]\d\d?[-/.]\d\d?(?:\d\d)?(?!\d)|\d\d?/\d{{4}}|\d{{4}}[- ]?q[1-4]"
    r"|\d{4}[- ]?w\d"
    rf"|(?:[a-z]+,? )?(?:\d{{1,4}}[-. ]*{MONTH}|{MONTH}[-/ ]*\d)|\d{{8}}[t ]\d\d",
    re.IGNORECASE,
)
PERIOD = re.compile(r"(?:\d\d?[-.])?(?:19|20)\d\d(?:\d\d){0,2}$")  # 2024, 202401 or 01.2024.
NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:e[-+]?\d+)?$", re.IGNORECASE)


def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).casefold()


def read_table(path: Path) -> pd.DataFrame:
    """The rows that hold anything, indexed by line. A CSV's cells are text, and "" where empty.

    `attrs["separator"]` is a CSV's separator.
    """
    try:
        table = _parquet(path) if path.suffix.lower() in PARQUET else _csv(path)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as CSV in UTF-8") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(str(error).split("error: ")[-1].strip()) from None
    if table.empty:
        raise ValueError("it has no rows of data")
    if twice := [name for name, count in Counter(table.columns).items() if count > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}")
    return table


def refuse_dates_across(header: Iterable[str]) -> None:
    """Raise if most of a header's cells are dates. For tables that have no column of times."""
    cells = [cell for cell in header if cell]
    dates = [cell for cell in cells if DATE.match(cell) or PERIOD.match(cell)]
    if len(dates) >= max(3, len(cells) / 2):
        raise ValueError(
            f"its dates are column headers ({dates[0]} to {dates[-1]}), with a row for each "
            "series: transpose it, so that each date has a row and each series a column"
        )


def _parquet(path: Path) -> pd.DataFrame:
    table = pd.read_parquet(path)
    kept = any(table.index.names) or isinstance(table.index, pd.DatetimeIndex)
    table = table.reset_index(drop=not kept).rename(columns=lambda name: str(name).strip())
    for name, kind in table.dtypes.items():
        if kind.kind not in "biufM":
            table[name] = table[name].astype("string").fillna("").str.strip()
    return table.set_axis(table.index + 1)


def _csv(path: Path) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, HEADER_SEARCH_LINES))
    splits = {separator: _rows(lines, separator) for separator in SEPARATORS}
    separator = max(splits, key=lambda each: _count_split_rows(splits[each]))
    rows = splits[separator]
    header, first = _header(rows)
    width = max(len(row) for line, row in rows.items() if line >= first)
    header = header or [f"column {i + 1}" for i in range(width)]
    table = pd.read_csv(
        path,
        sep=separator,
        names=range(max(width, len(header))),
        skiprows=first,
        dtype="string",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        encoding="utf-8-sig",
    )
    table = table.fillna("").apply(lambda cells: cells.str.strip())
    table.index += first + 1
    # Only a row whose first cell has no digit can be empty, a rule, a total or the header again.
    candidates = table[~table.iloc[:, 0].str.contains(r"\d") | table.iloc[:, 0].str.startswith("#")]
    rules = candidates.apply(lambda cells: cells.str.strip("-=_ ")).eq("").all(axis=1)
    repeated_headers = (candidates.iloc[:, : len(header)] == header).all(axis=1)
    comments = candidates.iloc[:, 0].str.startswith("#") & (candidates.iloc[:, 1:] == "").all(
        axis=1
    )
    table = table.drop(candidates.index[rules | repeated_headers | comments])
    used = (table != "").any().to_numpy()
    if used[len(header) :].any():
        line = (table.iloc[:, len(header) :] != "").any(axis=1).idxmax()
        raise ValueError(f"line {line} has more cells than the header")
    table = table.iloc[:, [i for i, name in enumerate(header) if name or used[i]]]
    table.columns = pd.Index([header[i] or f"unnamed {i + 1}" for i in map(int, table.columns)])
    table.attrs["separator"] = separator
    return table


def _rows(lines: list[str], separator: str) -> dict[int, list[str]]:
    """The cells of each record that has any, by its number."""
    records = enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    return {i: [cell.strip() for cell in row] for i, row in records if "".join(row).strip()}


def _count_split_rows(rows: dict[int, list[str]]) -> int:
    """How many of the later rows, which lie below any title, were split."""
    return sum(len(row) > 1 for row in list(rows.values())[len(rows) // 2 :])


def _header(rows: dict[int, list[str]]) -> tuple[list[str], int]:
    """The header's cells, if there is one, and the number of the first record of data."""
    later = list(rows.values())[len(rows) // 2 :]
    for pattern in (DATE, NUMBER):
        hits = Counter(i for row in later for i, cell in enumerate(row) if pattern.match(cell))
        if found := [i for i, count in sorted(hits.items()) if 2 * count >= len(later)]:
            break
    else:
        raise ValueError("it has no rows of times and numbers")
    cells = {line: "".join(row[found[0] : found[0] + 1]) for line, row in rows.items()}
    named = [line for line, cell in cells.items() if plain(cell) in TIME_NAMES]
    data = (line for line, cell in cells.items() if pattern.match(cell))
    first = next((line for line in data if line > min(named, default=-1)), None)
    if first is None:
        raise ValueError("it has no rows of data")
    if pattern is NUMBER and not named:  # A header of years passes for the first row of data.
        for line in (line for line in rows if line <= first):
            refuse_dates_across(rows[line])
    above = [line for line in rows if line < first]
    if not above:
        return [], first
    top = max(above, key=lambda line: (len(set(rows[line]) - {""}), line in named, line))
    if named and any(map(NUMBER.match, rows[top])):
        top = named[0]
    # Units may follow the header. A row with a number is data, even if its time is mistyped.
    mistyped = (line for line in above if line > top and any(map(NUMBER.match, rows[line])))
    return rows[top], next(mistyped, first)
