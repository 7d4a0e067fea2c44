"""Rules for embedding tables and output heads."""

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.optim.base import Transform
from fnlab.optim.rows import Rows


def scale_by_sinkhorn(iterations: int = 3) -> Transform:
    """Normalise a matrix's columns and then its rows, in turn, to a root mean square of 1.

    A row that is far smaller than the others, as a token's that has not come lately, stays small.
    """

    def balanced(g: Tensor) -> Tensor:
        squares, rows = g.square(), torch.ones_like(g[:, :1])
        for _ in range(iterations):  # On the squares of the factors, so the matrix is only read.
            columns = 1 / ((squares * rows).mean(0, keepdim=True) + 1e-30)
            sizes = (squares * columns).mean(1, keepdim=True)
            rows = 1 / (sizes + 1e-6 * sizes.mean() + 1e-30)
        return g * columns.sqrt() * rows.sqrt()

    return Transform(lambda params: (), lambda g, state, params: (tree.map(balanced, g), state))


def on_rows(rule: Transform) -> Transform:
    """Run a rule on the touched rows alone, for leaves whose gradient is `Rows`.

    As in `torch.optim.SparseAdam`, the other rows and their state stand still. The rule's state
    for a leaf must lie under the leaf's name, as it does in all of fnlab's.
    """
    init, inner = rule

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        sparse: dict[str, Rows] = {}
        tree.map_named(lambda n, _, g: isinstance(g, Rows) and sparse.update({n: g}), params, grads)

        def touched(name: str) -> Rows | None:
            return next((g for own, g in sparse.items() if f"/{name}".endswith(f"/{own}")), None)

        def gather(name: str, x: Tensor) -> Tensor:
            return x if (g := touched(name)) is None else x[g.index] * g.is_first()

        def scatter(name: str, old: Tensor, new: Tensor) -> Tensor:
            return new if (g := touched(name)) is None else Rows(g.index, new).put(old)

        def as_rows(name: str, u: Tensor) -> Tensor | Rows:
            return u if (g := touched(name)) is None else Rows(g.index, u * g.is_first())

        compact = tree.map(lambda _, g: g.values if isinstance(g, Rows) else g, params, grads)
        updates, new = inner(compact, tree.map_named(gather, state), tree.map_named(gather, params))
        return tree.map_named(as_rows, updates), tree.map_named(scatter, state, new)

    return Transform(init, update)
