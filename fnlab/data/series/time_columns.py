"""Finding the columns that hold a table's times, and joining them into one."""

import re

import numpy as np
import pandas as pd

from fnlab.data.series.dates import four_digit_years
from fnlab.data.series.layout import ID_NAMES, Layout
from fnlab.data.series.names import (
    DATE,
    MONTHS,
    PARTS,
    TIME_NAMES,
    YEAR,
    YEAR_IN_TEXT,
    date_headers,
    find,
    mostly_matches,
    part_of,
    plain,
    refuse_any,
)
from fnlab.data.series.times import read_times

CLOCK = r"\d\d?:\d\d"
DIGITS_CLOCK = r"(?:(?:[01]?\d|2[0-4])?(?:[0-5]\d){1,2}|0+)$"  # 930, 0930 or 093000.
DIGITS_STAMP = rf"{YEAR}[01]\d[0-3]\d(?:\d\d)*$|1\d{{9}}(?:\d{{3}})*$"  # 20240131, or an epoch.
MIDNIGHT = r"[ T](?:0?0:00(?::00)?|12:00(?::00)? AM)$"
# The parts that make a date together with the year, finest first.
DATE_PARTS = (("month", "day"), ("dayofyear",), ("month",), ("week",), ("quarter",))


def time_columns(table: pd.DataFrame, layout: Layout) -> list[str]:
    """The columns that together give each row's time. A table may have none."""
    given = [layout.time_column] if isinstance(layout.time_column, str) else layout.time_column
    found = [find(name, table.columns) for name in given or ()]
    if len(found) > 1:
        return found
    taken = {plain(name) for name in (*layout.targets, *layout.series_columns)}
    # Among very many columns, times with no telling name lie at one of the ends.
    taken |= set(map(plain, table.columns[32:-32])) - TIME_NAMES
    table = table[[name for name in table.columns if plain(name) not in taken or name in found]]
    dates = [] if found else _date_columns(table)
    parts = _part_columns(table)
    if parts and not dates and set(found) <= set(parts):
        found = parts
    elif not found:
        named = [name for name in table.columns if plain(name) in TIME_NAMES]
        named = [x for x in named if mostly_matches(table[x], r".*\d")]
        named = [x for x in named if not mostly_matches(table[x], CLOCK)] or named
        found = [name for name in dates if name in named] or dates or named
        found = [name for name in found if plain(name) != "index"] or found
        if len(found) > 1 and _is_digits_clock(table, found[0], found[1]):
            found.pop(1)
        if len(found) > 1:
            raise ValueError(
                f"{' and '.join(found)} may each hold the times: name one with --time_column"
            )
    if not (found := found or _unnamed_times(table)):
        return []
    return found + _clock_columns(table.drop(columns=found[1:]), found[0])


def join_times(table: pd.DataFrame, layout: Layout) -> tuple[pd.Series, str | None]:
    """Parse the columns of a time, as `read_times` parses one."""
    first, *others = (cells for _, cells in table.items())
    if layout.time_format and first.dtype.kind != "M":
        texts = table.iloc[:, 1:].astype("string")
        cells = first.astype("string").str.cat(texts, sep=" ") if others else first
        return read_times(cells, layout.date_order, layout.time_format)
    if not others:
        return read_times(first, layout.date_order)
    parts = {part_of(table[name]) or name: table[name] for name in table.columns}
    if "year" in parts:
        first = from_parts(parts)
        others = [parts[x] for x in parts if x in ("hour", "minute") or x not in PARTS]
        if not others:
            return first, layout.date_order
    if not mostly_matches(first, DATE.pattern + r"|\d{6}") or len(others) > 2:
        raise ValueError(f"say how {' and '.join(table.columns)} spell a time with --time_format")
    days = first.astype("string").str.replace(MIDNIGHT, "", regex=True)
    return read_times(
        (days + " " + _clock_text(*others)).rename(table.columns[0]), layout.date_order
    )


def from_parts(parts: dict[str, pd.Series]) -> pd.Series:
    """The dates that a year gives with a quarter, a month, an ISO week or a day."""
    numbers = {x: part_numbers(cells) for x, cells in parts.items() if x in PARTS}
    year = numbers["year"]
    if year.max() < 100:
        year = four_digit_years(year).astype(int)
    if "week" in numbers and "month" not in numbers:
        weeks = year.astype("string") + "-W" + numbers["week"].astype("string")
        return read_times(weeks, None)[0]
    month = numbers.get("month", 3 * numbers.get("quarter", 1) - 2)
    fields = pd.DataFrame({"year": year, "month": month, "day": numbers.get("day", 1)})
    dates = pd.to_datetime(fields, errors="coerce").dt.as_unit("us")
    if (wrong := dates.isna()).any():
        cells = ", ".join(str(cells[wrong].iloc[0]) for cells in parts.values())
        raise ValueError(f"line {wrong.idxmax()}: {cells} is not a date")
    return dates + (numbers.get("dayofyear", 1) - 1) * np.timedelta64(1, "D")


