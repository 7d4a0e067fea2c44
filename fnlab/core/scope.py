"""Scopes: rules that change how torch's functions run inside a block, such as keyed dropout."""

import contextvars
import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.overrides import TorchFunctionMode

from fnlab.core import private


class Scope(TorchFunctionMode):
    """A function mode that `remat` and checkpoints enter again when they recompute.

    Unlike autocast, it acts before `vmap` and the tracer, so those see only ordinary operators.
    """

    def call(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Run one of torch's functions under this scope's rule."""
        raise NotImplementedError

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(fn, *args, **(kwargs or {}))


def active() -> list[Scope]:
    """The scopes around the caller, outermost first."""
    return [mode for mode in private.function_modes() if isinstance(mode, Scope)]


def replaying(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Bind `fn` to copies of the current scopes, so that later calls run under them.

    Context variables are captured too, because CUDA's backward pass runs on another thread.
    """
    scopes, context = [copy.copy(scope) for scope in active()], contextvars.copy_context()

    def replayed(*args: Any) -> Any:
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(copy.copy(scope))
            return context.copy().run(fn, *args)

    return replayed
