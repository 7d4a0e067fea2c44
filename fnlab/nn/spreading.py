"""A layer that carries signals far across a grid, at a small part of a convolution's cost."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.core.scan import scan
from fnlab.nn.layers import linear, one_hot

CELLS_PER_CALL = 32
MOST_GROUPS = 5
FULL_GAIN_SIDE = 16
LOG_SOURCE, LOG_COST = 8.0, 8.0  # How much stronger a signal's own source and obstacle start.


class Spreading(nn.Module):
    """Signals that spread from cell to cell and fade, as in a distance transform or a flood fill.

    In each iteration, a cell's signal becomes `max(source, max(its four neighbours) - cost)`. Each
    symbol has a learned source for every signal, and a learned cost for every group of signals. At
    first, each signal comes mostly from one symbol, and each group is slowed by one symbol. The
    output compares learned sums of a group's signals with their largest value in the grid.

    Args:
        symbols: The number of symbols in the input. Their ids start at 1, and 0 is padding.
        width: The number of features in the output.
        side: The longer side of the grids that it trains on.

    References:
        Tamar et al., "Value Iteration Networks", 2016, arXiv:1602.02867.
    """

    def __init__(self, symbols: int, width: int, side: int = FULL_GAIN_SIDE) -> None:
        super().__init__()
        # The parameters are logarithms divided by this gain, which scales Adam's steps. Signals
        # that travel further must be compared more exactly, so larger grids take smaller steps.
        self.gain = gain = min(1, FULL_GAIN_SIDE / side)
        self.groups = groups = min(symbols, MOST_GROUPS)
        own = one_hot(torch.arange(-1, symbols) % groups, groups).float()  # [id, group]
        sources = LOG_SOURCE * own.repeat_interleave(groups, 1) - 1
        logs = torch.cat([sources, LOG_COST * own - 1], 1)
        self.table = nn.Parameter(((logs + 0.3 * torch.randn_like(logs)) / gain).flatten())
        self.sums = nn.Parameter(0.5 * torch.randn(groups**3) / gain)
        self.out = linear(groups**2, width, gain=0.25)

    def start(self, ids: Tensor) -> Tensor:
        """The signals before the first call, `[batch, height, width, signals]`."""
        return torch.zeros(*ids.shape, self.groups**2, device=ids.device)

    def forward(self, signals: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Spread the signals 32 cells further. Return their features, and the new signals."""
        groups, inside = self.groups, (ids > 0)[..., None]
        table = (self.gain * self.table).exp().view(-1, groups**2 + groups)
        sources, costs = F.embedding(ids, table).split([groups**2, groups], -1)
        sources, costs = sources * inside, costs.repeat(1, 1, 1, groups).where(inside, torch.inf)

        def spread(signals: Tensor, _: None) -> tuple[Tensor, tuple[()]]:
            x = F.pad(signals, (0, 0, 1, 1, 1, 1))
            vertical = torch.maximum(x[:, :-2, 1:-1], x[:, 2:, 1:-1])
            horizontal = torch.maximum(x[:, 1:-1, :-2], x[:, 1:-1, 2:])
            return torch.maximum(sources, torch.maximum(vertical, horizontal) - costs), ()

        signals = scan(spread, signals, length=CELLS_PER_CALL)[0]
        # A product and a sum stay in fp32 under mixed precision, where a matmul would round.
        weights = (self.gain * self.sums).exp().view(groups, groups, groups)
        sums = (signals.unflatten(-1, (groups, 1, groups)) * weights).sum(-3).flatten(-2)
        return self.out((sums.amax((1, 2), keepdim=True) - sums).log1p()), signals


def has_settled(before: Tensor, after: Tensor) -> Tensor:
    """For each example, whether no signal has risen anywhere by half of its highest value."""
    return (2 * (after - before) <= after.amax((1, 2), keepdim=True)).flatten(1).all(1)
