"""The one training step: a gradient, and around it loss scaling, skipping and the update."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fnlab.core import keyed, random, tree
from fnlab.core.devices import device_of
from fnlab.core.grad import is_differentiating
from fnlab.core.precision import compute_dtype, with_precision, without_tf32
from fnlab.core.tree import Tree
from fnlab.optim.base import Transform, apply_updates, counter, find
from fnlab.optim.transforms import global_norm
from fnlab.step import loss_scale
from fnlab.step.gradients import Gradient, Metrics, backprop
from fnlab.step.spreading import across_ranks

Init = Callable[[Tree, Tensor], Tree]
Step = Callable[[Tree, Tree, Tree], tuple[Tree, Tree, Metrics]]


def make_step(
    loss_fn: Callable[..., Any],
    optimizer: Transform,
    *,
    model_state: Tree = None,
    gradient: Gradient = backprop,
    precision: str = "auto",
) -> tuple[Init, Step]:
    """`init(params, key) -> opt_state` and `step(params, opt_state, batch)`.

    The step is pure, and returns `(params, opt_state, metrics)`. If the loss, the gradient or the
    update is not finite, only its counts change, and `metrics["skipped"]` is 1.

    Args:
        loss_fn: `(params, batch, key) -> (loss, metrics)`. A metric named `"weight"`, such as a
            count of real tokens, says how much the batch counts in any mean.
        optimizer: Any `(init, update)` pair.
        model_state: A tree that the loss updates, kept in `opt_state["model"]`. The loss is then
            `(params, batch, key, state) -> (loss, metrics, state)`.
        gradient: How a batch's gradient is computed, such as `accumulate(4)`.
        precision: `"fp32"`, `"bf16"`, `"fp16"` with loss scaling, or `"auto"` by the device.
    """
    (init_optimizer, update), gradient = optimizer, across_ranks(gradient)
    compute_dtype(precision, torch.device("cpu"))  # Refuse an unknown name now.
    model_state = tree.map_tensors(torch.clone, model_state)  # `write_back` changes `apply.state`.

    def init(params: Tree, key: Tensor) -> Tree:
        if not tree.leaves(params):
            raise ValueError("there are no parameters to train")
        device = device_of(params)
        opt_state = {
            "step": counter(params),
            "skipped": counter(params),
            "key": key.to(device, copy=True),
            "optimizer": init_optimizer(params),
            "model": () if model_state is None else tree.map_tensors(torch.clone, model_state),
        }
        if compute_dtype(precision, device) == torch.float16:
            opt_state["loss_scale"] = loss_scale.init(device)
        return _as_tensors(opt_state, device)

    def step(params: Tree, opt_state: Tree, batch: Tree) -> tuple[Tree, Tree, Metrics]:
        with torch.set_grad_enabled(is_differentiating()):
            return advance(params, opt_state, batch)

    def keyed_loss(params: Tree, batch: Tree, key: Tensor, *state: Tree) -> Any:
        with keyed.keyed(key, keyed.LOSS) as mode:
            return mode.current(loss_fn(params, batch, key, *state))

    def advance(params: Tree, opt_state: Tree, batch: Tree) -> tuple[Tree, Tree, Metrics]:
        device = device_of(params)
        dtype = compute_dtype(precision, device)
        mixed_loss = with_precision(keyed_loss, dtype)
        scale = opt_state["loss_scale"]["scale"] if "loss_scale" in opt_state else None

        def objective(params: Tree, batch: Tree, key: Tensor, state: Tree) -> Any:
            result = mixed_loss(params, batch, key, *([] if model_state is None else [state]))
            loss, metrics, state = _unpack(result, stateful=model_state is not None)
            return loss if scale is None else loss * scale, (metrics, state)

        key = random.fold_in(opt_state["key"], opt_state["step"])
        with without_tf32(dtype, device):
            grads, metrics, model = gradient(objective, params, batch, key, opt_state["model"])
        if scale is not None:
            grads = tree.map_floats(lambda g: g / scale, grads)
        norm = global_norm(grads)
        with keyed.keyed(key, keyed.OPTIMIZER):
            updates, optimizer_state = update(grads, opt_state["optimizer"], params)
        finite = (norm + metrics["loss"] + global_norm(updates)).isfinite()
        for before, after in zip(*map(tree.leaves, (opt_state["model"], model)), strict=False):
            if after.is_floating_point() and after.shape == before.shape:
                finite = finite & (after.isfinite() | ~before.isfinite()).all()

        old = {"params": params, "optimizer": opt_state["optimizer"], "model": opt_state["model"]}
        new = {
            "params": apply_updates(params, updates),
            "optimizer": optimizer_state,
            "model": model,
        }
        tree.check_like(new, old, "the step's result")
        kept = tree.map(lambda a, b: a if a is b else torch.where(finite, b, a), old, new)

        params = kept.pop("params")
        kept |= {"step": opt_state["step"] + 1, "skipped": opt_state["skipped"] + ~finite}
        metrics |= {"grad_norm": norm, "skipped": (~finite).float()}
        if rates := [x for x in find(optimizer_state, "lr") if isinstance(x, Tensor)]:
            metrics.setdefault("lr", rates[0])
        if scale is not None:
            kept["loss_scale"] = loss_scale.update(opt_state["loss_scale"], finite)
            metrics["loss_scale"] = scale
        return params, opt_state | kept, metrics

    return init, step


def _unpack(result: Any, stateful: bool) -> tuple[Tensor, Metrics, Tree]:
    if not (
        isinstance(result, tuple)
        and len(result) == 2 + stateful
        and isinstance(result[0], Tensor)
        and isinstance(result[1], Mapping)
    ):
        expected = "(loss, metrics, state)" if stateful else "(loss, metrics)"
        raise ValueError(f"loss_fn must return {expected}, where metrics is a dict, maybe empty")
    loss = result[0]
    metrics = _as_tensors({**result[1], "loss": loss}, loss.device)
    return loss, metrics, result[2] if stateful else ()


def _as_tensors(values: Tree, device: torch.device) -> Tree:
    """Numbers become tensors, which `vmap` can batch and which need no new compile."""
    return tree.map(lambda x: torch.as_tensor(x, device=device), values)
