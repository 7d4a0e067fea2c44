"""Finding which columns of a table hold the times, the series' names and the values."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fnlab.data.series.names import PARTS, find, part_of, plain
from fnlab.data.series.numbers import is_flag, is_numeric

KEY_NAMES = {
    "series", "symbol", "ticker", "name", "item", "store", "shop", "sku", "product", "key",
    "dept", "station", "sensor", "site", "variable", "region", "country", "category",
}  # fmt: skip
ID_NAMES = {"id", "uniqueid", *(f"{name}{end}" for name in KEY_NAMES for end in ("id", "nbr"))}
CERTAIN_KEY_NAMES = {"series", "symbol", "ticker", *ID_NAMES}
VALUE_NAMES = ("target", "obsvalue", "y", "value")
CLOSE_NAMES = ("adjclose", "adjustedclose", "close", "closelast")
COUNTER_NAMES = {
    "no", "nr", "row", "rowid", "rownum", "rownumber", "rownames", "sno",
    "srno", "idx", "timeidx", "instant", "obs", "record", "unnamed0", "",
}  # fmt: skip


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
        categorical: The covariates whose values are labels. Those that hold text are added. Each
            label is read as a code, which is the same in every file.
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
    categorical: tuple[str, ...] | None = None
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

    def names(self, column: str) -> bool:
        """Whether a column is given as a target, a covariate or a key."""
        return plain(column) in map(plain, (*self.targets, *self.covariates, *self.series_columns))


def key_columns(table: pd.DataFrame, times: pd.Series, layout: Layout) -> list[str]:
    """The columns that tell the series apart. `table` has only the columns not yet assigned."""
    if layout.series_columns:
        return [find(name, table.columns) for name in layout.series_columns]
    known = {plain(name): place for place, name in enumerate(layout.found_keys)}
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
    keys = [name for name in table.columns if name in keys]
    # A series keeps its name in a later table whose columns come in another order.
    return sorted(keys, key=lambda name: known.get(plain(name), len(known)))


def target_columns(table: pd.DataFrame, times: pd.Series, long: bool, first: str) -> list[str]:
    """The closing price of bars, a long table's value, or else every column of measurements.

    `first` is the file's first column, which often numbers the rows.
    """
    numeric = [
        name
        for name in table.columns
        if is_numeric(table[name]) and plain(name) not in ID_NAMES | {"index", "unnamed1"}
    ]
    spelled = {plain(name): name for name in numeric}
    preferred = (*CLOSE_NAMES, *(VALUE_NAMES if long else VALUE_NAMES[:2]))
    measured = [name for name in numeric if not _describes_rows(table[name], times, first)]
    measured = measured or [x for x in numeric if plain(x) not in {"year", *COUNTER_NAMES}]
    if not measured:
        raise ValueError("no column holds numbers to forecast")
    return [spelled[name] for name in preferred if name in spelled][:1] or measured


def are_closes(targets: Iterable[str]) -> bool:
    return all(plain(name) in CLOSE_NAMES for name in targets)


def _describes_rows(cells: pd.Series, times: pd.Series, first: str) -> bool:
    """Whether a column of numbers counts the rows, restates their times or gives their place."""
    name = plain(str(cells.name))
    numbers = pd.to_numeric(cells.iloc[:200], errors="coerce").to_numpy(float, na_value=np.nan)
    is_whole, gaps = not np.any(numbers > np.floor(numbers)), np.diff(numbers, prepend=np.nan)
    counts_up = np.mean(gaps == 1) > 0.8
    if name in COUNTER_NAMES or (cells.name == first and counts_up):
        return bool(is_whole and (counts_up or len(set(numbers)) == len(numbers)))
    if part := part_of(cells):
        return is_whole and not np.any(numbers > PARTS[part][0])
    if name in ("latitude", "longitude", "elevation"):
        return bool(np.mean(gaps == 0) > 0.8)
    if times.dtype.kind != "M" or not numbers.min() > 1000:
        return False
    return bool(np.all(abs(numbers - times.iloc[:200].dt.year.to_numpy()) <= 1))


def _names_series(cells: pd.Series, times: pd.Series) -> bool:
    """Whether labels that never share a time name series, rather than kinds of day in one."""
    name, distinct = plain(str(cells.name)), cells.nunique()
    stretches = 1 + np.count_nonzero(np.diff(pd.factorize(cells)[0][times.argsort()]))
    return (
        distinct == 1 or name in CERTAIN_KEY_NAMES or (name != "category" and stretches == distinct)
    )
