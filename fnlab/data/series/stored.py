"""Prepared series in the cache, where arrays are memory-mapped."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fnlab.data.cache import digest, prepared


def stored(
    key: str, build: Callable[[], Mapping[str, Any]], files: Sequence[Path] = ()
) -> dict[str, Any]:
    """Return what `build` returns, through the cache. It may hold arrays and JSON values."""

    def write(folder: Path) -> None:
        rest = {}
        for name, value in build().items():
            if isinstance(value, np.ndarray):
                np.save(folder / f"{name}.npy", value)
            else:
                rest[name] = value
        (folder / "rest.json").write_text(json.dumps(rest))

    folder = prepared("series", files, write, key=key, code=_source())
    arrays = {file.stem: np.asarray(np.load(file, "r")) for file in folder.glob("*.npy")}
    return json.loads((folder / "rest.json").read_text()) | arrays


def restored[T](kind: Callable[..., T], fields: Mapping[str, Any]) -> T:
    """A frozen dataclass from its fields in JSON, where tuples have become lists."""
    return kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()})


@cache
def _source() -> str:
    """A hash of the code that reads series, so that what another version prepared is not reused."""
    data = Path(__file__).parents[1]
    files = sorted([*data.glob("series/*.py"), *data.glob("tables/*.py")])
    return digest(*(file.read_text("utf-8") for file in files))
