"""Tables as CSV, written where they harm no input."""

import os
from pathlib import Path

import pandas as pd

from fnlab.core.files import write_text

BACKTEST = "backtest.csv"


def to_csv(table: pd.DataFrame) -> str:
    """A name that a spreadsheet would run as a formula gets an apostrophe, which keeps it text."""
    names = table["series"].str.replace(r"^([=@\t\r]|[-+](?![\d.]+$))", r"'\1", regex=True)
    return table.assign(series=names).to_csv(index=False, lineterminator="\n")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, to_csv(table))


def require_apart(out: Path, *inputs: str | os.PathLike[str] | None) -> None:
    """Refuse to write over an input or a run's file, or into a folder that is read as series."""
    if out.is_dir():
        raise ValueError(f"--out {out} is a folder: name a file")
    target = out.resolve()
    if target.suffix.lower() != ".csv" or target.name.lower() == BACKTEST:
        for folder in target.parents:
            if (folder / "config.json").is_file() and (folder / "checkpoints").is_dir():
                raise ValueError(f"--out {out} could replace a file of the run: name a new .csv")
    for source in (Path(each) for each in inputs if each and Path(each).exists()):
        if any(place.exists() and place.samefile(source) for place in (out, out.parent)):
            raise ValueError(f"--out {out} would change the data in {source}: choose another place")
