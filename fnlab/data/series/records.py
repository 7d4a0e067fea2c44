"""Reading a file or a folder of files as records, each with a group, a time and numbers."""

import re
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from fnlab.data.folders import top_files
from fnlab.data.series.demand import demand
from fnlab.data.series.layout import (
    ID_NAMES,
    KEY_NAMES,
    Layout,
    are_closes,
    key_columns,
    target_columns,
)
from fnlab.data.series.names import DATE, YEAR, find, mostly_matches, plain
from fnlab.data.series.numbers import holds_labels, is_numeric, label_codes, read_numbers
from fnlab.data.series.reshaping import split_bars, unpivot
from fnlab.data.series.tables import tidy_table, without_totals
from fnlab.data.series.time_columns import join_times, time_columns
from fnlab.data.tables import format_suffix, is_table
from fnlab.data.tables.files import CSV, PARQUET, naming_errors


@dataclass(frozen=True)
class Records:
    """A table's rows, parsed but still in the file's order.

    Attributes:
        groups: Each row's group, which is a long table's key, the name of a folder's file, or `""`.
        times: Each row's time.
        values: `[rows, targets + covariates]`.
        targets: The columns to forecast.
        layout: The layout that was given, with the date order, the decimal mark and the key columns
            that were inferred.
        ignored: The columns that were not read.
    """

    groups: np.ndarray
    times: pd.Index
    values: np.ndarray
    targets: tuple[str, ...]
    layout: Layout
    ignored: tuple[str, ...] = ()

    def name(self, group: str, target: str) -> str:
        """The name of the series that one group has in one target column."""
        return f"{group}/{target}" if group and len(self.targets) > 1 else group or target


