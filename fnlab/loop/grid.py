"""Lists and names the members of a sweep. This module loads without torch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

MAX_MEMBERS = 10_000

Grid = Mapping[str, Sequence[Any]]


def members(grid: Grid) -> dict[str, dict[str, Any]]:
    """Return each combination of values, under a name that is valid for a folder.

    >>> list(members({"lr": [0.1, 0.3], "seed": [0]}))
    ['lr=0.1,seed=0', 'lr=0.3,seed=0']
    """
    for key, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ValueError(f"the sweep's {key} must be a list of values, got {values!r}")
        if len({str(value).lower() for value in values}) < len(values):
            raise ValueError(f"the sweep's {key} has a value twice")
    count = math.prod(map(len, grid.values())) if grid else 0
    if not 1 <= count <= MAX_MEMBERS:
        raise ValueError(f"a sweep takes 1 to {MAX_MEMBERS:,} members, got {count:,}")
    combinations = (dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values()))
    return {name(values): values for values in combinations}


def plain(value: object) -> int | float | str:
    """Convert a value to one that JSON can hold, and that gives a member the same name."""
    if type(value) is int or type(value) is bool or (type(value) is float and math.isfinite(value)):
        return value
    return str(value)


def as_json(grid: Grid) -> dict[str, list[Any]]:
    """Convert a grid for the sweep's `config.json`."""
    return {key: [plain(value) for value in values] for key, values in grid.items()}


def name(values: Mapping[str, Any]) -> str:
    """Name a member after its values. Spaces and slashes are escaped as in a URL."""
    return ",".join(f"{key}={quote(str(value), safe='+')}" for key, value in values.items())


def parse(words: Sequence[str]) -> dict[str, list[str]]:
    """Parse the words that follow `--sweep`. The values stay strings.

    >>> parse(["lr=1e-3,", "3e-3", "batch-size=8"])
    {'lr': ['1e-3', '3e-3'], 'batch_size': ['8']}
    """
    texts: dict[str, str] = {}
    for word in words:
        key, equals, values = word.partition("=")
        if equals and (key := key.strip().lstrip("-").replace("-", "_")) not in texts:
            texts[key] = values
        elif texts and not equals:
            texts[next(reversed(texts))] += f" {word}"
        else:
            raise ValueError(f"--sweep takes NAME=VALUE,VALUE once for each option, got {word}")
    return {key: [x.strip() for x in text.split(",") if x.strip()] for key, text in texts.items()}
