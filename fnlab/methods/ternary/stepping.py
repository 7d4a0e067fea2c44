"""fnlab's step around packed parameters. Floats exist only inside it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.methods.ternary import packing, voting
from fnlab.methods.ternary.linear import with_packed_matmuls
from fnlab.optim.base import Transform, find
from fnlab.step import make_step as steps
from fnlab.step.gradients import Gradient, Metrics, Objective, backprop


def make_step(
    loss_fn: Callable[..., Any],
    updater: Transform,
    *,
    gradient: Gradient = backprop,
    backend: str = "auto",
    **options: Any,
) -> tuple[steps.Init, steps.Step]:
    """`fnlab.make_step` for packed parameters. `loss_fn` sees floats, so it needs no change.

    The metrics gain `flip_rate`, the share of the trits that moved. `backend` is as for
    `with_packed_matmuls`.
    """

    def through_floats(
        objective: Objective, params: Tree, *rest: Any
    ) -> tuple[Tree, Metrics, Tree]:
        def remembering(weights: Tree, *rest: Any) -> Any:
            return objective(
                packing.map_packed(lambda p, w: packing.remember(w, p), params, weights), *rest
            )

        return gradient(remembering, packing.unpack(params), *rest)

    loss_fn = with_packed_matmuls(loss_fn, backend)
    init, plain_step = steps.make_step(loss_fn, updater, gradient=through_floats, **options)

    def step(params: Tree, opt_state: Tree, batch: Tree) -> tuple[Tree, Tree, dict[str, Tensor]]:
        params, opt_state, metrics = plain_step(params, opt_state, batch)
        (flips,) = find(opt_state["optimizer"], "flips")
        metrics |= {"flip_rate": flips * (1 - metrics["skipped"]) / packing.count(params)}
        state = voting.noting_loss(opt_state["optimizer"], metrics["loss"])
        return params, opt_state | {"optimizer": state}, metrics

    return init, step
