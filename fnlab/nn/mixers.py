"""Ways for the positions of a Sudoku grid to read each other. None of them is causal."""

import torch
from torch import Tensor, nn

from fnlab.nn.attention import attention
from fnlab.nn.layers import MLP, linear, rms_norm


class Attention(nn.Module):
    """Every cell attends to every other."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv = heads, linear(width, 3 * width)
        self.out, self.mlp = linear(width, width, gain=0), MLP(width, 4 * width)

    def forward(self, h: Tensor) -> Tensor:
        q, k, v = self.qkv(rms_norm(h)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        h = h + self.out(attention(q, [k], [v]).transpose(1, 2).flatten(2))
        return h + self.mlp(rms_norm(h))


class Across(nn.Module):
    """An MLP across the 81 cells, and then one across the features, as in TRM."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.across, self.mlp = MLP(81, 256), MLP(width, 4 * width)

    def forward(self, h: Tensor) -> Tensor:
        h = h + self.across(rms_norm(h).mT).mT
        return h + self.mlp(rms_norm(h))


class Units(nn.Module):
    """An MLP across each set of nine candidates of which one is true: a cell's digits, or one
    digit's places in a row, a column or a box. All 324 sets share its weights, so the network
    treats every symmetric copy of a puzzle alike.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.send, self.sets = linear(width, width), linear(width, width)
        self.reply, self.mlp = linear(width, width, gain=0.5), MLP(width, 2 * width)

    def forward(self, h: Tensor) -> Tensor:
        # [batch, band, row in the band, stack, column in the stack, digit, width]
        sent = self.send(rms_norm(h)).relu().square().unflatten(1, (3, 3, 3, 3, 9))
        totals = [sent.sum(axes, keepdim=True) for axes in ((5,), (3, 4), (1, 2), (2, 4))]
        pooled = (torch.cat([x.flatten(1, 5) for x in totals], 1) + 0.1).log()
        replies = self.reply(self.sets(pooled).relu()).chunk(4, 1)
        heard = sum(reply.reshape(x.shape) for reply, x in zip(replies, totals, strict=True))
        h = h + heard.flatten(1, 5)  # type: ignore[union-attr]
        return h + self.mlp(rms_norm(h))


MIXERS = {"units": Units, "mlp": Across, "attention": Attention}


class GridStack(nn.Sequential):
    def __init__(self, mixer: str, width: int, layers: int, heads: int) -> None:
        super().__init__(*(MIXERS[mixer](width, heads) for _ in range(layers)))

    def forward(self, h: Tensor) -> Tensor:
        return rms_norm(super().forward(h))
