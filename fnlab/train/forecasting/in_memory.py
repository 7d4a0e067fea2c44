"""Series that are given in memory, as a file that `--data` reads."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch

from fnlab.data.series.names import DATE, NUMBER, PERIOD, TIME_NAMES, plain
from fnlab.data.series.tables import with_plain_types

EXPECTED = "give series as a DataFrame, a dict of columns, or an array with a row for each step"
# The reader takes the times from a column of this name only if no other column has them, and
# never forecasts it.
ROW_NUMBER = "index"


def write_table(data: Any, folder: Path) -> Path:
    """Write a `DataFrame`, a `Series`, a dict of columns, or an array with a row for each step.

    Parquet keeps the types of the columns, and the time zone.
    """
    if isinstance(data, str):
        (path := folder / "series.csv").write_text(data, encoding="utf-8")
        return path
    table = _with_index_as_columns(_with_named_columns(_as_frame(data)))
    if table.columns.has_duplicates:
        raise ValueError(f"two columns are named {table.columns[table.columns.duplicated()][0]!r}")
    with_plain_types(table).to_parquet(path := folder / "series.parquet", index=False)
    return path


def _as_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, torch.Tensor):
        data = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
    elif hasattr(data, "to_pandas"):  # A table of Arrow, Polars or Hugging Face's datasets.
        data = data.to_pandas()
    try:
        return pd.DataFrame(data)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{EXPECTED}: this {type(data).__name__} is not one ({error})") from None


def _with_named_columns(table: pd.DataFrame) -> pd.DataFrame:
    # Numbered columns may be a user's ids, which pandas also stores as a range.
    if table.columns.name is None and list(table.columns) == list(range(table.shape[1])):
        return table.rename(columns=lambda i: f"series {i + 1}")
    names = ["/".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in table.columns]
    return table.set_axis([name.strip("/") for name in names], axis=1)


def _with_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """The table with a column for each level of its index, unless that only numbers the rows."""
    columns = table.reset_index(drop=True)
    for position in reversed(range(table.index.nlevels)):
        level = pd.Series(table.index.get_level_values(position))
        is_last = position == table.index.nlevels - 1
        if level.name is not None:
            name = str(level.name)
        elif is_last and level.dtype.kind in "iu":
            if not (table.index.is_unique and _has_no_times(table)):
                continue
            name = ROW_NUMBER
        elif _holds_dates(level) or (is_last and level.astype(str).str.match(NUMBER.pattern).all()):
            name = ROW_NUMBER if "time" in columns else "time"
        else:
            name = f"level {position}" if "series" in columns else "series"
        # After `set_index(drop=False)` the column is there already.
        if not (name in columns and level.equals(columns[name])):
            columns.insert(0, name, level, allow_duplicates=True)
    return columns


def _holds_dates(cells: pd.Series) -> bool:
    is_period = isinstance(cells.dtype, pd.PeriodDtype)
    return is_period or bool(cells[:1].astype(str).str.match(DATE.pattern, case=False).any())


def _has_no_times(table: pd.DataFrame) -> bool:
    """Whether the table has only numbers, and no header names a time or is a date."""
    return all(dtype.kind in "biuf" for dtype in table.dtypes) and not any(
        plain(name) in TIME_NAMES or DATE.match(name) or PERIOD.match(name)
        for name in map(str, table)
    )
