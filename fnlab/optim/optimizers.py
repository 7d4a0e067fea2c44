"""The usual optimizers, as chains of transformations."""

from fnlab.optim.base import Transform, chain
from fnlab.optim.orthogonal import scale_by_muon
from fnlab.optim.schedules import Rate
from fnlab.optim.tables import scale_by_sinkhorn
from fnlab.optim.transforms import (
    Mask,
    add_decayed_weights,
    add_momentum,
    scale_by_adam,
    scale_by_learning_rate,
)


def sgd(lr: Rate, momentum: float | None = None, nesterov: bool = False) -> Transform:
    """`p -= lr * g`, with `g` replaced by its momentum if that is given."""
    if momentum is None:
        return scale_by_learning_rate(lr)
    return chain(add_momentum(momentum, nesterov), scale_by_learning_rate(lr))


def adamw(
    lr: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    mask: Mask | None = None,
) -> Transform:
    """`p -= lr * (m / (sqrt(v) + eps) + weight_decay * p)`, with torch's defaults.

    optax's default decay is 1e-4. `mask(name, p)` chooses the leaves that decay.

    >>> optimizer = adamw(3e-4, mask=lambda name, p: p.ndim >= 2)
    """
    decay = add_decayed_weights(weight_decay, mask)
    return chain(scale_by_adam(b1, b2, eps), decay, scale_by_learning_rate(lr))


def sinkhorn(
    lr: Rate, momentum: float = 0.9, weight_decay: float = 0.0, iterations: int = 3
) -> Transform:
    """`p -= lr * (balanced momentum + weight_decay * p)`, for tables, in half of AdamW's state."""
    return chain(
        add_momentum(momentum, nesterov=True),
        scale_by_sinkhorn(iterations),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(lr),
    )


def muon(
    lr: Rate,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
    nesterov: bool = True,
    quick: bool = False,
) -> Transform:
    """`p -= lr * (orthogonalize(momentum) + weight_decay * p)`, for hidden matrices.

    `torch.optim.Muon` decays by 0.1 by default, and iterates in bf16 on the CPU too. `quick`
    orthogonalises less exactly in a third of the time, which pays at a CPU's small batches.
    """
    return chain(
        add_momentum(momentum, nesterov),
        scale_by_muon(quick),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(lr),
    )
