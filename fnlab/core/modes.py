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
    """The modes that a module's submodules were in when `functional` saw it.

    Attributes:
        overridden: Whether any submodule overrides `train` or `eval`.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.was_training = module, module.training
        self.initial = {submodule: submodule.training for submodule in module.modules()}
        self.overridden = any(
            getattr(getattr(submodule, name), "__func__", None) is not getattr(nn.Module, name)
            for submodule in self.initial
            for name in ("train", "eval")
        )

    def flags(self, train: bool) -> Attributes:
        """The `training` flag of each submodule for a call in this mode.

        If the module was in this mode already, submodules that the user put in the other mode stay
        in it.
        """
        same = train == self.was_training
        return {
            submodule: {"training": initial if same else train}
            for submodule, initial in self.initial.items()
        }

    @contextmanager
    def switched(
        self, train: bool, attributes: Attributes, mode: Keyed
    ) -> Iterator[dict[int, bool]]:
        """Run the module's own `train()` or `eval()`, and undo its effects after the block.

        Args:
            train: Which of the two to run.
            attributes: The result of `flags`. Every attribute that the method sets is added to it.
            mode: The scope that holds the method's changes to parameters.

        Yields:
            By a parameter's id, the `requires_grad` that the method gave it.
        """
        before = {submodule: dict(vars(submodule)) for submodule in self.initial}
        writes = _CopyOnWrite(self.module, mode)
        try:
            with writes:
                if train:
                    self.module.train()
                else:
                    self.module.eval()
            for submodule, old in before.items():
                if attributes[submodule]["training"] != train:  # The user chose its mode.
                    submodule.training = not train
                now = vars(submodule).items()
                attributes[submodule] |= {n: x for n, x in now if n not in old or x is not old[n]}
                attributes[submodule]["training"] = submodule.training
            yield writes.requires_grad
        finally:
            for submodule, old in before.items():
                for name in attributes[submodule].keys() - old.keys():
                    vars(submodule).pop(name, None)
                vars(submodule).update(
                    {n: old[n] for n in attributes[submodule].keys() & old.keys()}
                )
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
