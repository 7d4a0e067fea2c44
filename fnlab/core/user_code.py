"""Finding the lines of the user's code that an error came from."""

import functools
import os
import sysconfig
import traceback
import types
from collections.abc import Iterator
from contextlib import ContextDecorator
from pathlib import Path

import torch

_FRAMEWORKS = (Path(torch.__file__).parent, Path(__file__).parent.parent)
_LAYERS = Path(torch.nn.__file__).parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_GENERATED = ("<frozen ", "<eval_with_key>", "<replayed stage", "<compiled stage")
_HIDDEN_FRAMES = "To see the frames inside fnlab and torch too, set FNLAB_TRACEBACK=full."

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


class short_tracebacks(ContextDecorator):
    """Leave fnlab's and torch's frames out of the traceback of an error in the user's code.

    An error that has passed through none of the user's code keeps its whole traceback.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if not isinstance(error, Exception) or os.environ.get("FNLAB_TRACEBACK") == "full":
            return
        if not any(is_users_file(frame.filename) for frame in _frames(error)):
            return
        for link in list(_with_causes(error)):
            link.__traceback__ = _without_framework(link.__traceback__)
        if _HIDDEN_FRAMES not in getattr(error, "__notes__", ()):
            error.add_note(_HIDDEN_FRAMES)


def _without_framework(entry: types.TracebackType | None) -> types.TracebackType | None:
    """Keep the frames of the user and of other libraries, and those that show a torch layer."""
    kept = []
    while entry:
        code = entry.tb_frame.f_code
        is_layer = code.co_name == "forward" and Path(code.co_filename).is_relative_to(_LAYERS)
        if is_layer or _relevance(code.co_filename) != _FRAMEWORK:
            kept.append(entry)
        entry = entry.tb_next
    for old in reversed(kept):
        entry = types.TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
    return entry


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of an error and then those of its causes, outermost first."""
    return [x for link in _with_causes(error) for x in traceback.extract_tb(link.__traceback__)]


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    current: BaseException | None = error
    while current is not None and id(current) not in seen:
        seen.add(id(current))
        yield current
        current = current.__cause__ or _related_context(current)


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
