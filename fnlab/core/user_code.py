"""Finding the line of the user's code that an error came from."""

import functools
import sysconfig
import traceback
from pathlib import Path

import torch

_FRAMEWORKS = (Path(torch.__file__).parent, Path(__file__).parent.parent)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_GENERATED = ("<frozen ", "<eval_with_key>")

# How much a frame tells the user, from least to most.
_FRAMEWORK, _LIBRARY, _OWN = range(3)


def user_line(error: BaseException) -> str:
    """The place of a caught error, such as `model.py:12 (if x.sum() > 0:)`.

    It is the innermost frame in a file of the user's own, or else in a library other than torch
    and fnlab, or else the innermost frame of all. The errors that led to this one count too.
    """
    frames = _frames(error)
    if not frames:
        return "an unknown line"
    frame = max(reversed(frames), key=lambda frame: _relevance(frame.filename))
    place = f"{frame.filename}:{frame.lineno}"
    return f"{place} ({frame.line})" if frame.line else place


@functools.cache
def is_users_file(filename: str) -> bool:
    """Whether a source file is the user's own, and not part of Python or of any library."""
    return _relevance(filename) == _OWN


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of an error and then those of its causes, outermost first."""
    frames: list[traceback.FrameSummary] = []
    seen: set[int] = set()
    current: BaseException | None = error
    while current is not None and id(current) not in seen:
        seen.add(id(current))
        frames += traceback.extract_tb(current.__traceback__)
        current = current.__cause__ or _related_context(current)
    return frames


def _related_context(error: BaseException) -> BaseException | None:
    """The error's context, unless that is an unrelated error that some caller is handling."""
    context = error.__context__
    if context is None or context.__traceback__ is None:
        return None
    passed = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return context if context.__traceback__.tb_frame in passed else None


def _relevance(filename: str) -> int:
    path = Path(filename)
    if filename.startswith(_GENERATED) or any(map(path.is_relative_to, _FRAMEWORKS)):
        return _FRAMEWORK
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return _LIBRARY
    return _FRAMEWORK if path.is_relative_to(_STANDARD_LIBRARY) else _OWN
