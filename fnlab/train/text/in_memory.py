"""Text that is given in memory, as a file that `--data` reads."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
lazy import pandas as pd

EXPECTED = (
    "give text as one string, as a list of strings, as a list of chats, as a DataFrame, or as a "
    "flat array of token ids"
)


def write_text(data: object, folder: Path) -> Path:
    """Write a string as one document, a list or a table as rows, or an array as token ids."""
    if isinstance(data, str):
        (path := folder / "text.txt").write_text(data, encoding="utf-8", newline="")
        return path
    if isinstance(data, torch.Tensor):
        data = data.numpy(force=True)
    if isinstance(data, np.ndarray) and data.dtype.kind in "iu" and data.ndim == 1:
        np.save(path := folder / "tokens.npy", data)
        return path
    if isinstance(data, pd.DataFrame):
        data = json.loads(data.to_json(orient="records", date_format="iso", double_precision=15))
    # Iterating over a dict would give the names of its columns.
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        raise ValueError(f"{EXPECTED}, not a {type(data).__name__}")
    with (path := folder / "documents.jsonl").open("w", encoding="ascii") as file:
        for i, document in enumerate(data):
            print(json.dumps(_row(document, i), default=str), file=file)
    return path


def _row(item: object, index: int) -> Mapping[str, object]:
    match item:
        case str():
            return {"text": item}
        case [Mapping(), *_]:
            return {"messages": item}
        case Mapping():
            return dict(item)
    raise ValueError(f"{EXPECTED}: item {index} is a {type(item).__name__}")
