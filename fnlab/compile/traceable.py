"""Replacements for the few torch functions that cannot be traced or compiled as they are.

`apply` and `make_step` make the same replacements. These serve a `jit` that is used without them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnlab.core import cond, layers, private, random, scope
from fnlab.core.private import modules

_RECURRENT = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


class _GlobalNoise:
    """Draws a recurrent layer's dropout from torch's global generator, as outside `jit`."""

    def drops(self) -> bool:
        return True

    def next_key(self) -> Tensor:
        return random.fold_in(random.key(0), torch.randint(2**62, ()))


class UnfusedRNNs(TorchFunctionMode):
    """Runs recurrent layers as plain operators.

    The fused kernels have no `vmap` rule, and Inductor fails on their backward pass.
    """

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The overload for packed sequences has the weights, not a flag, as its fourth argument.
        if fn in _RECURRENT and not kwargs and isinstance(args[3], bool):
            return layers.recurrent(_RECURRENT[fn], _GlobalNoise(), *args)
        return fn(*args, **(kwargs or {}))


def _cond_cannot_compile() -> bool:
    """`torch.cond` starts `torch.compile`, which refuses to run under a transform or a scope."""
    return private.tracing_for_jit.get() and bool(private.transforms() or scope.active())


modules.redirect_cond(_cond_cannot_compile, cond.cond)
