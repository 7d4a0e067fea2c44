"""Rematerialization: save memory by recomputing a function in the backward pass."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core import keyed, private, tree
from fnlab.core.binding import Binding, replayer


def remat(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that only its arguments are kept for the backward pass.

    It works under `vmap` and `jit`, and dropout draws the same masks when the function is run
    again. Activations that depend on trainable tensors which `fn` only closes over are stored as
    usual.

    Args:
        fn: A function of trees, a module or a module's method. Inside a `forward`, write
            `remat(self.block)(x)`.

    Returns:
        A function with the same arguments and results. It raises a `ValueError` if `fn` returns
        its tensors in a dataclass or a custom mapping.

    Example:
        >>> from fnlab import grad
        >>> grad(remat(lambda x: x.square().sum()))(torch.tensor([1.0, 2.0]))
        tensor([2., 4.])

    References:
        Chen et al., "Training Deep Nets with Sublinear Memory Cost", 2016.
    """
    owner = getattr(fn, "__self__", fn)
    module = owner if isinstance(owner, nn.Module) else None

    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return fn(*args, **kwargs)
        with keyed.replayable() as mode:
            binding = None if module is None else Binding(module)
            own = mode.current({} if module is None else dict(module.named_parameters()))
            # Frozen parameters are left in place, since `touched_rows` finds them by identity.
            own = {name: p for name, p in own.items() if p.requires_grad}
            tensors, rebuild_inputs = tree.split_tensors((own, args, kwargs), floats_only=True)
            replay = replayer(mode, binding)
            # A ternary weight carries its packed form, which its copies must carry too.
            packed = {i: x.packed for i, x in enumerate(tensors) if hasattr(x, "packed")}

            def with_packed(copies: Sequence[Any]) -> Sequence[Tensor]:
                for i, form in packed.items():
                    copies[i].packed = form
                return copies

            def recompute(*tensors: Tensor) -> list[Tensor]:
                params, args, kwargs = rebuild_inputs(with_packed(tensors))
                result = replay(partial(fn, *args, **kwargs), params)
                return tree.split_tensors(result, floats_only=True)[0]

            params, args, kwargs = rebuild_inputs(with_packed([x.detach() for x in tensors]))
            call = partial(fn, *args, **kwargs)
            result = binding(params, {}, call) if binding else call()
        for leaf in tree.leaves(result):
            if isinstance(leaf, Mapping) or dataclasses.is_dataclass(leaf):
                raise ValueError(
                    f"remat cannot find the tensors in a {type(leaf).__name__}: return them in a "
                    "plain tuple or dict, or use torch.utils.checkpoint"
                )
        outputs, rebuild_outputs = tree.split_tensors(result, floats_only=True)
        return rebuild_outputs(_Recompute.apply(recompute, len(outputs), *outputs, *tensors))

    return rematerialized


class _Recompute(torch.autograd.Function):
    """Returns its first `count` tensors. The backward pass recomputes them from the others."""

    generate_vmap_rule = True

    @staticmethod
    def forward(recompute: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.clone() for x in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.recompute, count, *tensors = inputs
        ctx.save_for_backward(*tensors[count:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        nested = torch.is_grad_enabled()
        # Any operation strips the wrapper of a finished transform, on which vjp would fail.
        inputs = [x.view_as(x) for x in ctx.saved_tensors]
        if nested or private.transforms():
            vjp_fn = torch.func.vjp(ctx.recompute, *inputs)[1]
            grads = vjp_fn(list(cotangents), retain_graph=nested, create_graph=nested)
        else:  # Outside torch.func, layers can use their fused kernels.
            inputs = [x.detach().requires_grad_() for x in inputs]
            with torch.enable_grad():
                recomputed = ctx.recompute(*inputs)
            outputs = [y for y in recomputed if y.requires_grad]
            used = [g for y, g in zip(recomputed, cotangents, strict=True) if y.requires_grad]
            grads = torch.autograd.grad(outputs, inputs, used, allow_unused=True) if inputs else ()
        return None, None, *cotangents, *grads
