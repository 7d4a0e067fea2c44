"""Option values from Python or from typed words, as the types that their dataclass declares.

This module loads without torch.
"""

import dataclasses
import difflib
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal, Union

from fnlab.train.options import PATH_OPTIONS, Options

BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}


def converted(kind: type[Options], values: Mapping[str, object]) -> dict[str, Any]:
    """`values` under the names of `kind`'s fields and in their types. Others are refused."""
    hints, result = _hints(kind), {}
    for given_name, value in values.items():
        name = kind.ALIASES.get(given_name, given_name)
        if name not in hints:
            near = difflib.get_close_matches(name, hints, 1)
            advice = f"did you mean {near[0]}?" if near else f"there are {', '.join(hints)}"
            raise ValueError(f"there is no option {name}: {advice}")
        result[name] = _convert(name, value, hints[name])
    return result


def from_words(kind: type[Options], words: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """The values of options, from the words that were typed after each."""
    hints = _hints(kind)
    values: dict[str, object] = {}
    for name, typed in words.items():
        hint = hints.get(kind.ALIASES.get(name, name))
        if NoneType in typing.get_args(hint) and list(typed) == ["None"]:
            values[name] = None
        elif typing.get_origin(_without_none(hint)) is tuple:
            values[name] = typed
        else:
            values[name] = " ".join(typed)
    return converted(kind, values)


def typed_words(
    kind: type[Options], args: Sequence[str], joined: Sequence[str] = ()
) -> dict[str, list[str]]:
    """Each option on a valid command line, with its words. A flag gets `true` or `false`.

    An option that is typed twice keeps its last words, or all of them if it is one of `joined`.
    """
    hints = _hints(kind)
    words: dict[str, list[str]] = {}
    current: list[str] = []
    for arg in args:
        flag, equals, value = arg.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        name = kind.ALIASES.get(name, name)
        if flag.startswith("--") and hints.get(name.removeprefix("no_")) is bool:
            words[name.removeprefix("no_")] = ["false" if name.startswith("no_") else "true"]
        elif flag.startswith("--") and name in hints:
            words[name] = current = words.get(name, []) if name in joined else []
            if equals:
                current.append(value)
        else:
            current.append(arg)
    return words


def with_switches_spelled_out(kind: type[Options], args: Sequence[str]) -> list[str]:
    """Give each option that may be on, off or automatic the value `True`, `False` or `None`.

    That is how tyro reads them. Users type `--compile`, `--no_compile` or `--compile off`.
    """
    switches = {name for name, hint in _hints(kind).items() if hint == bool | None}
    spelled, rest = [], list(args)
    while rest:
        flag, equals, value = (arg := rest.pop(0)).partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if not flag.startswith("--") or name.removeprefix("no_") not in switches:
            spelled.append(arg)
        elif name not in switches:
            spelled += f"--{name.removeprefix('no_')}", "False"
        else:
            if not equals:
                value = rest.pop(0) if rest and not rest[0].startswith("-") else "on"
            spelled += flag, str(_convert(name, value, bool | None))
    return spelled


def checked_path(name: str, value: object) -> str:
    """A path with `~` expanded. An empty one would silently stand for the working folder."""
    if not isinstance(value, str | os.PathLike) or value == "":
        found = "an empty string" if isinstance(value, str) else f"a {type(value).__name__}"
        raise ValueError(f"{name} takes a path, got {found}")
    # Unlike `Path.expanduser`, this leaves the rest of the text as it was typed.
    return os.path.expanduser(value)  # noqa: PTH111


def _hints(kind: type[Options]) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _without_none(hint: Any) -> Any:
    kinds = [kind for kind in typing.get_args(hint) if kind is not NoneType]
    return kinds[0] if typing.get_origin(hint) is Union and len(kinds) == 1 else hint


def _convert(name: str, value: Any, hint: Any) -> Any:
    if value is None and NoneType in typing.get_args(hint):
        return None
    if hint == bool | None and str(value).lower() in ("auto", "none"):
        return None
    hint = _without_none(hint)
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        for choice in parts:
            if str(choice) == str(value):
                return choice
        raise ValueError(f"--{name} takes one of {', '.join(map(str, parts))}, got {value!r}")
    if origin is tuple:
        items = list(value) if _is_list(value) else [value]
        kinds = [parts[0]] * len(items) if parts[-1] is Ellipsis else parts
        if len(items) != len(kinds):
            raise ValueError(f"--{name} takes {len(kinds)} values, got {value!r}")
        return tuple(_convert(name, item, kind) for item, kind in zip(items, kinds, strict=True))
    if hint is Path or (hint is str and name in PATH_OPTIONS):
        value = checked_path(f"--{name}", value)
    try:
        return _convert_scalar(value, hint)
    except ValueError, TypeError, KeyError, OverflowError:
        raise ValueError(f"--{name} takes {EXPECTED.get(hint, 'text')}, got {value!r}") from None


def _convert_scalar(value: Any, kind: Any) -> Any:
    if kind is bool:
        return BOOLEANS[str(value).lower()]
    if value is None or (kind is int and not isinstance(value, str) and value != int(value)):
        raise TypeError
    if kind is str and _is_list(value):  # As in `split=(0.8, 0.1, 0.1)`.
        return ",".join(map(str, value))
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    return kind(value) if kind in (int, float, str, Path) else value


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)
