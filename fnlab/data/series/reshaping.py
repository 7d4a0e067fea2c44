"""Tables that have times in their header, or the bars of several tickers, as ordinary tables."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from fnlab.data.series.layout import CLOSE_NAMES, ID_NAMES, Layout
from fnlab.data.series.names import DATE, MONTH, PERIOD, YEAR, date_headers, mostly_matches, plain
from fnlab.data.series.numbers import is_numeric
from fnlab.data.series.tables import TOTAL, without_totals
from fnlab.data.series.time_columns import from_parts, part_numbers
from fnlab.data.series.times import read_times

MIN_NUMBERED = 8  # This many columns such as V1, V2, ... beside a column of names are steps.
# Names of columns that divide a year, with the fewest that a table must have.
HEADER_PARTS = {
    MONTH: ("month", 5),
    r"m?(?:0?[1-9]|1[0-2])": ("month", 12),
    r"q(?:tr|uarter)?\W*[1-4]|[1-4](?:\w\w)?\W*q\w*|i{1,3}|iv": ("quarter", 4),
}
NO_VALUE = r"-99(?:9*\.9+0*|9+(?:\.0*)?)"  # Climate tables fill a year with -99.99 or -999.
# They are tried in this order, because LOW and OPEN are tickers too.
BAR_FIELDS = (r"adj(?:usted)?[\W_]*close", "close", "adjusted", "high", "volume", "open", "low")


def unpivot(table: pd.DataFrame, times: list[str], layout: Layout) -> tuple[pd.DataFrame, Layout]:
    """If the header holds times, give each cell a row, with the columns `time` and `value`.

    `times` are the table's own columns of times. The layout that is returned reads the result.
    """
    if len(times) == 1 and (found := _parts_of_year(table, times[0], layout)):
        part, numbers = found
        long = _melted(table, numbers)
        long = long[~long["value"].astype("string").str.fullmatch(NO_VALUE)]
        long["time"] = from_parts({"year": long.pop(times[0]), part: long["time"]})
    elif not times and (across := date_headers(table.columns) or _numbered(table)):
        steps, order = _header_times(across, layout)
        ids = table.columns.drop(across)
        if months := [name for name in ids if mostly_matches(table[name], rf"{MONTH}$")]:
            long = _melted(without_totals(table, months), steps)
            long["time"] = from_parts({"year": long["time"].dt.year, "month": long.pop(months[0])})
        else:
            keys = layout.series_columns or _naming_columns(table[ids], layout)
            layout = replace(layout, series_columns=keys, date_order=order)
            labels = [name for name in ids if not layout.names(name) or name in keys]
            long = _melted(table.astype(dict.fromkeys(labels, "category")), steps)
    else:
        return table, layout
    return long, replace(layout, targets=layout.targets or ("value",))


def split_bars(table: pd.DataFrame, layout: Layout) -> dict[str, pd.DataFrame]:
    """A table for each ticker in names such as `AAPL.Close`, or else the one table, under `""`."""
    if set(map(plain, table.columns)) & {"target", *CLOSE_NAMES}:
        return {"": table}
    tickers: dict[str, dict[str, str]] = {}
    for name in table.columns:
        if field := next(filter(None, (re.search(f"(?i){x}", name) for x in BAR_FIELDS)), None):
            ticker = re.sub(r"^\d\. ", "", name.replace(field[0], "", 1)).strip(" ./_:-")
            tickers.setdefault(ticker, {})[name] = re.sub("(?i)^adjusted$", "Adj Close", field[0])
    bars = {
        ticker: fields
        for ticker, fields in tickers.items()
        if len(fields) > 2 and "close" in map(plain, fields.values())
    }
    columns = [name for fields in bars.values() for name in fields]
    if len(bars) > 1 and not any(map(layout.names, columns)):
        shared = [name for name in table.columns if name not in columns]
        return {
            ticker: table[[*shared, *fields]].rename(columns=fields)
            for ticker, fields in bars.items()
            if any(is_numeric(table[name]) for name in fields)
        }
    fields = next(iter(bars.values()), None) or _unnamed_close(table)
    closes = {x: y for x, y in fields.items() if "close" in y.lower() and not layout.names(x)}
    return {"": table.rename(columns=closes)}


def _unnamed_close(table: pd.DataFrame) -> dict[str, str]:
    """The close of bars that have no header, or that call it something else."""
    spelled = {plain(name): name for name in table.columns}
    if {"open", "high", "low"} <= spelled.keys() or {"o", "h", "l"} <= spelled.keys():
        names = [spelled[x] for x in ("last", "price", "c") if x in spelled]
        return dict.fromkeys(names[:1], "close")
    top = [pd.to_numeric(cells, errors="coerce") for _, cells in table.iloc[:200, :8].items()]
    numbers = np.array([cells.to_numpy(float, na_value=np.nan) for cells in top])
    for start in range(len(numbers) - 3 if len(table) > 1 else 0):
        four = numbers[start : start + 4]
        low, *inner, high = four.mean(1).argsort()
        opens, closes = four[sorted(inner)]
        is_bounded = np.mean((four[high] == four.max(0)) & (four[low] == four.min(0))) > 0.95
        is_narrow = (
            four[low].max() > four[high].min() and np.mean(four[high] < 1.5 * four[low]) > 0.5
        )
        # Under a header, these may be a day's temperatures, unless each bar opens where one closed.
        is_chained = abs(opens[1:] - closes[:-1]).mean() < abs(opens - closes).mean()
        if is_bounded and is_narrow and ("column1" in spelled or is_chained):
            return {table.columns[start + max(inner)]: "close"}
    return {}


def _parts_of_year(table: pd.DataFrame, time: str, layout: Layout) -> tuple[str, pd.Series] | None:
    """In a table with a row for each year, the month or the quarter of each column that is one."""
    if not mostly_matches(table[time], rf"{YEAR}(?:\.0)?$"):
        return None
    names = pd.Series({x: x for x in table.columns if x != time and not layout.names(x)}, dtype=str)
    if (unnamed := names[names.str.match(r"column \d")]).size == 12:
        return "month", pd.Series(range(1, 13), unnamed.index)
    for pattern, (part, fewest) in HEADER_PARTS.items():
        if len(found := names[names.str.fullmatch(pattern, case=False)]) >= fewest:
            numbers = part_numbers(found).drop_duplicates()
            gaps = numbers.diff().iloc[1:]
            if gaps.ne(1).sum() == gaps.lt(0).sum() == 1:  # As from July to June.
                raise ValueError(
                    f"its rows begin with {found.iloc[0]}, so they span two years: give each "
                    "calendar year a row"
                )
            # Where other languages' names lie between the known ones, the places give the months.
            starts = names.index.get_indexer(numbers.index) - numbers + 1
            if gaps.max() > 1 and starts.nunique() == 1 and starts.min() >= 0:
                months = names.index[starts.min() :][:12]
                return part, pd.Series(range(1, len(months) + 1), months)
            return part, numbers
    return None


def _numbered(table: pd.DataFrame) -> list[str]:
    """Columns such as `d_1, d_2, ...` that end a table, if an earlier column names the rows."""
    last = next((x for x in reversed(table.columns) if not re.fullmatch(TOTAL, x)), "")
    prefix = last.rstrip("0123456789")
    names = [name for name in table.columns if re.fullmatch(rf"{re.escape(prefix)}\d+", name)]
    names = names if names and is_numeric(table[names[0]]) else names[1:]  # M4 has names in V1.
    ids = table.columns.drop(names)
    has_ids = len(table) < len(names) and not ID_NAMES.isdisjoint(map(plain, ids))
    has_names = has_ids or not all(is_numeric(table[name]) for name in ids)
    is_distinct = has_names and not table[ids].duplicated().any()
    return names if len(names) >= MIN_NUMBERED and is_distinct else []


def _header_times(names: list[str], layout: Layout) -> tuple[pd.Series, str | None]:
    """Dates, years as in `1990 [YR1990]`, or step numbers as in `d_1`."""
    text = pd.Series(names, dtype="string", name="year")
    if not (layout.time_format or DATE.match(names[0]) or PERIOD.match(names[0])):
        numbers = text.str.extract(r"(\d+)")[0].rename("year")
        text = numbers if numbers.is_unique and not text.str.contains(r"\dM\d").any() else text
    try:
        times, order = read_times(text, layout.date_order, layout.time_format)
    except ValueError as error:
        raise ValueError(re.sub(r"^line \d+", "in the header", str(error))) from None
    return times.set_axis(names), order


def _naming_columns(ids: pd.DataFrame, layout: Layout) -> tuple[str, ...]:
    """The first column that tells all rows apart, or else each that tells more of them apart."""
    names = [x for x in ids.columns if plain(x) in ID_NAMES or not is_numeric(ids[x])]
    names = sorted(names or ids.columns, key=lambda name: ids[name].eq("").any())
    ids = ids[[name for name in names if not layout.names(name)]]
    distinct = len(ids.drop_duplicates())
    keys = [name for name in ids.columns if len(set(ids[name]) - {""}) == distinct][:1]
    for name in ids.columns:
        if not keys or len(ids[[*keys, name]].drop_duplicates()) > len(ids[keys].drop_duplicates()):
            keys.append(name)
    return tuple(keys)


def _melted(table: pd.DataFrame, times: pd.Series) -> pd.DataFrame:
    """A row for each filled cell of the columns that `times` is indexed by."""
    values = pd.concat([table[name] for name in times.index], ignore_index=True)
    if any("\\" in name for name in table.columns):  # Eurostat puts flags after its numbers.
        values = values.str.replace(r" [a-z]+$", "", regex=True)
    filled = np.flatnonzero(values.notna() & values.ne(""))
    columns, rows = np.divmod(filled, len(table))
    long = table.drop(columns=times.index).take(rows)
    return long.assign(time=times.array.take(columns), value=values.array.take(filled))
