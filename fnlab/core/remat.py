"""Trade time for memory: compute a function again in the backward pass."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core import keyed, private, tree
from fnlab.core.binding import Binding, replayer


def remat(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, keeping only its arguments for the backward pass. It works under `vmap` and `jit`.

    `fn` is a function of trees, a module or a module's method: write `remat(self.block)(x)` in a
    `forward`. Dropout draws the same masks again. What depends on other trainable tensors, which
    `fn` merely closes over, is stored as usual.
    """
    owner = getattr(fn, "__self__", fn)
    module = owner if isinstance(owner, nn.Module) else None

    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return fn(*args, **kwargs)
        with keyed.replayable() as mode:
            binding = None if module is None else Binding(module)
            own = mode.current({} if module is None else dict(module.named_parameters()))
            # A frozen parameter stays the tensor that it is, which `touched_rows` looks for.
            own = {name: p for name, p in own.items() if p.requires_grad}
            tensors, with_inputs = tree.split_tensors((own, args, kwargs), floats_only=True)
            later = replayer(mode, binding)

            def again(*tensors: Tensor) -> list[Tensor]:
                params, args, kwargs = with_inputs(tensors)
                result = later(partial(fn, *args, **kwargs), params)
                return tree.split_tensors(result, floats_only=True)[0]

            params, args, kwargs = with_inputs([x.detach() for x in tensors])
            now = partial(fn, *args, **kwargs)
            result = binding(params, {}, now) if binding else now()
        for leaf in tree.leaves(result):
            if isinstance(leaf, Mapping) or dataclasses.is_dataclass(leaf):
                raise ValueError(
                    f"remat cannot find the tensors in a {type(leaf).__name__}: return them in a "
                    "plain tuple or dict, or use torch.utils.checkpoint"
                )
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
        inputs = [x.view_as(x) for x in ctx.saved_tensors]
        if nested or private.transforms():
            pull_back = torch.func.vjp(ctx.again, *inputs)[1]
            grads = pull_back(list(cotangents), retain_graph=nested, create_graph=nested)
        else:  # Outside torch.func, layers can use their fused kernels.
            inputs = [x.detach().requires_grad_() for x in inputs]
            with torch.enable_grad():
                pairs = [
                    p
                    for p in zip(ctx.again(*inputs), cotangents, strict=True)
                    if p[0].requires_grad
                ]
            outputs, used = [p[0] for p in pairs], [p[1] for p in pairs]
            grads = torch.autograd.grad(outputs, inputs, used, allow_unused=True) if inputs else ()
        return None, None, *cotangents, *grads
