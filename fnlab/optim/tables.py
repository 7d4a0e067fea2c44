"""Rules for embedding tables and output heads."""

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.ranges import require_at_least
from fnlab.core.tree import Tree
from fnlab.optim.base import Transform, accepting_loss, gradients_by_name
from fnlab.optim.rows import Rows


def scale_by_sinkhorn(iterations: int = 3) -> Transform:
    """Normalize a matrix's columns and then its rows, in turn, to a root mean square of 1.

    A row that is far smaller than the others stays small, so the fading momentum of a token that
    has not occurred lately is not blown up.

    Args:
        iterations: How many times the columns and then the rows are normalized.

    Returns:
        A transformation with no state, for leaves of the shape `[rows, columns]`.

    Example:
        >>> scale_by_sinkhorn().update(torch.tensor([[2.0, -8.0]]), (), None)[0]
        tensor([[ 1.0000, -1.0000]])

    References:
        Scetbon et al., "Gradient Multi-Normalization for Stateless and Scalable LLM Training",
        2025.
    """
    require_at_least(1, iterations=iterations)

    def normalize(g: Tensor) -> Tensor:
        squares, rows = g.square(), torch.ones_like(g[:, :1])
        # The loop updates the squared scale of each row and column, and never rewrites the matrix.
        for _ in range(iterations):
            columns = 1 / ((squares * rows).mean(0, keepdim=True) + 1e-30)
            sizes = (squares * columns).mean(1, keepdim=True)
            rows = 1 / (sizes + 1e-6 * sizes.mean() + 1e-30)
        return g * columns.sqrt() * rows.sqrt()

    return Transform(lambda params: (), lambda g, state, params: (tree.map(normalize, g), state))


def on_rows(rule: Transform) -> Transform:
    """Run a rule on the touched rows alone, for the leaves whose gradient is `Rows`.

    As in `torch.optim.SparseAdam`, the other rows and their state do not change. Dense leaves are
    updated as usual. `fnlab.touched_rows` gives such gradients.

    Args:
        rule: Any transformation whose state for a parameter has that parameter's name and shape,
            which holds for all of fnlab's but Adafactor and SOAP.

    Returns:
        A transformation with the state of `rule`, whose updates for those leaves are `Rows`.

    Example:
        >>> from fnlab import optim
        >>> rule, params = on_rows(optim.sgd(0.5, momentum=0.9)), {"table": torch.ones(3, 1)}
        >>> grads = {"table": Rows(torch.tensor([1]), torch.ones(1, 1))}
        >>> updates, state = rule.update(grads, rule.init(params), params)
        >>> optim.apply_updates(params, updates)["table"].flatten()
        tensor([1.0000, 0.5000, 1.0000])
    """
    init, inner_update = rule[0], accepting_loss(rule[1])

    def update(
        grads: Tree, state: Tree, params: Tree, *, loss: Tensor | None = None
    ) -> tuple[Tree, Tree]:
        sparse = {n: g for n, g in gradients_by_name(grads, params).items() if isinstance(g, Rows)}

        def touched(path: str) -> Rows | None:
            """The sparse gradient of the parameter that a leaf of the state belongs to."""
            return next((g for name, g in sparse.items() if f"/{path}".endswith(f"/{name}")), None)

        for path in tree.named_leaves(state):
            if touched(path) is None and touched(path.rpartition("/")[0]) is not None:
                raise ValueError(f"on_rows needs a rule with a state for each row, unlike {path}")

        def gather(path: str, x: Tensor) -> Tensor:
            return x if (g := touched(path)) is None else x[g.index] * g.is_first()

        def scatter(path: str, new: Tensor, old: Tensor) -> Tensor:
            return new if (g := touched(path)) is None else Rows(g.index, new).put(old)

        def as_rows(path: str, u: Tensor) -> Tensor | Rows:
            return u if (g := touched(path)) is None else Rows(g.index, u * g.is_first())

        row_grads = tree.map(lambda _, g: g.values if isinstance(g, Rows) else g, params, grads)
        row_state, row_params = tree.map_named(gather, state), tree.map_named(gather, params)
        updates, row_state = inner_update(row_grads, row_state, row_params, loss=loss)
        return tree.map_named(as_rows, updates), tree.map_named(scatter, row_state, state)

    return Transform(init, update)
