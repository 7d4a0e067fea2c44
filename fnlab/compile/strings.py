"""Tracing a step without the strings in its batch, such as file names, so that they may change."""

from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any, NoReturn

from fnlab.core import tree
from fnlab.core.tree import Tree


class StringWasRead(BaseException):
    """The step depends on a string. It is no `Exception`, which the step itself might catch."""


@dataclass(frozen=True)
class _Hidden:
    """Takes the place of a string or a path in a batch's signature."""

    kind: type


def is_text(leaf: object) -> bool:
    """Whether a leaf can be hidden. An enum's member cannot, since code compares it with `is`."""
    return isinstance(leaf, str | PurePath) and not isinstance(leaf, Enum)


def hide(batch: Tree) -> Tree:
    """Replace each string and path, so that batches which differ only in those look the same."""
    return tree.map(lambda x: _Hidden(type(x)) if is_text(x) else x, batch)


def are_in(batch: Tree) -> bool:
    """Whether `hide` would change the batch."""
    return any(map(is_text, tree.leaves(batch)))


def as_unreadable(batch: Tree) -> Tree:
    """Turn what `hide` put in into objects that raise `StringWasRead` when they are used."""
    return tree.map(lambda x: _Unreadable(x.kind) if isinstance(x, _Hidden) else x, batch)


def _refuse(*_: object) -> NoReturn:
    raise StringWasRead


class _Unreadable:
    def __init__(self, kind: type) -> None:
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind  # `isinstance` then gives what it would for the string.

    def __getattr__(self, name: str) -> Any:
        getattr(self._kind, name)  # Raises an AttributeError wherever the string would.
        raise StringWasRead

    # Any other operator raises a TypeError, after which the step is traced with the strings too.
    __eq__ = __ne__ = __hash__ = __bool__ = __len__ = __iter__ = __repr__ = __format__ = _refuse
