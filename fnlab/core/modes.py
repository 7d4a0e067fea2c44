"""What `train()` and `eval()` do to a module, as attributes that hold for one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core import scope
from fnlab.core.keyed import Keyed

Attributes = dict[nn.Module, dict[str, Any]]

_TENSOR: Any = Tensor


class Modes:
    """The modes that a module's parts were in when `functional` saw it.

    Attributes:
        overridden: Whether any part has a `train` or `eval` method of its own.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.was_training = module, module.training
        self.own = {part: part.training for part in module.modules()}
        self.overridden = any(
            getattr(getattr(part, name), "__func__", None) is not getattr(nn.Module, name)
            for part in self.own
            for name in ("train", "eval")
        )

    def flags(self, train: bool) -> Attributes:
        """A module that is already in this mode keeps the parts that were set apart by hand."""
        same = train == self.was_training
        return {part: {"training": own if same else train} for part, own in self.own.items()}

    @contextmanager
    def switched(
        self, train: bool, attributes: Attributes, mode: Keyed
    ) -> Iterator[dict[int, bool]]:
        """Inside, the module's own `train()` or `eval()` has run. Afterwards it is undone.

        Args:
            attributes: The `flags`. It gains every attribute that the method sets.
            mode: Holds what the method does to parameters.

        Yields:
            By a parameter's id, the `requires_grad` that the method gave it.
        """
        before = {part: dict(vars(part)) for part in self.own}
        writes = _CopyOnWrite(self.module, mode)
        try:
            with writes:
                self.module.train() if train else self.module.eval()
            for part, old in before.items():
                if attributes[part]["training"] != train:  # It was set apart by hand.
                    part.training = not train
                now = vars(part).items()
                attributes[part] |= {n: x for n, x in now if n not in old or x is not old[n]}
                attributes[part]["training"] = part.training
            yield writes.requires_grad
        finally:
            for part, old in before.items():
                for name in attributes[part].keys() - old.keys():
                    vars(part).pop(name, None)
                vars(part).update({n: old[n] for n in attributes[part].keys() & old.keys()})
            for parameter in writes.parameters:
                mode.replaced.pop(parameter, None)


class _CopyOnWrite(scope.Scope):
    """Lets `train()` freeze a parameter, or merge an adapter into it, for one call only."""

    def __init__(self, module: nn.Module, mode: Keyed) -> None:
        super().__init__()
        self.mode, self.parameters = mode, {id(p) for p in module.parameters()}
        self.requires_grad: dict[int, bool] = {}

    def call(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not args or id(args[0]) not in self.parameters:
            return fn(*args, **kwargs)
        parameter, name = args[0], getattr(fn, "__name__", "")
        if fn in (_TENSOR.requires_grad.__set__, Tensor.requires_grad_):
            self.requires_grad[id(parameter)] = (*args, *kwargs.values())[-1] is not False
            if not self.requires_grad[id(parameter)]:
                self.mode.replace(parameter, parameter.detach())
            return parameter
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if in_place or fn in (_TENSOR.data.__get__, _TENSOR.data.__set__):
            with torch.enable_grad():
                self.mode.replace(parameter, parameter.clone())
        if fn == _TENSOR.data.__set__:
            return parameter.detach().copy_(args[1])
        return fn(*args, **kwargs)
