"""Text that is given in memory, as a file that `--data` reads."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
lazy import pandas as pd

EXPECTED = "give text as one string, as a list of strings, or as a flat array of token ids"


def write_text(data: object, folder: Path) -> Path:
    """Write a string as one document, a list as many, or an array as token ids."""
    if isinstance(data, str):
        (path := folder / "text.txt").write_text(data, encoding="utf-8", newline="")
        return path
    if isinstance(data, torch.Tensor):
        data = data.numpy(force=True)
    if isinstance(data, np.ndarray) and data.dtype.kind in "iu" and data.ndim == 1:
        np.save(path := folder / "tokens.npy", data)
        return path
    # Iterating over a table or a dict would give the names of its columns.
    if not isinstance(data, Iterable) or isinstance(data, Mapping | pd.DataFrame):
        raise ValueError(f"{EXPECTED}, not a {type(data).__name__}")
    with (path := folder / "documents.jsonl").open("w", encoding="ascii") as file:
        for i, document in enumerate(data):
            if not isinstance(document, str):
                raise ValueError(f"{EXPECTED}: item {i} is a {type(document).__name__}")
            print(json.dumps({"text": document}), file=file)
    return path
