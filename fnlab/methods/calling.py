"""How a method calls a user's model, which may be an `apply` or any function around one."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fnlab.core import keyed, tree
from fnlab.core.tree import Tree


def call_model(
    model: Callable[..., Any], *args: Any, key: Tensor | None = None, state: Tree = None
) -> tuple[Any, Tree]:
    """Return the model's output and its new state. With a key it trains, and without one it infers.

    The model is given `key=` or `train=False` if it takes them, and `state=` if there is one. If it
    takes no key, its dropout follows the key all the same.
    """
    parameters = inspect.signature(model).parameters
    takes_kwargs = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    options: dict[str, Any] = {} if state is None else {"state": state}
    if "key" in parameters or (takes_kwargs and key is not None):
        options["key"] = key
    if key is None and ("train" in parameters or (takes_kwargs and state is not None)):
        options["train"] = False
    key_is_implicit = key is not None and "key" not in options
    with keyed.keyed(key, dropout="shared") if key_is_implicit else nullcontext():
        result = model(*args, **options)
    if state is None:
        return result, None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError("a model that is given state= must return (output, new state)")
    return result


def require_same_statistics(before: Tree, after: Tree) -> None:
    """Refuse an inference call that changed BatchNorm's running means, and so ran in training mode.

    That happens when a function around `apply` has no `train` argument to pass on.
    """
    new = tree.named_leaves(after)
    for name, old in tree.named_leaves(before).items():
        if name.endswith("running_mean") and not torch.allclose(old, new[name], 0, 0, True):
            raise ValueError(
                f"the model updated {name} during inference, so it used the batch's statistics: "
                "give your function a train=None argument, and pass that on to apply"
            )
