"""From the words of a command line to the options that they give."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tyro

from fnlab.train.options import Options
from fnlab.train.values import checked_path, converted, typed_words, with_switches_spelled_out


def parse[O: Options](kind: type[O], program: str, args: Sequence[str]) -> O:
    """The checked options of a command. With `--help` or a mistake in `args`, the process ends."""
    values = _parse_unchecked(kind, program, args)
    paths = {name: x for name, x in values.items() if isinstance(x, Path)}
    return kind(**values | converted(kind, paths))


def parse_given(kind: type[Options], program: str, args: Sequence[str]) -> dict[str, Any]:
    """Only the options that were typed. The defaults of the others depend on them."""
    values = _parse_unchecked(kind, program, args)
    words = typed_words(kind, with_switches_spelled_out(kind, args), joined=["sweep"])
    if "sweep" in words:  # tyro keeps only the last of several.
        values["sweep"] = tuple(words["sweep"])
    return converted(kind, {name: values[name] for name in words})


def _parse_unchecked(kind: type[Options], program: str, args: Sequence[str]) -> dict[str, Any]:
    """The range checks are left to the caller, whose errors are one plain line."""
    namespace = {"__post_init__": lambda self: None, "__doc__": kind.__doc__}
    unchecked: Any = type(kind.__name__, (kind,), namespace)
    parsed = tyro.cli(
        unchecked, prog=program, args=with_switches_spelled_out(kind, args), use_underscores=True
    )
    values = {field.name: getattr(parsed, field.name) for field in dataclasses.fields(kind)}
    for name, words in typed_words(kind, args).items():
        if isinstance(values[name], Path) and words:  # tyro has read an empty word as ".".
            checked_path(f"--{name}", words[0])
    return values
