"""The training step for packed parameters. Float weights exist only inside it."""

from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.methods.ternary import packing, voting
from fnlab.methods.ternary.linear import with_packed_matmuls
from fnlab.optim.base import Transform
from fnlab.step import make_step as steps
from fnlab.step.gradients import Gradient, Metrics, Objective, backprop


def make_step(
    loss_fn: steps.LossFn,
    updater: Transform,
    *,
    model_state: Tree = None,
    gradient: Gradient = backprop,
    precision: str = "auto",
    backend: str = "auto",
) -> tuple[steps.Init, steps.Step]:
    """Build a training step for packed parameters, as `fnlab.make_step` does for float ones.

    The step unpacks the weights and takes the gradient with respect to the unpacked floats, which
    is the straight-through estimator. So a loss that was written for floats needs no change.

    Args:
        loss_fn: `loss_fn(weights, batch, key) -> (loss, metrics)`, with float weights.
        updater: The rule from `ternary.updater`, alone or in a chain.
        model_state: As for `fnlab.make_step`.
        gradient: As for `fnlab.make_step`.
        precision: As for `fnlab.make_step`.
        backend: How linear layers multiply, as for `with_packed_matmuls`.

    Returns:
        `init` and `step`, which take the parameters from `pack`. The step's metrics also have
        `flip_rate`, the share of the trits that changed.

    Example:
        >>> import torch
        >>> from fnlab import random
        >>> from fnlab.methods import ternary
        >>> def loss_fn(weights, batch, key):
        ...     return (batch @ weights["w"]).square().mean(), {}
        >>> init, step = ternary.make_step(loss_fn, ternary.updater())
        >>> params = ternary.pack({"w": torch.eye(5)})
        >>> params, opt_state, metrics = step(params, init(params, random.key(0)), torch.ones(2, 5))
        >>> params["w"]["trits"].dtype, metrics["loss"]
        (torch.uint8, tensor(1.))

    References:
        Bengio et al., "Estimating or Propagating Gradients Through Stochastic Neurons for
        Conditional Computation", 2013.
    """

    def attached(stored: Tree, weight: Tensor) -> Tensor:
        return packing.attach_packed(weight, stored) if packing.is_packed(stored) else weight

    def straight_through(
        objective: Objective, params: Tree, batch: Tree, key: Tensor, state: Tree
    ) -> tuple[Tree, Metrics, Tree]:
        def of_floats(
            weights: Tree, batch: Tree, key: Tensor, state: Tree
        ) -> tuple[Tensor, tuple[Metrics, Tree]]:
            weights = packing.map_packed(attached, params, weights)
            return objective(weights, batch, key, state)

        return gradient(of_floats, packing.unpack(params), batch, key, state)

    init, plain_step = steps.make_step(
        with_packed_matmuls(loss_fn, backend),
        updater,
        model_state=model_state,
        gradient=straight_through,
        precision=precision,
    )

    def step(params: Tree, opt_state: Tree, batch: Tree) -> tuple[Tree, Tree, Metrics]:
        params, opt_state, metrics = plain_step(params, opt_state, batch)
        flips = voting.last_flips(opt_state["optimizer"]) * (1 - metrics["skipped"])
        return params, opt_state, metrics | {"flip_rate": flips / packing.count(params)}

    return init, step
