"""The training step: it computes a gradient, scales the loss, and applies or skips the update."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fnlab.core import keyed, random, tree
from fnlab.core.devices import device_of
from fnlab.core.functional import refuse_own_parameters
from fnlab.core.grad import is_differentiating
from fnlab.core.precision import compute_dtype, with_precision, without_tf32
from fnlab.core.tree import Tree
from fnlab.optim.base import Transform, accepting_loss, apply_updates
from fnlab.optim.state import counter, learning_rate
from fnlab.optim.transforms import global_norm
from fnlab.step import diagnosis, loss_scale
from fnlab.step.data_parallel import across_ranks
from fnlab.step.gradients import Gradient, Metrics, backprop

# (params, key) -> opt_state
Init = Callable[[Tree, Tensor], Tree]
# (params, opt_state, batch) -> (params, opt_state, metrics)
Step = Callable[[Tree, Tree, Tree], tuple[Tree, Tree, Metrics]]
# (params, batch, key) -> (loss, metrics), or with a model state as a fourth argument and result
LossFn = Callable[..., tuple[Tensor, Mapping[str, Any]] | tuple[Tensor, Mapping[str, Any], Tree]]


def make_step(
    loss_fn: LossFn,
    optimizer: Transform,
    *,
    model_state: Tree = None,
    gradient: Gradient = backprop,
    precision: str = "auto",
) -> tuple[Init, Step]:
    """Build a pure training step from a loss and an optimizer.

    The step changes none of its inputs, so it can be passed to `fnlab.jit` and `torch.func.vmap`.
    If the loss, the gradient or the update is not finite, the step is skipped: only the counts
    and the loss scale change, and `metrics["skipped"]` is 1.

    Args:
        loss_fn: `loss_fn(params, batch, key) -> (loss, metrics)`, where `loss` is a scalar and
            `metrics` is a dict of scalars, which may be empty. A metric named `"weight"`, such as
            a count of real tokens, says how much the batch counts in any mean.
        optimizer: Any `(init, update)` pair, such as `optim.adamw(1e-3)`. An `update` with the
            keyword-only argument `loss` is given the batch's loss.
        model_state: A tree that the loss updates, such as BatchNorm's statistics. It is kept in
            `opt_state["model"]`, and the loss becomes
            `loss_fn(params, batch, key, state) -> (loss, metrics, state)`.
        gradient: How a batch's gradient is computed, such as `accumulate(4)`.
        precision: `"fp32"`, `"bf16"`, `"fp16"` with loss scaling, or `"auto"` to choose by device.

    Returns:
        The functions `init(params, key) -> opt_state` and
        `step(params, opt_state, batch) -> (params, opt_state, metrics)`. `opt_state` holds the step
        count, the random key, the optimizer's state and the model's state. `metrics` has those of
        the loss, with `loss`, `grad_norm`, `skipped`, and the `lr` of the first rule that has one.

    Raises:
        ValueError: If `precision` is none of these names.

    Example:
        >>> from fnlab import optim, random
        >>> def loss_fn(params, batch, key):
        ...     return (params["w"] - batch).square().sum(), {}
        >>> init, step = make_step(loss_fn, optim.sgd(0.25))
        >>> params = {"w": torch.zeros(2)}
        >>> params, opt_state, metrics = step(params, init(params, random.key(0)), torch.ones(2))
        >>> params["w"], metrics["loss"]
        (tensor([0.5000, 0.5000]), tensor(2.))
    """
    init_optimizer, update = optimizer[0], accepting_loss(optimizer[1])
    gradient, stateful = across_ranks(gradient), model_state is not None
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
            "model": tree.map_tensors(torch.clone, model_state) if stateful else (),
        }
        if compute_dtype(precision, device) == torch.float16:
            opt_state["loss_scale"] = loss_scale.init(device)
        return _as_tensors(opt_state, device)

    def keyed_loss(params: Tree, batch: Tree, key: Tensor, *state: Tree) -> Any:
        with keyed.keyed(key, keyed.LOSS) as mode:
            outer, used = mode.parameters_used, set[int]()
            mode.parameters_used = used
            try:
                result = mode.current(loss_fn(params, batch, key, *state))
            finally:
                mode.parameters_used = outer
        refuse_own_parameters(used, params)
        return result

    def unscaled_gradient(
        params: Tree, opt_state: Tree, batch: Tree, key: Tensor
    ) -> tuple[Tree, Metrics, Tree]:
        device = device_of(params)
        dtype = compute_dtype(precision, device)
        mixed_loss = with_precision(keyed_loss, dtype)
        scale = opt_state["loss_scale"]["scale"] if "loss_scale" in opt_state else None

        def objective(
            params: Tree, batch: Tree, key: Tensor, state: Tree
        ) -> tuple[Tensor, tuple[Metrics, Tree]]:
            inputs = (params, batch, key, state) if stateful else (params, batch, key)
            loss, metrics, state = _unpack(mixed_loss(*inputs), stateful)
            return loss if scale is None else loss * scale, (metrics, state)

        with without_tf32(dtype, device):
            grads, metrics, model = gradient(objective, params, batch, key, opt_state["model"])
        if scale is not None:
            grads = tree.map_floats(lambda g: g / scale, grads)
            metrics["loss_scale"] = scale
        return grads, metrics, model

    def take_step(params: Tree, opt_state: Tree, batch: Tree) -> tuple[Tree, Tree, Metrics]:
        key = random.fold_in(opt_state["key"], opt_state["step"])
        grads, metrics, model = unscaled_gradient(params, opt_state, batch, key)
        grad_norm = global_norm(grads)
        with keyed.keyed(key, keyed.OPTIMIZER):
            updates, optimizer_state = update(
                grads, opt_state["optimizer"], params, loss=metrics["loss"]
            )
        if (watched := diagnosis.watched.get()) is not None:
            watched.append(diagnosis.Computed(metrics["loss"], grads, updates, model))
        finite = (grad_norm + metrics["loss"] + global_norm(updates)).isfinite()
        # The model's state may hold infinities on purpose, so only new ones count.
        for before, after in zip(tree.leaves(opt_state["model"]), tree.leaves(model), strict=False):
            if after.is_floating_point() and after.shape == before.shape:
                finite = finite & (after.isfinite() | ~before.isfinite()).all()

        old = {"params": params, "optimizer": opt_state["optimizer"], "model": opt_state["model"]}
        new = {
            "params": apply_updates(params, updates),
            "optimizer": optimizer_state,
            "model": model,
        }
        tree.check_like(new, old, "the step's result")
        result = tree.map(lambda a, b: a if a is b else torch.where(finite, b, a), old, new)

        new_params = result.pop("params")
        result |= {"step": opt_state["step"] + 1, "skipped": opt_state["skipped"] + ~finite}
        if "loss_scale" in opt_state:
            result["loss_scale"] = loss_scale.update(opt_state["loss_scale"], finite)
        metrics |= {"grad_norm": grad_norm, "skipped": (~finite).float()}
        if (rate := learning_rate(optimizer_state, params)) is not None:
            metrics.setdefault("lr", rate)
        return new_params, opt_state | result, metrics

    def step(params: Tree, opt_state: Tree, batch: Tree) -> tuple[Tree, Tree, Metrics]:
        # Autograd records the update only when an outer gradient, as in MAML, needs it.
        with torch.set_grad_enabled(is_differentiating()):
            return take_step(params, opt_state, batch)

    return init, step


def _unpack(result: Any, stateful: bool) -> tuple[Tensor, Metrics, Tree]:
    """Check what `loss_fn` returned, and add the loss to its metrics."""
    if not (
        isinstance(result, tuple)
        and len(result) == (3 if stateful else 2)
        and isinstance(result[0], Tensor)
        and isinstance(result[1], Mapping)
    ):
        expected = "(loss, metrics, state)" if stateful else "(loss, metrics)"
        raise ValueError(f"loss_fn must return {expected}, where metrics is a dict, maybe empty")
    loss = result[0]
    metrics = _as_tensors({**result[1], "loss": loss}, loss.device)
    return loss, metrics, result[2] if stateful else ()


def _as_tensors(values: Tree, device: torch.device) -> Tree:
    """Turn numbers into tensors, which `vmap` can batch and which need no new compile."""
    return tree.map(lambda x: torch.as_tensor(x, device=device), values)