def data_files(path: Path) -> list[Path]:
    """The file itself, or the tables that lie directly in a folder."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files = [file for file in top_files(path) if not file.name.startswith("~")]  # Excel's locks.
    # Beside CSV or Parquet files, the others describe the data.
    tables = [file for file in files if format_suffix(file) in (*CSV, *PARQUET)]
    tables = tables or list(filter(is_table, files))
    if not (tables := tables or [file for file in files if format_suffix(file) == ".txt"]):
        raise ValueError(f"{path} holds no CSV, Excel, JSON or Parquet file")
    return tables


def read_records(path: Path | None, layout: Layout, ahead: bool = False) -> Records:
    """Parse the times, the series' names and the numbers of a table, or of a folder of tables.

    Args:
        path: A table's file, or a folder of them. None gives the built-in data.
        layout: Which columns to read.
        ahead: Whether the rows are future times, which have only the future covariates.

    Returns:
        The rows, for `to_panel`.

    Raises:
        ValueError: If a table is malformed or ambiguous. The message names the file.

    Example:
        >>> read_records(None, Layout(targets=("depot",))).values.shape
        (5040, 1)
    """
    if path is None:
        return _records(demand().reset_index(), layout, "", False, ahead)
    files = data_files(path)
    stems = {plain(symbol) for symbol in layout.symbols}
    if stems and stems <= {plain(_stem(file)) for file in files}:
        files = [file for file in files if plain(_stem(file)) in stems]
    parts, sources = [], []
    for file in files:
        for ticker, table in split_bars(tidy_table(file), layout).items():
            name, is_one_of_many = ticker or _stem(file), bool(ticker) or path.is_dir()
            with naming_errors(file):
                parts.append(_records(table, layout, name, is_one_of_many, ahead))
            layout = parts[-1].layout
            sources.append(file)
    first, times = parts[0], []
    for file, part in zip(sources, parts, strict=True):
        names = [[plain(name) for name in each.targets] for each in (part, first)]
        if names[0] != names[1] and max(map(len, names)) > 1:
            raise ValueError(f"{file} has other columns than {files[0].name}: name the --targets")
        times.append(_in_zone_of(part.times, first.times, file))
    groups = np.concatenate([part.groups for part in parts])
    if _are_shards(files, times) and groups[0] == _stem(files[0]):
        groups[:] = path.name if are_closes(first.targets) else ""
    values = np.concatenate([part.values for part in parts])
    ignored = tuple(dict.fromkeys(name for part in parts for name in part.ignored))
    return Records(groups, times[0].append(times[1:]), values, first.targets, layout, ignored)


def _stem(file: Path) -> str:
    return file.name[: file.name.lower().rfind(format_suffix(file))]


def _are_shards(files: list[Path], times: list[pd.Index]) -> bool:
    """Whether files are numbered parts of one table, which follow each other in time."""
    patterns = {re.sub(r"\d+", "", file.name) for file in files}
    spans = sorted((each.min(), each.max()) for each in times)
    return len(patterns) == 1 < len(files) and all(a[1] < b[0] for a, b in pairwise(spans))


def _in_zone_of(times: pd.Index, others: pd.Index, source: Path) -> pd.Index:
    """Convert `times` to the zone of `others`. Refuse them if they are of another kind."""
    zones = [getattr(each, "tz", None) for each in (times, others)]
    if times.dtype.kind != others.dtype.kind or (zones[0] is None) != (zones[1] is None):
        raise ValueError(f"{source} has times like {times[0]}, and the rest like {others[0]}")
    return pd.DatetimeIndex(times).tz_convert(zones[1]) if zones[1] else times


def _records(
    table: pd.DataFrame, given: Layout, stem: str, is_one_of_many: bool, ahead: bool
) -> Records:
    used = time_columns(table, given)
    table, layout = unpivot(without_totals(table, used), used, given)
    used = used if layout is given else ["time"]
    wanted = layout.future_covariates if ahead else (*layout.targets, *layout.covariates)
    columns = [find(name, table.columns) for name in wanted]
    if len(set(columns)) < len(columns) or set(map(plain, used)) & set(map(plain, layout.targets)):
        raise ValueError("a column is named twice among the times, targets and covariates")
    rest = table.drop(columns=[*used, *columns])
    # Other dates, such as the ends of periods, are neither keys nor values.
    dates = [name for name in rest.columns if mostly_matches(rest[name], DATE.pattern)]
    rest = rest.drop(columns=[name for name in dates if not layout.names(name)])
    if used:
        times, order = join_times(table[used], layout)
    else:
        times, order = _steps(rest, layout), layout.date_order
    shared = ahead and rest.columns.empty  # Times alone serve every series.
    keys = [] if shared else key_columns(rest, times, layout)
    if not (ahead or layout.targets):
        columns = (
            target_columns(rest.drop(columns=keys), times, bool(keys), table.columns[0]) + columns
        )
    targets = () if ahead else tuple(columns[: len(columns) - len(layout.covariates)])
    covariates = dict(zip(reversed(wanted), reversed(columns[len(targets) :]), strict=False))
    labels = {
        name: column
        for name, column in covariates.items()
        if plain(name) in map(plain, layout.categorical or ()) or holds_labels(table[column])
    }
    coded = {column: label_codes(table[column]) for column in labels.values()}
    numbers, decimal = read_numbers(table[columns].assign(**coded), layout.decimal)

    bars = len(targets) == 1 and are_closes(targets)
    name = stem if is_one_of_many or bars else ""
    groups = _group_names(table[keys]) if keys else np.array([name], object).repeat(len(table))
    found_keys = tuple(dict.fromkeys([*layout.found_keys, *keys]))
    layout = replace(given, date_order=order, decimal=decimal, found_keys=found_keys)
    layout = layout if ahead else replace(layout, categorical=tuple(labels) or None)
    ignored = tuple(name for name in rest.columns if name not in {*keys, *columns})
    return Records(groups, pd.Index(times), numbers.to_numpy(), targets, layout, ignored)


def _steps(table: pd.DataFrame, layout: Layout) -> pd.Series:
    """Number the rows of each series, in a table that has no times."""
    names = KEY_NAMES | ID_NAMES | set(map(plain, layout.series_columns))
    labels = [name for name in table.columns if not is_numeric(table[name]) or layout.names(name)]
    keys = [name for name in table.columns if plain(name) in names and not table[name].is_unique]
    years = [x for x in table.columns[:3] if mostly_matches(table[x], f"{YEAR}$")]
    years = [x for x in years if table[x].is_monotonic_increasing and not table[x].is_unique]
    for name in labels + years:
        if name not in keys and mostly_matches(table[name], r".*\d"):
            raise ValueError(
                f"no column has times. If {name} does, give --time_column and --time_format. If it "
                "names the series, give --series_columns"
            )
    if keys:
        return table.groupby(keys, dropna=False).cumcount()
    return table.index.to_series() - table.index[0]  # An empty line is a missing value.


def _group_names(keys: pd.DataFrame) -> np.ndarray:
    """Each row's keys, joined by slashes. Names that look the same are the same."""
    codes = keys.groupby(list(keys), sort=False, dropna=False).ngroup()
    distinct = keys[~codes.duplicated().to_numpy()].astype("string").fillna("")
    if (blank := distinct.eq("").all(axis=1)).any():
        raise ValueError(f"line {blank.idxmax()} names no series under {keys.columns[0]}")
    names = reduce(lambda a, b: a + "/" + b, (cells for _, cells in distinct.items()))
    return names.str.normalize("NFC").str.replace("\u00a0", " ").to_numpy(object)[codes]
