"""The members of a sweep, and their names. This module loads without torch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

MAX_MEMBERS = 10_000

Grid = Mapping[str, Sequence[Any]]


def members(grid: Grid) -> dict[str, dict[str, Any]]:
    """Each combination of values, under a name that any system takes for a folder.

    >>> list(members({"lr": [0.1, 0.3], "seed": [0]}))
    ['lr=0.1,seed=0', 'lr=0.3,seed=0']
    """
    for key, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ValueError(f"the sweep's {key} must be a list of values, got {values!r}")
        if len({str(value).lower() for value in values}) < len(values):
            raise ValueError(f"the sweep's {key} has a value twice")
    if not len(grid) > 0 or (count := math.prod(map(len, grid.values()))) > MAX_MEMBERS:
        raise ValueError(
            f"a sweep takes 1 to {MAX_MEMBERS:,} members, got {count if grid else 0:,}"
        )
    combinations = (dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values()))
    return {name(values): values for values in combinations}


def plain(value: Any) -> Any:
    """A value for JSON, which names a member as the value itself does."""
    return (
        value
        if type(value) in (int, bool) or (type(value) is float and math.isfinite(value))
        else str(value)
    )


def described(grid: Grid) -> dict[str, list[Any]]:
    return {key: [plain(value) for value in values] for key, values in grid.items()}


def name(values: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={quote(str(value), safe='+')}" for key, value in values.items())


def parse(words: Sequence[str]) -> dict[str, list[str]]:
    """The grid that follows `--sweep`.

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
