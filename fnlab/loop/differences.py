"""Describes in words how two configs differ, for the message of a refused resume."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

MAX_VALUE_LENGTH = 60  # A longer value is not quoted.
MAX_NESTED_DIFFERENCES = 3  # A section with more differences is named as a whole.

_HASH = re.compile(r"[0-9a-f]{16,}")


def changed_data(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Name the data that differs, going by the keys that end in `digest`, at any depth.

    >>> changed_data({"data_digest": "1f", "val_digest": "2e"}, {"data_digest": "1f"})
    'the validation data'
    """
    paths = [path for path, _, _ in _changed_leaves(old, new) if _is_digest(path)]
    if not paths:
        return None
    only_validation = all(any(key.startswith("val") for key in path) for path in paths)
    return "the validation data" if only_validation else "the training data"


def changed_options(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe each top-level value that differs and is short enough to quote.

    These are the options that a user has typed. The rest of a config follows from them.

    >>> changed_options({"width": 24, "model": {"width": 24}}, {"width": 48, "model": {}})
    ['width was 24 and is now 48']
    """
    return [
        _describe(path, before, after)
        for path, before, after in _changed_leaves(old, new)
        if len(path) == 1 and not _is_digest(path) and _is_quotable(before) and _is_quotable(after)
    ]


def all_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe every difference, nested ones included.

    >>> all_changes({"words": ["cat"] * 90}, {"words": ["cat"] * 99})
    ['words had 90 entries and now has 99']
    """
    sections: dict[str, list[str]] = {}
    for path, before, after in _changed_leaves(old, new):
        sections.setdefault(path[0], []).append(_describe(path, before, after))
    changes = []
    for name, found in sections.items():
        too_many = len(found) > MAX_NESTED_DIFFERENCES
        changes += [f"{len(found):,} entries of {name} have changed"] if too_many else found
    return changes


def _changed_leaves(
    old: Any, new: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _changed_leaves(old.get(key), new.get(key), (*path, key))
    elif old != new:
        yield path, old, new


def _describe(path: tuple[str, ...], old: Any, new: Any) -> str:
    name = "/".join(path)
    if _is_quotable(old) and _is_quotable(new):
        return f"{name} was {_quote(old)} and is now {_quote(new)}"
    if isinstance(old, list) and isinstance(new, list) and len(old) != len(new):
        return f"{name} had {len(old):,} entries and now has {len(new):,}"
    return f"{name} has changed"


def _is_digest(path: tuple[str, ...]) -> bool:
    return path[-1].endswith("digest")


def _is_quotable(value: Any) -> bool:
    is_hash = isinstance(value, str) and _HASH.fullmatch(value)
    return not is_hash and len(_quote(value)) <= MAX_VALUE_LENGTH


def _quote(value: Any) -> str:
    if value is None:
        return "unset"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
