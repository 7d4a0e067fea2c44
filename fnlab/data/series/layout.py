"""Finding which columns of a table hold the times, the series' names and the values."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fnlab.data.series.numbers import is_flag, is_numeric
from fnlab.data.series.tables import DATE, TIME_NAMES, plain, refuse_dates_across

KEY_NAMES = {
    "series", "symbol", "ticker", "name", "item", "store", "shop", "sku", "product", "key",
    "dept", "station", "sensor", "site", "variable", "region", "country", "category",
}  # fmt: skip
ID_NAMES = {"id", "uniqueid", *(f"{name}{end}" for name in KEY_NAMES for end in ("id", "nbr"))}
CERTAIN_KEY_NAMES = {"series", "symbol", "ticker", *ID_NAMES}
VALUE_NAMES = ("target", "y", "value")
CLOSE_NAMES = ("adjclose", "adjustedclose", "close", "closelast")
HOUR_NAMES = {"hour", "hr", "hourofday", "hourending", "stunde", "heure", "hora"}
MIDNIGHT = r"[ T](?:0?0:00(?::00)?|12:00(?::00)? AM)$"
TIME_PARTS = ("year", "month", "day", "hour", "minute")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What to read from a table. Whatever is left out is inferred from the table.

    Letter case and punctuation do not matter in a column's name.

    Attributes:
        time_column: The column of times, or several that hold their parts.
        time_format: How the times are spelled, as for `strptime`, with `%q` for a quarter. Several
            columns are joined by spaces.
        series_columns: In a long table, the columns that say which series a row belongs to.
        targets: The columns to forecast.
        past_covariates: Further inputs that are known only for the past.
        future_covariates: Further inputs that are known ahead of time.
        symbols: The series to keep. By default all are kept.
        date_order: `"dmy"`, `"mdy"` or `"ymd"`, for dates that do not show their order.
        decimal: `"."` or `","`, for numbers that do not show their decimal mark.
        timezone: The zone of times that have no offset, in which days and sessions are counted.
        missing: `"mask"` treats a step with no value as unknown. `"zero"` reads it as 0, up to the
            end of the data.
        prices: If true, a holiday is not a step. If false, it is a step with a missing value. By
            default it is true for a column of closing prices.
        found_keys: The columns that named the series in a run's training data. They do so in any
            later table that has them.

    Example:
        >>> Layout(past_covariates=("rain",), future_covariates=("offer",)).covariates
        ('rain', 'offer')
    """

    time_column: str | tuple[str, ...] | None = None
    time_format: str | None = None
    series_columns: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    past_covariates: tuple[str, ...] = ()
    future_covariates: tuple[str, ...] = ()
    symbols: tuple[str, ...] = ()
    date_order: str | None = None
    decimal: str | None = None
    timezone: str | None = None
    missing: str = "mask"
    prices: bool | None = None
    found_keys: tuple[str, ...] = ()

    @property
    def covariates(self) -> tuple[str, ...]:
        """The past covariates, and then the future ones."""
        return (*self.past_covariates, *self.future_covariates)


def find(wanted: str, names: Iterable[str], kind: str = "column") -> str:
    """The name as written, or else the only one that differs in case or punctuation alone."""
    names = list(names)
    alike = [wanted] if wanted in names else [n for n in names if plain(n) == plain(wanted)]
    if len(alike) != 1:
        listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
        raise ValueError(f"there is no {kind} {wanted!r} among {listed}")
    return alike[0]


def time_cells(table: pd.DataFrame, layout: Layout) -> tuple[pd.Series, list[str]]:
    """The times, joined if they are spread over several columns, and those columns."""
    spelled = {plain(name): name for name in table.columns}
    dates = [name for name in table.columns if _mostly_matches(table[name], DATE.pattern)]
    if layout.time_column:
        given = layout.time_column
        found = [find(x, table.columns) for x in ((given,) if isinstance(given, str) else given)]
    elif not dates and {"year", "month"} <= spelled.keys():
        parts = {part: spelled[part] for part in TIME_PARTS if part in spelled}
        default = {"day": "1", "hour": "0", "minute": "0"}
        cells = default | {part: table[name].astype("string") for part, name in parts.items()}
        padded = pd.DataFrame(cells).astype("string").apply(lambda part: part.str.zfill(2))
        year, month, day, hour, minute = (padded[part] for part in TIME_PARTS)
        joined = year + "-" + month + "-" + day + " " + hour + ":" + minute
        return joined.rename(parts["year"]), list(parts.values())
    else:
        named = [name for name in dates or table.columns if plain(name) in TIME_NAMES]
        found = named or dates
    if len(found) > 1:
        found = [name for name in found if not _mostly_matches(table[name], r"\d\d?:\d\d")]
        found = [name for name in found if plain(name) != "index"]
    if len(found) != 1:
        refuse_dates_across(table.columns)
        cause = f"{' and '.join(found)} may each hold the times" if found else "no column has times"
        raise ValueError(f"{cause}: name one of {', '.join(table.columns[:12])} with --time_column")
    times = table[found[0]]
    hours = [name for name in table.columns if _mostly_matches(table[name], r"\d\d?:\d\d")]
    if len(hours) == 1 and not _mostly_matches(times.astype("string"), r".*\d:\d\d"):
        return (times.astype("string") + " " + table[hours[0]]).rename(found[0]), found + hours
    used = found + [name for name in dates if name not in found]
    if hour := _hour_column(table, times, layout):
        days = times.astype("string").str.replace(MIDNIGHT, "", regex=True)
        numbers = table[hour].astype("string").str.removesuffix(".0").replace("", None)
        times = (days + " " + numbers.str.zfill(2) + ":00").rename(found[0])
        if plain(hour) not in map(plain, layout.covariates):
            used.append(hour)
    return times, used


