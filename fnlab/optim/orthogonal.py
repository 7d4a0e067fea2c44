"""Muon's step: a matrix with its singular values pushed towards 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.precision import compute_dtype
from fnlab.core.tree import Tree
from fnlab.optim.base import Transform

MUON = ((3.4445, -4.7750, 2.0315),) * 5
# Each polynomial is the one nearest to 1 on what the one before makes of [0.015, 1].
QUICK = ((7.8251, -22.1987, 16.0329), (3.3874, -2.4923, 0.4948), (2.3835, -1.7173, 0.4118))


def orthogonalize(matrix: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration: five times `X = (a + bA + cA^2)X`, where `A = XX^T`.

    The matrix may be a stack of them.
    """
    x = _wide(matrix)
    x = x / x.square().sum((-2, -1), keepdim=True).sqrt().clamp_min(1e-7)
    if compute_dtype("auto", x.device) == torch.bfloat16:
        x = x.bfloat16()
    for coefficients in MUON:
        x = _polynomial(x @ x.mT, *coefficients) @ x
    return _like(x, matrix)


def _orthogonalize_each(matrices: Sequence[Tensor]) -> list[Tensor]:
    """One matrix is too little work for a GPU, so there those of a shape go together."""
    if all(x.is_cpu for x in matrices):
        return [orthogonalize(x) for x in matrices]
    stacks = {
        shape: iter(orthogonalize(torch.stack([x for x in matrices if x.shape == shape])))
        for shape in dict.fromkeys(x.shape for x in matrices)
    }
    return [next(stacks[x.shape]) for x in matrices]


def orthogonalize_quickly(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Three iterations bring singular values over 1.5% of their 4-norm to within a fifth of 1.

    They run on `A` alone, for all matrices with one shorter side together, so that each matrix
    itself is in two products only. That takes float32. A matrix may be a stack of them.
    """
    wide, results = [_wide(matrix) for matrix in matrices], list(matrices)
    for side in {x.shape[-2]: None for x in wide}:
        members = [i for i, x in enumerate(wide) if x.shape[-2] == side]
        grams = [(wide[i] @ wide[i].mT).reshape(-1, side, side) for i in members]
        gram = torch.cat(grams)
        gram = gram / (trace := gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-30)
        gram = gram / (bound := gram.square().sum((1, 2), keepdim=True).sqrt() + 1e-7)
        total = factor = _polynomial(gram, *QUICK[0])
        for coefficients in QUICK[1:]:
            gram = factor @ gram @ factor
            factor = _polynomial(gram, *coefficients)
            total = factor @ total
        roots = (total * trace.rsqrt() * bound.rsqrt()).split([len(x) for x in grams])
        for i, root in zip(members, roots, strict=True):
            results[i] = _like(root.reshape(*wide[i].shape[:-1], side) @ wide[i], matrices[i])
    return results


def scale_by_muon(quick: bool = False) -> Transform:
    """Each leaf orthogonalised as `[rows, everything else]`, times `sqrt(max(1, rows / cols))`."""

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        for name, g in tree.named_leaves(grads).items():
            if g.ndim < 2:
                raise ValueError(
                    f"Muon needs matrices, and {name} has the shape {list(g.shape)}: "
                    "give such leaves another rule with optim.partition"
                )
        leaves, spec = tree.flatten(grads)
        matrices = [g.flatten(1) for g in leaves]
        results = (orthogonalize_quickly if quick else _orthogonalize_each)(matrices)
        scaled = [
            (max(1, x.shape[0] / x.shape[1]) ** 0.5 * x).reshape(g.shape)
            for x, g in zip(results, leaves, strict=True)
        ]
        return tree.unflatten(spec, scaled), state

    return Transform(lambda params: (), update)


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    return a * identity + b * gram + c * (gram @ gram)


def _wide(matrix: Tensor) -> Tensor:
    x = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    return x.mT if x.shape[-2] > x.shape[-1] else x


def _like(x: Tensor, matrix: Tensor) -> Tensor:
    return (x if x.shape == matrix.shape else x.mT).to(matrix.dtype)
