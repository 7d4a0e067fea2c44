"""Reading a file or a folder of files as records, each with a group, a time and numbers."""

from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from fnlab.data.folders import top_files
from fnlab.data.series.demand import demand
from fnlab.data.series.layout import (
    CLOSE_NAMES,
    Layout,
    find,
    key_columns,
    target_columns,
    time_cells,
)
from fnlab.data.series.numbers import read_numbers
from fnlab.data.series.tables import SUFFIXES, plain, read_table
from fnlab.data.series.times import read_times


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
    tables = [file for file in files if file.suffix.lower() in SUFFIXES]
    # Beside other tables, a text file is a README.
    if not (tables := [file for file in tables if file.suffix.lower() != ".txt"] or tables):
        raise ValueError(f"{path} holds no CSV or Parquet file")
    return tables


def read_records(path: Path | None, layout: Layout, ahead: bool = False) -> Records:
    """Parse the times, the series' names and the numbers of a table, or of a folder of tables.

    Args:
        path: A CSV or Parquet file, or a folder of them. None gives the built-in data.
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
    if stems and stems <= {plain(file.stem) for file in files}:
        files = [file for file in files if plain(file.stem) in stems]
    parts = []
    for file in files:
        try:
            parts.append(_records(read_table(file), layout, file.stem, path.is_dir(), ahead))
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
        layout = parts[-1].layout
    first, times = parts[0], []
    for file, part in zip(files, parts, strict=True):
        its_targets, first_targets = (
            [plain(name) for name in each.targets] for each in (part, first)
        )
        if its_targets != first_targets and max(len(its_targets), len(first_targets)) > 1:
            raise ValueError(f"{file} has other columns than {files[0].name}: name the --targets")
        times.append(_in_zone_of(part.times, first.times, file))
    groups = np.concatenate([part.groups for part in parts])
    values = np.concatenate([part.values for part in parts])
    ignored = tuple(dict.fromkeys(name for part in parts for name in part.ignored))
    return Records(groups, times[0].append(times[1:]), values, first.targets, layout, ignored)


def _in_zone_of(times: pd.Index, others: pd.Index, source: Path) -> pd.Index:
    """Convert `times` to the zone of `others`. Refuse them if they are of another kind."""
    zones = [getattr(each, "tz", None) for each in (times, others)]
    if times.dtype.kind != others.dtype.kind or (zones[0] is None) != (zones[1] is None):
        raise ValueError(f"{source} has times like {times[0]}, and the rest like {others[0]}")
    return pd.DatetimeIndex(times).tz_convert(zones[1]) if zones[1] else times


def _records(
    table: pd.DataFrame, layout: Layout, stem: str, in_folder: bool, ahead: bool
) -> Records:
    cells, used = time_cells(table, layout)
    if len(table) > 1 and plain(str(cells.iloc[-1])) in ("total", "grandtotal", "sum"):
        table, cells = table.iloc[:-1], cells.iloc[:-1]
    times, order = read_times(cells, layout.date_order)
    wanted = layout.future_covariates if ahead else (*layout.targets, *layout.covariates)
    columns = [find(name, table.columns) for name in wanted]
    if len({*columns, *used}) < len(columns) + len(used):
        raise ValueError("a column is named twice among the times, targets and covariates")
    rest = table.drop(columns=[*used, *columns])
    shared = ahead and rest.columns.empty  # Times alone serve every series.
    keys = [] if shared else key_columns(rest, times, layout)
    if not (ahead or layout.targets):
        columns = target_columns(rest.drop(columns=keys), bool(keys)) + columns
    targets = () if ahead else tuple(columns[: len(columns) - len(layout.covariates)])
    numbers, decimal = read_numbers(table[columns], layout.decimal)

    bars = len(targets) == 1 and plain(targets[0]) in CLOSE_NAMES
    groups = pd.Series(stem if in_folder or bars else "", table.index, "string")
    if keys:
        first, *others = (_label(table[key]) for key in keys)
        groups = reduce(lambda a, b: a + "/" + b, others, first)
        if (first == "").any():
            raise ValueError(f"line {(first == '').idxmax()} names no series under {keys[0]}")
    found_keys = tuple(dict.fromkeys([*layout.found_keys, *keys]))
    layout = replace(layout, date_order=order, decimal=decimal, found_keys=found_keys)
    ignored = tuple(name for name in rest.columns if name not in {*keys, *columns})
    values = numbers.to_numpy()
    return Records(groups.to_numpy(object), pd.Index(times), values, targets, layout, ignored)


def _label(cells: pd.Series) -> pd.Series:
    """Names that look the same are the same."""
    return cells.astype("string").fillna("").str.normalize("NFC").str.replace("\u00a0", " ")
