"""Muon's step: a matrix with its singular values pushed towards 1."""

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.precision import compute_dtype
from fnlab.core.tree import Tree
from fnlab.optim.base import Transform

Coefficients = tuple[tuple[float, float, float], ...]

MUON: Coefficients = ((3.4445, -4.7750, 2.0315),) * 5


def orthogonalize(matrix: Tensor, coefficients: Coefficients = MUON) -> Tensor:
    """Newton-Schulz on the last two axes: `X = aX + (bA + cA^2)X`, where `A = XX^T`."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix
    x = x / x.square().sum((-2, -1), keepdim=True).sqrt().clamp_min(1e-7)
    if compute_dtype("auto", x.device) == torch.bfloat16:
        x = x.bfloat16()
    identity = torch.eye(x.shape[-2], dtype=x.dtype, device=x.device)
    for a, b, c in coefficients:
        gram = x @ x.mT
        x = (a * identity + b * gram + c * (gram @ gram)) @ x
    return (x.mT if tall else x).to(matrix.dtype)


def scale_by_muon(coefficients: Coefficients = MUON) -> Transform:
    """Each leaf orthogonalised as `[rows, everything else]`, times `sqrt(max(1, rows / cols))`."""

    def scaled(name: str, g: Tensor) -> Tensor:
        if g.ndim < 2:
            raise ValueError(
                f"Muon needs matrices, and {name} has the shape {list(g.shape)}: "
                "give such leaves another rule with optim.partition"
            )
        matrix = g.flatten(1)
        gain = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
        return gain * orthogonalize(matrix, coefficients).reshape(g.shape)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        return tree.map_named(scaled, grads), state

    return Transform(lambda params: (), update)
