"""Series that are given in memory, as a file that `--data` reads."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch


def write_table(data: Any, folder: Path) -> Path:
    """Write a `DataFrame`, a `Series`, a dict of columns, or an array with a row for each step.

    Parquet keeps the types of the columns, and the time zone.
    """
    if isinstance(data, str):
        (path := folder / "series.csv").write_text(data, encoding="utf-8")
        return path
    table = pd.DataFrame(data.numpy(force=True) if isinstance(data, torch.Tensor) else data)
    if isinstance(table.columns, pd.RangeIndex):  # The columns have no names.
        table = table.rename(columns=lambda i: f"series {i + 1}")
        if isinstance(data, np.ndarray | torch.Tensor | list) or isinstance(
            table.index, pd.RangeIndex
        ):
            table = table.rename_axis("step")
    if table.index.name is None and table.index.nlevels == 1 and table.index.dtype.kind not in "iu":
        table = table.rename_axis("time")
    table = table.reset_index(drop=not any(table.index.names), allow_duplicates=True)
    names = ["/".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in table.columns]
    table = table.set_axis([name.strip("/") for name in names], axis=1)
    if table.columns.has_duplicates:
        raise ValueError(f"two columns are named {table.columns[table.columns.duplicated()][0]!r}")
    others = [name for name, dtype in table.dtypes.items() if dtype.kind not in "biufM"]
    table.astype(dict.fromkeys(others, "string")).to_parquet(path := folder / "series.parquet")
    return path
