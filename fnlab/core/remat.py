"""Trade time for memory: compute a function again in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core import scope, tree
from fnlab.core.functional import frozen_call


def remat(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, keeping only its arguments for the backward pass. It works under `vmap` and `jit`.

    `fn` is a function of trees, or a module: write `remat(self.block)(x)` in a `forward`. Dropout
    draws the same masks again. What depends on trainable tensors that a function merely closes
    over is stored as usual.
    """

    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return fn(*args, **kwargs)
        call, inputs = fn, args
        if isinstance(fn, nn.Module):
            params, call = frozen_call(fn)
            inputs = (params, *args)
        tensors, with_inputs = tree.split_tensors((inputs, kwargs), floats_only=True)

        def flat(*tensors: Tensor) -> Any:
            inputs, kwargs = with_inputs(tensors)
            return call(*inputs, **kwargs)

        again = scope.replaying(lambda *xs: tree.split_tensors(flat(*xs), floats_only=True)[0])
        if isinstance(fn, nn.Module):
            with torch.no_grad():  # The module's own buffers take this call's updates.
                result = fn(*args, **kwargs)
        else:
            result = flat(*(x.detach() for x in tensors))
        outputs, with_outputs = tree.split_tensors(result, floats_only=True)
        return with_outputs(_Recompute.apply(again, len(outputs), *outputs, *tensors))

    return rematerialized


class _Recompute(torch.autograd.Function):
    """Passes `count` outputs through, and gives the inputs after them their gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(again: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.clone() for x in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.again, count, *tensors = inputs
        ctx.save_for_backward(*tensors[count:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        nested = torch.is_grad_enabled()
        # Any operation strips the wrapper of a finished transform, which vjp would trip over.
        pull_back = torch.func.vjp(ctx.again, *(x.view_as(x) for x in ctx.saved_tensors))[1]
        grads = pull_back(list(cotangents), retain_graph=nested, create_graph=nested)
        return None, None, *cotangents, *grads
