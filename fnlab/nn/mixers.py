"""Blocks that mix information between the positions of a Sudoku grid. None of them is causal.

Each maps hidden states `[batch, positions, width]` to new ones of the same shape.
"""

import torch
from torch import Tensor, nn

from fnlab.nn.attention import attention
from fnlab.nn.grid_mixers import AxialMixer
from fnlab.nn.layers import MLP, linear, rms_norm


class AttentionMixer(nn.Module):
    """A transformer block in which every cell attends to every other."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv = heads, linear(width, 3 * width)
        self.out, self.mlp = linear(width, width, gain=0), MLP(width, 4 * width)

    def forward(self, h: Tensor) -> Tensor:
        q, k, v = self.qkv(rms_norm(h)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        h = h + self.out(attention(q, [k], [v]).transpose(1, 2).flatten(2))
        return h + self.mlp(rms_norm(h))


class MlpMixer(nn.Module):
    """An MLP across the 81 cells, and then one across the features.

    References:
        Tolstikhin et al., "MLP-Mixer: An all-MLP Architecture for Vision", 2021.
        Jolicoeur-Martineau, "Less is More: Recursive Reasoning with Tiny Networks" (TRM), 2025.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.across, self.mlp = MLP(81, 256), MLP(width, 4 * width)

    def forward(self, h: Tensor) -> Tensor:
        h = h + self.across(rms_norm(h).mT).mT
        return h + self.mlp(rms_norm(h))


class ConstraintMixer(nn.Module):
    """Message passing between Sudoku's 729 candidates (a digit in a cell) and its constraints.

    A constraint is a set of nine candidates of which exactly one is true: the digits of a cell, or
    the places of a digit in a row, a column or a box. All 324 constraints share their weights, so
    the network treats all symmetric copies of a puzzle alike.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.send, self.sets = linear(width, width), linear(width, width)
        self.reply, self.mlp = linear(width, width, gain=0.5), MLP(width, 2 * width)

    def forward(self, h: Tensor) -> Tensor:
        # [batch, band, row in the band, stack, column in the stack, digit, width]
        messages = self.send(rms_norm(h)).relu().square().unflatten(1, (3, 3, 3, 3, 9))
        # The sums over each cell, row, column and box.
        totals = [messages.sum(axes, keepdim=True) for axes in ((5,), (3, 4), (1, 2), (2, 4))]
        pooled = (torch.cat([x.flatten(1, 5) for x in totals], 1) + 0.1).log()
        replies = self.reply(self.sets(pooled).relu()).chunk(4, 1)
        received = sum(reply.reshape(x.shape) for reply, x in zip(replies, totals, strict=True))
        h = h + received.flatten(1, 5)  # type: ignore[union-attr]
        return h + self.mlp(rms_norm(h))


class AxialCandidates(AxialMixer):
    """The general mixer of rows and columns, on the 729 candidates. It must find the boxes."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, (9, 9))

    def forward(self, h: Tensor) -> Tensor:
        return super().forward(h.unflatten(1, (9, 9, 9))).flatten(1, 3)


MIXERS = {
    "units": ConstraintMixer,
    "axial": AxialCandidates,
    "mlp": MlpMixer,
    "attention": AttentionMixer,
}


class GridStack(nn.Sequential):
    """A stack of mixer blocks with a final RMSNorm.

    Args:
        mixer: A key of `MIXERS`.
        width: The size of the hidden state.
        layers: The number of blocks.
        heads: The number of attention heads. Only the attention mixer uses it.
    """

    def __init__(self, mixer: str, width: int, layers: int, heads: int) -> None:
        super().__init__(*(MIXERS[mixer](width, heads) for _ in range(layers)))

    def forward(self, h: Tensor) -> Tensor:
        return rms_norm(super().forward(h))
