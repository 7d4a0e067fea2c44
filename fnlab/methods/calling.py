"""How a method calls a user's model, which may be an `apply` or any function around one."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from fnlab.core import keyed
from fnlab.core.tree import Tree


def call_model(
    model: Callable[..., Any], *args: Any, key: Tensor | None = None, state: Tree = None
) -> tuple[Any, Tree]:
    """The model's output and its new state. With a key it trains, and without one it infers.

    The model is given `key=` or `train=False` if it takes them, and `state=` if there is one. If it
    takes no key, its dropout follows the key all the same.
    """
    parameters = inspect.signature(model).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    options: dict[str, Any] = {} if state is None else {"state": state}
    if "key" in parameters or (takes_any and key is not None):
        options["key"] = key
    if "train" in parameters and key is None:
        options["train"] = False
    shares = key is not None and "key" not in options
    with keyed.keyed(key, dropout="shared") if shares else nullcontext():
        result = model(*args, **options)
    if state is None:
        return result, None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError("a model that is given state= must return (output, new state)")
    return result
