"""Refuse a traced function that draws from Python's or numpy's global generator.

Its Python code runs once, so every compiled call would repeat the first draw.
"""

import functools
import inspect
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from fnlab.core.errors import ImpureError

_GLOBAL_GENERATORS = {"random": random, "numpy.random": np.random}
_TRACER_PACKAGES = ("torch", "sympy")  # Their own draws do not reach the graph.


def without_global_draws[T](trace: Callable[[], T]) -> T:
    """Call `trace`, and check that it draws from neither global generator.

    Raises:
        ImpureError: From the line that draws. The generators are put back as they were.
    """
    before = _generator_states()
    try:
        result = trace()
    except Exception:
        _refuse_if_drawn(trace, before)
        raise
    _refuse_if_drawn(trace, before)
    return result


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _refuse_if_drawn(trace: Callable[[], object], before: bytes) -> None:
    """If a generator has advanced, trace again and watch every call, which is slow.

    That tells a draw by the function from one by another thread, or by an import.
    """
    if _generator_states() == before:
        return
    errors: list[ImpureError] = []
    with suppress(Exception), _watching_for_draws(errors):
        trace()
    if errors:
        python_state, numpy_state = pickle.loads(before)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        raise errors[0]


@contextmanager
def _watching_for_draws(errors: list[ImpureError]) -> Iterator[None]:
    thread, monitoring = threading.get_ident(), sys.monitoring
    draws = {
        _identity(fn): f"{module_name}.{name}"
        for module_name, module in _GLOBAL_GENERATORS.items()
        for name in module.__all__
        if not isinstance(fn := getattr(module, name), type)
        and name not in ("default_rng", "getstate", "get_state")
    }

    def on_call(code: Any, offset: int, fn: Any, first_argument: Any) -> None:
        if threading.get_ident() != thread:
            return
        # A method may be bound, or get its object as an argument, or be an argument of `map`.
        name = draws.get(_identity(fn)) or draws.get((id(fn), id(first_argument)))
        name = name or draws.get(_identity(first_argument))
        if name and not _is_called_by_tracer(inspect.currentframe()):
            errors.append(
                ImpureError(
                    f"jit cannot follow {name}: compiled calls would all repeat the first draw "
                    "of that global generator. Draw from the key with fnlab.random, or pass the "
                    "numbers in as a tensor"
                )
            )
            raise errors[-1]

    tool = next(i for i in reversed(range(6)) if monitoring.get_tool(i) is None)
    monitoring.use_tool_id(tool, "fnlab")
    try:
        monitoring.register_callback(tool, monitoring.events.CALL, on_call)
        monitoring.set_events(tool, monitoring.events.CALL)
        yield
    finally:
        monitoring.free_tool_id(tool)


def _identity(fn: Any) -> tuple[int, int]:
    """Identify a callable. Unlike `id`, this is the same each time a method is looked up."""
    if type(fn) is functools.partial:
        return _identity(fn.func)
    if type(fn) is types.MethodType:
        return id(fn.__func__), id(fn.__self__)
    if type(fn) is types.BuiltinMethodType and type(fn.__self__) is random.Random:
        return id(getattr(random.Random, fn.__name__)), id(fn.__self__)
    return id(fn), 0


def _is_called_by_tracer(frame: types.FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") in (__name__, "random"):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return module.partition(".")[0] in _TRACER_PACKAGES
