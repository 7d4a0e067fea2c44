"""Tables as CSV, written where they harm no input."""

import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from fnlab.core.files import write_text

# The header of a forecast or of a rolling backtest, or nothing in an empty file.
HEADER = re.compile(
    rb"((series,time|unique_id,ds),(cutoff,\w+,)?mean(,q[\d.e-]+)+(,naive,[,\w]+)?\n)?"
)
CONVENTIONS = {"fnlab": {}, "nixtla": {"series": "unique_id", "time": "ds", "actual": "y"}}


def in_convention(table: pd.DataFrame, convention: str, data: Any) -> pd.DataFrame:
    """Rename the columns. A `unique_id` gets the values that it has in `data`, so they can join."""
    if convention not in CONVENTIONS:
        raise ValueError(f"the convention is {' or '.join(CONVENTIONS)}, got {convention!r}")
    table = table.rename(columns=CONVENTIONS[convention])
    if isinstance(data, pd.DataFrame) and "unique_id" in data and "unique_id" in table:
        ids = data["unique_id"].drop_duplicates()
        places = pd.Index(ids.astype(str)).get_indexer(pd.Index(table["unique_id"]))
        if (places >= 0).all():
            table["unique_id"] = ids.array[places]
    return table


def to_csv(table: pd.DataFrame) -> str:
    """A name that a spreadsheet would run as a formula gets an apostrophe, which keeps it text."""
    names = table.iloc[:, 0].str.replace(r"^([=@\t\r]|[-+](?![\d.]+$))", r"'\1", regex=True)
    return table.assign(**{table.columns[0]: names}).to_csv(index=False, lineterminator="\n")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, to_csv(table))


def require_apart(out: Path, *inputs: str | os.PathLike[str] | None) -> None:
    """Refuse to write over anything but an earlier forecast, or into a folder of series."""
    if out.is_dir():
        raise ValueError(f"--out {out} is a folder: name a file")
    for source in (Path(each) for each in inputs if each and Path(each).exists()):
        if any(place.exists() and place.samefile(source) for place in (out, out.parent)):
            raise ValueError(f"--out {out} would change the data in {source}: choose another place")
    if out.exists():
        with out.open("rb") as file:
            if not HEADER.fullmatch(file.readline(10_000)):
                raise ValueError(f"{out} exists, and is not a forecast: choose another name")