def part_numbers(cells: pd.Series) -> pd.Series:
    """The number in cells such as 3, Q3, III, M03 or March."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    text = pd.Series(distinct).astype("string").str.lower().str.removesuffix(".0")
    text = text.replace({f"^{name}.*": str(i) for i, name in enumerate(MONTHS, 1)}, regex=True)
    text = text.replace({"i": "1", "ii": "2", "iii": "3", "iv": "4"})
    numbers = text.str.extract(r"^\D*(\d{1,4})\D*$")[0].astype(float).iloc[codes]
    refuse_any(cells, numbers.isna(), f"is not a {cells.name}")
    return numbers.set_axis(cells.index).astype(int)


def _clock_text(cells: pd.Series, minutes: pd.Series | None = None) -> pd.Series:
    """Times of day with colons, from hours, hours and minutes, or digits such as 930 or 093000."""
    text = cells.astype("string").str.removesuffix(".0").replace("", None)
    if mostly_matches(text, CLOCK):
        return text
    if minutes is not None:
        return text.str.zfill(2) + ":" + _clock_text(minutes).str[:2]
    width = min(6, (int(text.str.len().max()) + 1) // 2 * 2)
    text = text.str.zfill(width).str.pad(6, "right", "0")
    return text.str[:2] + ":" + text.str[2:4] + (":" + text.str[4:] if width > 4 else "")


def _date_columns(table: pd.DataFrame) -> list[str]:
    """The columns of dates, but for those that tell when the data was published."""
    dates = [name for name in table.columns if mostly_matches(table[name], DATE.pattern)]
    dates = dates or [
        x for x in table.columns if plain(x) == "date" and mostly_matches(table[x], r"\d{5}")
    ]
    has_others = len(dates) > 1 or any(plain(name) in TIME_NAMES for name in table.columns)
    stamps = [
        name
        for name in dates
        if plain(name) not in TIME_NAMES
        and ("update" in plain(name) or table[name].nunique() == 1 < len(table))
    ]
    return [name for name in dates if not (has_others and name in stamps)]


def _part_columns(table: pd.DataFrame) -> list[str]:
    """The columns of a year and of finer parts, such as a month and a day."""
    columns = {part_of(table[name]): name for name in reversed(table.columns)}
    finer = next((parts for parts in DATE_PARTS if set(parts) <= columns.keys()), ())
    return [columns[part] for part in ("year", *finer)] if finer and "year" in columns else []


def _unnamed_times(table: pd.DataFrame) -> list[str]:
    """A column of text with years in it, or a leading one of numbers that count up as times do."""
    if date_headers(table.columns):
        return []
    top = table.iloc[: np.clip(len(table) // 2, 4, 200)]  # The last rows may be notes.
    for name in top.columns:
        if mostly_matches(top[name], YEAR_IN_TEXT.pattern) and top[name].nunique() > 1:
            return [name]
    for name in top.columns[: min(2, top.shape[1] - 1)]:
        numbers = pd.to_numeric(top[name], errors="coerce").astype(float)
        gaps = numbers.drop_duplicates().diff().iloc[1:]
        is_even = len(gaps) > 1 and gaps.eq(gaps.median()).mean() > 0.5
        is_row_number = numbers.is_unique and name == top.columns[0] and plain(name) not in ID_NAMES
        is_counter = is_even and (is_row_number or numbers.min() > 1700)
        is_sorted = min(gaps.gt(0).sum(), gaps.lt(0).sum()) <= len(gaps) / 10
        is_stamp = is_sorted and mostly_matches(top[name], DIGITS_STAMP)
        if (is_counter or is_stamp) and (numbers % 1 == 0).all():
            return [name]
    return []


def _clock_columns(table: pd.DataFrame, date: str) -> list[str]:
    """The columns that give the time of day, if the dates have none."""
    days = (re.sub(MIDNIGHT, "", str(cell)) for cell in table[date].iloc[:200])
    if any(re.search(CLOCK, day) for day in days):
        return []
    clocks = [x for x in table.columns if x != date and mostly_matches(table[x], CLOCK)]
    if len(clocks) == 1:
        return clocks
    parts = {part_of(table[name]): name for name in table.columns if name != date}
    repeats = "hour" in parts and table[date].nunique() < max(2, len(table))
    if repeats and mostly_matches(table[parts["hour"]], r"\d{1,4}(?:\.0)?$"):
        return [parts[part] for part in ("hour", "minute") if part in parts]
    return [name for name in table.columns if _is_digits_clock(table, date, name)][:1]


def _is_digits_clock(table: pd.DataFrame, date: str, name: str) -> bool:
    """Whether a column such as `time` has hours and minutes with no colon, for repeating dates."""
    if name == date or plain(name) not in ("time", "hhmm", "hhmmss", "column2"):
        return False
    text = table[name].iloc[:200].astype("string")
    is_needed = table[date].iloc[:200].duplicated().any() and text.str.len().max() > 2
    return bool(text.str.match(DIGITS_CLOCK).all() and (is_needed or text.str.match("0+$").all()))
