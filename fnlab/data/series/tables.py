"""A file as a table of series: below its header, without titles, notes or totals."""

import re
from collections import Counter
from pathlib import Path

import pandas as pd

from fnlab.data.series.names import DATE, NUMBER, TIME_NAMES, date_headers, mostly_matches, plain
from fnlab.data.tables import read_table
from fnlab.data.tables.files import naming_errors
from fnlab.data.tables.reading import require_distinct

HEADER_SEARCH_ROWS = 200
MAX_NOTES = 20
TOTAL = r"(?i)(?:grand ?)?totals?:?|sum|summe|gesamt|mean|average|max|min"

type Rows = dict[int, list[str]]  # The cells of each line.


def tidy_table(path: Path) -> pd.DataFrame:
    """The rows of data, indexed by line. A column holds numbers, timestamps or text.

    Text is "" where it is missing. `attrs["separator"]` is a CSV's separator.
    """
    table = read_table(path, header=False)
    with naming_errors(path):
        if table.empty:
            raise ValueError("it has no rows of data")
        if list(table) == ["value"] and all(isinstance(row, list) for row in table["value"]):
            table = pd.DataFrame(table["value"].tolist(), table.index, dtype="string").fillna("")
            table.attrs["separator"] = None  # Lists in JSON are rows, as in a sheet.
        table = _below_header(table) if "separator" in table.attrs else with_plain_types(table)
        require_distinct(table.columns)
    return table


def with_plain_types(table: pd.DataFrame) -> pd.DataFrame:
    """The table with text for its names, and columns of numbers, timestamps or text alone."""
    names = ["/".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in table.columns]
    table = table.infer_objects().apply(_with_plain_type)
    return table.set_axis([name.strip("/ ") for name in names], axis=1)


def without_totals(table: pd.DataFrame, times: list[str]) -> pd.DataFrame:
    """Drop a row of totals at either end, and the notes below a table, going by its times."""
    if not times or min(len(table) - 1, table.shape[1]) < 2:
        return table
    column, extra = list(table.columns).index(times[0]), []
    begins_with_digits = mostly_matches(table[times[0]], r"\d")
    ends = pd.concat([table.iloc[:1], table.iloc[1:].tail(MAX_NOTES)]).astype(object)
    for line, cells in zip(ends.index, ends.to_numpy(na_value=""), strict=True):
        row = list(map(str, cells))
        is_last, is_first = line == table.index[-1], line == table.index[0]
        is_total = re.fullmatch(TOTAL, row[column]) or (is_last and not row[column])
        is_words = begins_with_digits and 4 * len(list(filter(NUMBER.match, row))) < len(row)
        is_note = _count(row) == 1 or (is_words and not row[column][:1].isdigit())
        if is_total or (is_note and not (is_first or row[0][:1].isdigit())):
            extra.append(line)
    return table.drop(extra) if extra else table


def _with_plain_type(cells: pd.Series) -> pd.Series:
    if isinstance(cells.dtype, pd.SparseDtype):
        cells = cells.astype(cells.dtype.subtype)
    if isinstance(cells.dtype, pd.PeriodDtype):
        return cells.dt.start_time
    if isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.kind == "M":
        return pd.to_datetime(cells.astype(object))
    return cells if cells.dtype.kind in "biufM" else cells.astype("string").fillna("").str.strip()


