"""Tables as CSV, written where they harm no input."""

import os
import re
from pathlib import Path

import pandas as pd

from fnlab.core.files import write_text

HEADER = re.compile(rb"(series,time,mean(,q[\d.e-]+)+\n)?")  # Or nothing, in an empty file.


def to_csv(table: pd.DataFrame) -> str:
    """A name that a spreadsheet would run as a formula gets an apostrophe, which keeps it text."""
    names = table["series"].str.replace(r"^([=@\t\r]|[-+](?![\d.]+$))", r"'\1", regex=True)
    return table.assign(series=names).to_csv(index=False, lineterminator="\n")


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