def key_columns(table: pd.DataFrame, times: pd.Series, layout: Layout) -> list[str]:
    """The columns that tell the series apart. `table` has only the columns not yet assigned."""
    if layout.series_columns:
        return [find(name, table.columns) for name in layout.series_columns]
    known = {plain(name) for name in layout.found_keys}
    keys = [name for name in table.columns if plain(name) in known]

    def repeats(names: list[str]) -> int:
        return int(pd.concat([times, table[names]], axis=1).duplicated().sum())

    named = [name for name in table.columns if plain(name) in KEY_NAMES | ID_NAMES]
    labels = [
        name for name in table.columns if not (is_numeric(table[name]) or is_flag(table[name]))
    ]
    for name in dict.fromkeys(named + labels):
        distinct, before = table[name].nunique(), repeats(keys)
        if name in keys or (distinct > max(1, len(table) / 2) and times.nunique() > 1):
            continue  # It is a key already, or it differs in most rows, as a remark does.
        # A few repeated times are mistakes. Many are what a long table looks like.
        separates = repeats([*keys, name]) < before
        if separates and before >= len(table) / 10:
            keys.append(name)
        elif name in named and name not in labels and plain(name) not in ID_NAMES:
            if distinct == 1:  # Such as the number of the only store.
                keys.append(name)
        elif name in named and not keys and (separates or _names_series(table[name], times)):
            keys.append(name)
    return [name for name in table.columns if name in keys]


def target_columns(table: pd.DataFrame, long: bool) -> list[str]:
    """The closing price of bars, a long table's value, or else every column of numbers."""
    numeric = [
        name
        for name in table.columns
        if is_numeric(table[name]) and plain(name) not in ID_NAMES | {"index", "unnamed1"}
    ]
    if not numeric:
        raise ValueError("no column holds numbers to forecast")
    spelled = {plain(name): name for name in numeric}
    preferred = (*CLOSE_NAMES, *(VALUE_NAMES if long else VALUE_NAMES[:1]))
    return [spelled[name] for name in preferred if name in spelled][:1] or numeric


def are_closes(targets: Iterable[str]) -> bool:
    return all(plain(name) in CLOSE_NAMES for name in targets)


def _hour_column(table: pd.DataFrame, times: pd.Series, layout: Layout) -> str | None:
    """The column that numbers the hours of each day, if the times are days that repeat."""
    names = HOUR_NAMES - {plain(name) for name in (*layout.targets, *layout.series_columns)}
    for name in (name for name in table.columns if plain(name) in names):
        days = times.astype("string").str.replace(MIDNIGHT, "", regex=True)
        numbered = _mostly_matches(table[name].astype("string"), r"(?:[01]?\d|2[0-4])(?:\.0)?$")
        if numbered and days.nunique() < max(2, len(days)) and not days.str.contains(":").any():
            return name
    return None


def _names_series(cells: pd.Series, times: pd.Series) -> bool:
    """Whether labels that never share a time name series, rather than kinds of day in one."""
    name, distinct = plain(str(cells.name)), cells.nunique()
    stretches = 1 + np.count_nonzero(np.diff(pd.factorize(cells)[0][times.argsort()]))
    return (
        distinct == 1 or name in CERTAIN_KEY_NAMES or (name != "category" and stretches == distinct)
    )


def _mostly_matches(cells: pd.Series, pattern: str) -> bool:
    if cells.dtype.kind != "O":
        return cells.dtype.kind == "M" and pattern == DATE.pattern
    return cells.iloc[:200].str.match(f"(?:{pattern})", case=False).mean() >= 0.5
