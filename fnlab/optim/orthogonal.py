"""The Newton-Schulz iteration behind Muon, which pushes a matrix's singular values towards 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.precision import compute_dtype
from fnlab.core.tree import Tree
from fnlab.optim.base import Transform

# The coefficients (a, b, c) of each iteration.
MUON_COEFFICIENTS = ((3.4445, -4.7750, 2.0315),) * 5
# Each polynomial is the closest to 1 on the interval that the ones before it map [0.015, 1] to.
QUICK_COEFFICIENTS = (
    (7.8251, -22.1987, 16.0329),
    (3.3874, -2.4923, 0.4948),
    (2.3835, -1.7173, 0.4118),
)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Push the singular values of a matrix towards 1, and keep its singular vectors.

    `X` starts as the matrix over its Frobenius norm. Five times, `X = (a + bA + cA^2) X`, where
    `A = XX^T`. Muon's coefficients trade exactness for speed, so the singular values end near 1,
    mostly between 0.7 and 1.2.

    Args:
        matrix: `[..., rows, columns]`. Each matrix of a stack is treated by itself.

    Returns:
        A tensor of the same shape and dtype.

    Example:
        >>> values = torch.linalg.svdvals(orthogonalize(torch.diag(torch.tensor([9.0, 1.0]))))
        >>> bool(((values > 0.6) & (values < 1.3)).all())
        True

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """
    x = _as_wide_matrix(matrix)
    x = x / x.square().sum((-2, -1), keepdim=True).sqrt().clamp_min(1e-7)
    if compute_dtype("auto", x.device) == torch.bfloat16:
        x = x.bfloat16()
    for coefficients in MUON_COEFFICIENTS:
        x = _polynomial(x @ x.mT, *coefficients) @ x
    return _restore_layout(x, matrix)


def _orthogonalize_each(matrices: Sequence[Tensor]) -> list[Tensor]:
    """One matrix is too little work for a GPU, so matrices of one shape are stacked there."""
    if all(x.is_cpu for x in matrices):
        return [orthogonalize(x) for x in matrices]
    stacks = {
        shape: iter(orthogonalize(torch.stack([x for x in matrices if x.shape == shape])))
        for shape in dict.fromkeys(x.shape for x in matrices)
    }
    return [next(stacks[x.shape]) for x in matrices]


def orthogonalize_quickly(matrices: Sequence[Tensor], damping: float = 0.0) -> list[Tensor]:
    """Orthogonalize each `[..., rows, columns]` tensor roughly, in three iterations.

    A singular value that is at least 1.5% of the 4-norm of all of them ends between 0.8 and 1.2.
    The iterations run on the Gram matrix `XX^T` alone, so that `X` itself is in only two products,
    and Gram matrices of one size are stacked. This form needs float32.

    With `damping`, a singular value `s` ends near `s / sqrt(s^2 + damping * mean(s^2))`. The weak
    directions of a gradient are mostly noise, and are then raised less.
    """
    wide, results = [_as_wide_matrix(matrix) for matrix in matrices], list(matrices)
    for side in dict.fromkeys(x.shape[-2] for x in wide):
        members = [i for i, x in enumerate(wide) if x.shape[-2] == side]
        grams = [(wide[i] @ wide[i].mT).reshape(-1, side, side) for i in members]
        gram = torch.cat(grams)
        trace = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-30
        gram = gram / trace
        if damping:
            gram = gram + damping / side * torch.eye(side, dtype=gram.dtype, device=gram.device)
        bound = gram.square().sum((1, 2), keepdim=True).sqrt() + 1e-7  # On the eigenvalues.
        gram = gram / bound
        total = factor = _polynomial(gram, *QUICK_COEFFICIENTS[0])
        for coefficients in QUICK_COEFFICIENTS[1:]:
            gram = factor @ gram @ factor
            factor = _polynomial(gram, *coefficients)
            total = factor @ total
        inverse_roots = (total * trace.rsqrt() * bound.rsqrt()).split([len(x) for x in grams])
        for i, inverse_root in zip(members, inverse_roots, strict=True):
            orthogonal = inverse_root.reshape(*wide[i].shape[:-1], side) @ wide[i]
            results[i] = _restore_layout(orthogonal, matrices[i])
    return results


def scale_by_muon(quick: bool = False) -> Transform:
    """Replace each gradient by `sqrt(max(1, rows / columns)) * orthogonalize(g)`.

    A leaf with more than two axes, such as a convolution's kernel, is treated as the matrix
    `[first axis, all other axes]`.

    Args:
        quick: Use three tuned iterations in place of five, which is less exact.

    Returns:
        A transformation with no state.

    Raises:
        ValueError: From `update`, for a leaf with fewer than two axes.

    Example:
        >>> scale_by_muon().update(torch.ones(8, 3, 3, 3), ())[0].shape
        torch.Size([8, 3, 3, 3])
    """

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


def _as_wide_matrix(matrix: Tensor) -> Tensor:
    """Convert to at least float32, and transpose so that there are no more rows than columns."""
    x = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    return x.mT if x.shape[-2] > x.shape[-1] else x


def _restore_layout(x: Tensor, matrix: Tensor) -> Tensor:
    """Undo `_as_wide_matrix(matrix)`."""
    return (x if x.shape == matrix.shape else x.mT).to(matrix.dtype)
