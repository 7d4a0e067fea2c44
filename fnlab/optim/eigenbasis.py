"""Adam in the eigenbasis of Shampoo's preconditioner, which is the core of SOAP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fnlab.core import private, tree
from fnlab.core.ranges import require_at_least, require_fraction
from fnlab.core.tree import Tree
from fnlab.optim.arithmetic import (
    at_least_float32,
    bias_correction,
    float_zeros,
    moved_towards,
    safe_sqrt,
)
from fnlab.optim.base import Transform
from fnlab.optim.state import HYPER, counter, hyper

MAX_DIM = 2048


def scale_by_soap(
    b1: float = 0.95,
    b2: float = 0.95,
    eps: float = 1e-8,
    refresh_every: int = 10,
    max_dim: int = MAX_DIM,
) -> Transform:
    """Replace each gradient by Adam's direction in the eigenbases of `g g^T` and `g^T g`.

    Each axis of a leaf with two or more axes has a running mean of such products, and a basis.
    Vectors and scalars get plain Adam. The first update only starts the means, and outputs zeros.
    The second finds their eigenvectors, which one power iteration refreshes from then on. The other
    updates run no decomposition, even under `jit` and `vmap`.

    Args:
        b1: The decay rate of the first moment.
        b2: The decay rate of the second moment and of the products.
        eps: Added to the denominator.
        refresh_every: The number of updates between two refreshes of the bases.
        max_dim: A longer axis, such as a vocabulary, is not rotated.

    Returns:
        A transformation whose state has Adam's moments, and two square matrices for each axis.

    Example:
        >>> rule, grads = scale_by_soap(), torch.tensor([[3.0, 0.0], [0.0, -1.0]])
        >>> _, state = rule.update(grads, rule.init(grads))
        >>> rule.update(grads, state)[0].diagonal().round(decimals=3)
        tensor([ 1., -1.])
    """
    require_fraction(b1=b1, b2=b2)
    require_at_least(0, eps=eps, max_dim=max_dim)
    require_at_least(1, refresh_every=refresh_every)

    def axes_of(x: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(x.shape) if x.ndim > 1 and 1 < size <= max_dim]

    def init(params: Tree) -> Tree:
        def squares(x: Tensor) -> tuple[Tensor, ...]:
            return tuple(x.new_zeros(x.shape[axis], x.shape[axis]) for axis in axes_of(x))

        m = float_zeros(params)
        return {
            HYPER: hyper(params, gain1=1 - b1, gain2=1 - b2, eps=eps, refresh_every=refresh_every),
            "count": counter(params),
            "m": m,
            "v": float_zeros(params),
            "products": tree.map(squares, m),
            "bases": tree.map(squares, m),
        }

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        gain1, gain2, eps = (state[HYPER][name] for name in ("gain1", "gain2", "eps"))
        count, every = state["count"], state[HYPER]["refresh_every"].long().clamp_min(1)
        has_started, steps = count > 0, count.clamp_min(1)
        is_first, is_due = count == 1, has_started & ((count - 1) % every == 0)
        scale = bias_correction(gain1, steps) * bias_correction(gain2, steps).rsqrt()

        def update_leaf(
            g: Tensor, m: Tensor, v: Tensor, products: Sequence[Tensor], bases: Sequence[Tensor]
        ) -> tuple[Tree, ...]:
            g, rotations = at_least_float32(g), {}
            # The bases come from the stored products, which eager and compiled code read alike.
            # Eigenvectors can change entirely with the rounding of their matrix.
            for axis, product, basis in zip(axes_of(g), products, bases, strict=True):
                rotations[axis], order = _REFRESH(
                    is_due, is_first, product.detach(), basis.detach()
                )
                v = v.index_select(axis, order)
            m = moved_towards(m, g, gain1 * has_started)
            v = moved_towards(v, _rotated(g, rotations).square(), gain2 * has_started)
            direction = _rotated(m, rotations) / (safe_sqrt(v) + eps) * scale
            products = tuple(
                moved_towards(product, _outer_product(g, axis), gain2)
                for axis, product in zip(rotations, products, strict=True)
            )
            inverses = {axis: basis.mT for axis, basis in rotations.items()}
            return _rotated(direction, inverses), m, v, products, tuple(rotations.values())

        names = ("m", "v", "products", "bases")
        results = tree.map(update_leaf, grads, *(state[name] for name in names))
        updates, *parts = (tree.map(lambda _, x, i=i: x[i], grads, results) for i in range(5))
        return updates, state | dict(zip(names, parts, strict=True)) | {"count": count + 1}

    return Transform(init, update)


def _rotated(x: Tensor, rotations: dict[int, Tensor]) -> Tensor:
    for axis, basis in rotations.items():
        x = (x.movedim(axis, -1) @ basis).movedim(-1, axis)
    return x.contiguous()


def _outer_product(g: Tensor, axis: int) -> Tensor:
    rows = g.movedim(axis, 0).flatten(1)
    return rows @ rows.mT


def _refresh(
    is_due: Tensor, is_first: Tensor, product: Tensor, basis: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the next basis, and for each of its columns the old column that it replaces."""
    order = torch.arange(len(basis), device=basis.device)
    if not is_due:
        return basis.clone(memory_format=torch.contiguous_format), order
    if is_first:  # `eigh` raises on a NaN, whereas a step is meant to be skipped.
        return torch.linalg.eigh(product.nan_to_num(0, 0, 0))[1].flip(1).contiguous(), order
    iterated = product @ basis
    order = (basis * iterated).sum(0).argsort(descending=True, stable=True)
    return torch.linalg.qr(iterated[:, order])[0].contiguous(), order


def _refresh_each(info: Any, axes: Any, *args: Tensor) -> Any:
    """The `vmap` rule of `_REFRESH`. Members may be due at different steps, so it loops."""
    members = (
        [x if axis is None else x.select(axis, i) for x, axis in zip(args, axes, strict=True)]
        for i in range(info.batch_size)
    )
    return tree.stack([tuple(_REFRESH(*member)) for member in members]), (0, 0)


# A traced branch computes both of its sides. An operator is opaque, so it decides as the step runs.
_REFRESH = private.define(
    "refresh_basis(Tensor is_due, Tensor is_first, Tensor product, Tensor basis)"
    " -> (Tensor, Tensor)",
    _refresh,
    lambda is_due, is_first, product, basis: (
        basis.new_empty(basis.shape),
        basis.new_empty(len(basis), dtype=torch.int64),
    ),
)
torch.library.register_vmap(_REFRESH, _refresh_each)