def _below_header(cells: pd.DataFrame) -> pd.DataFrame:
    if cells.attrs["separator"] == " ":  # The words of a comment are no cells.
        cells = cells[cells.iloc[:, 0] != "#"]
    top = cells.iloc[:HEADER_SEARCH_ROWS]
    header, first = _header(dict(zip(top.index, top.to_numpy().tolist(), strict=True)))
    table = cells.loc[first:]
    # The first cell shows which rows may be a rule, a comment or the header again.
    odd = table[table.iloc[:, 0].eq(header[0]) | table.iloc[:, 0].str.match(r"#|[-=_ ]*$")]
    rows = dict(zip(odd.index, odd.to_numpy().tolist(), strict=True))
    table = table.drop([line for line, row in rows.items() if row == header or _is_remark(row)])
    used = [bool(name) or table.iloc[:, i].ne("").any() for i, name in enumerate(header)]
    if not header[-1] and used[-1]:
        # Decimal commas that lack their quotes leave two whole numbers.
        are_whole = all(mostly_matches(table.iloc[:, i], r"-?\d+$") for i in (-2, -1))
        is_split = are_whole and table.attrs["separator"] == "," and _count(header) > 1
        if (filled := table.iloc[:, -1] != "").mean() < 0.5 or is_split:
            raise ValueError(f"line {filled.idxmax()} has more cells than the header")
        # R, and tables of months by year, leave the first column out of the header.
        are_dates = [mostly_matches(table.iloc[:, i], DATE.pattern) for i in (0, 1)]
        if header[0] and (are_dates == [False, True] or plain(header[0]) in ("jan", "january")):
            header = ["", *header[:-1]]
    names = [name or f"unnamed {i}" for i, name in enumerate(header, 1)]
    return table.set_axis(names, axis=1).loc[:, used]


def _is_remark(row: list[str]) -> bool:
    return not "".join(row).strip("-=_ ") or (row[0].startswith("#") and _count(row) == 1)


def _header(rows: Rows) -> tuple[list[str], int]:
    """The names of the columns, and the line of the first row of data."""
    later = list(rows.values())[len(rows) // 2 :]
    for pattern in (DATE, NUMBER):
        hits = Counter(i for row in later for i, cell in enumerate(row) if pattern.match(cell))
        if found := [i for i, count in sorted(hits.items()) if 2 * count >= len(later)]:
            break
    column = found[0] if found else min(hits, default=0)
    data = [line for line, row in rows.items() if pattern.match(row[column])]
    named = [x for x in rows if plain(rows[x][column]) in TIME_NAMES and x < max(data, default=0)]
    data = [line for line in data if line > min(named, default=0)]
    if not data:
        raise ValueError("it has no rows of times and numbers")
    above = [line for line in rows if line < data[0]]
    if pattern is NUMBER and not named:  # A header of years or of numbers passes for data.
        for line in (*above, data[0]):
            if date_headers(rows[line]) or _numbers_the_columns(rows[line]):
                return rows[line], line + 1
    if not above:  # A first line of just two numbers may give the span of years.
        is_span = _count(rows[data[0]]) == 2 and _count(later[0]) > 12
        return [f"column {i + 1}" for i in range(len(later[0]))], data[0] + is_span
    top = max(above, key=lambda line: (len(set(rows[line]) - {""}), line in named, line))
    if named and any(map(NUMBER.match, rows[top])):
        top = named[0]
    # Units may follow the header. A row with a number is data, even if its time is mistyped.
    mistyped = (line for line in above if line > top and any(map(NUMBER.match, rows[line])))
    return _joined_header(rows, above, top), next(mistyped, data[0])


def _numbers_the_columns(row: list[str]) -> bool:
    """Whether a row counts from 0 or 1, perhaps after a name."""
    cells = row if row[0] == "0" else row[1:]
    counts = [list(map(str, range(start, start + len(cells)))) for start in (0, 1)]
    return len(cells) > 2 and cells in counts


def _joined_header(rows: Rows, above: list[int], top: int) -> list[str]:
    """If names repeat, the row next to them tells the columns apart, as a row of tickers does."""
    names = [name for name in rows[top] if name]
    full = [line for line in above if abs(line - top) <= 1 and _count(rows[line]) >= len(names) - 1]
    if len(full) < 2 or len(set(names)) == len(names):
        return rows[top]
    joined = [
        "/".join(filter(None, (rows[line][i] for line in full))) for i in range(len(rows[top]))
    ]
    return [rows[above[-1]][0], *joined[1:]]


def _count(cells: list[str]) -> int:
    return len(cells) - cells.count("")
