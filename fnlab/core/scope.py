"""Rules that change how torch's functions run inside a block, such as keyed dropout."""

import contextvars
import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.overrides import TorchFunctionMode

from fnlab.core import private


class Scope(TorchFunctionMode):
    """Unlike autocast, it acts above `vmap` and the tracer, which see ordinary operations."""

    def call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(fn, *args, **(kwargs or {}))


def active() -> list[Scope]:
    return [mode for mode in private.function_modes() if isinstance(mode, Scope)]


def replaying(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under the scopes as they stand now, whenever it is called.

    That may be on another thread, as CUDA's backward pass is, so context variables come along.
    """
    scopes, context = [copy.copy(scope) for scope in active()], contextvars.copy_context()

    def replayed(*args: Any) -> Any:
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(copy.copy(scope))
            return context.copy().run(fn, *args)

    return replayed
