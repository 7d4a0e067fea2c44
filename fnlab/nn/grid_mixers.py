"""Blocks that mix information between the cells of a grid, and know nothing about the task.

A sequence is a grid of one row. None of the blocks is causal.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.nn.attention import attention
from fnlab.nn.layers import MLP, linear, rms_norm

# Adam moves each parameter by about the learning rate in a step. Parameters that must move by
# several units within a short run are therefore stored divided by a gain.
BIAS_GAIN, MEMBERSHIP_GAIN = 4.0, 10.0
INITIAL_MEMBERSHIP_LOGIT = -2.5


class LocalMixer(nn.Module):
    """An MLP over each cell's 3x3 neighbourhood, on `[batch, height, width, features]`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # The kernel is stored as a matrix, which is what Muon updates.
        self.up, self.down = linear(9 * width, width, bias=True), linear(width, width, gain=0.5)

    def forward(self, h: Tensor) -> Tensor:
        kernel = self.up.weight.unflatten(1, (3, 3, -1)).movedim(-1, 1)
        near = F.conv2d(rms_norm(h).movedim(-1, 1), kernel, self.up.bias, padding=1)
        return h + self.down(near.movedim(1, -1).relu().square())


class AxialMixer(nn.Module):
    """Message passing along rows and columns, on `[batch, height, width, symbols, features]`.

    A position is one symbol in one cell. Its messages are summed over the cell's symbols, over the
    row, over the column, and over groups of cells that start at random and are learned. There are
    as many groups as rows and columns. One small MLP answers all of these sums.
    """

    def __init__(self, width: int, shape: tuple[int, int]) -> None:
        super().__init__()
        self.send, self.sets = linear(width, width), linear(width, width)
        self.reply, self.mlp = linear(width, width, gain=0.5), MLP(width, 2 * width)
        self.groups = sum(shape)
        logits = torch.randn(self.groups * shape[0] * shape[1]) + INITIAL_MEMBERSHIP_LOGIT
        self.members = nn.Parameter(logits / MEMBERSHIP_GAIN)

    def forward(self, h: Tensor) -> Tensor:
        members = (MEMBERSHIP_GAIN * self.members).sigmoid().view(self.groups, -1)
        messages = self.send(rms_norm(h)).relu().square()
        totals = [messages.sum(axis, keepdim=True) for axis in (1, 2, 3)]
        totals.append((members @ messages.flatten(3).flatten(1, 2)).unflatten(-1, h.shape[3:]))
        flat = [x.flatten(1, -2) for x in totals]
        replies = self.reply(self.sets((torch.cat(flat, 1) + 0.1).log()).relu())
        *lines, groups = replies.split([x.shape[1] for x in flat], 1)
        shares = members / members.sum(0).clamp_min(1)
        h = h + (shares.T @ groups.reshape(len(h), len(members), -1)).reshape(h.shape)
        for reply, total in zip(lines, totals, strict=False):
            h = h + reply.reshape(total.shape)
        return h + self.mlp(rms_norm(h))


class GridAttention(nn.Module):
    """A transformer block on `[batch, height, width, features]`.

    Each head learns a bias for every offset between two cells, and a depthwise convolution passes
    features between neighbours.
    """

    def __init__(self, width: int, heads: int, shape: tuple[int, int]) -> None:
        super().__init__()
        self.heads, self.qkv = heads, linear(width, 3 * width)
        self.out, self.mlp = linear(width, width, gain=0.5), MLP(width, 2 * width)
        self.offsets = nn.Parameter(torch.zeros(heads, 2 * shape[0] - 1, 2 * shape[1] - 1))
        self.near = nn.Parameter(0.2 * torch.randn(min(3, 2 * shape[0] - 1), 3, width))

    def forward(self, h: Tensor) -> Tensor:
        qkv = self.qkv(rms_norm(h).flatten(1, 2)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mixed = attention(q, [k], [v], BIAS_GAIN * offset_bias(self.offsets)[None])
        h = h + self.out(mixed.transpose(1, 2).flatten(2)).reshape(h.shape)
        h = h + _depthwise(rms_norm(h), self.near)
        return h + self.mlp(rms_norm(h))


def offset_bias(table: Tensor) -> Tensor:
    """From a value for each offset, `[heads, 2 * height - 1, 2 * width - 1]`, one for each pair.

    The result is `[heads, cells, cells]`.
    """
    # [heads, query's column, key's column, query's row, key's row]
    bias = _toeplitz(_toeplitz(table).movedim(1, -1))
    return bias.permute(0, 3, 1, 4, 2).flatten(3).flatten(1, 2)


def _toeplitz(table: Tensor) -> Tensor:
    """`result[..., i, j] = table[..., j - i + n - 1]`. Unlike indexing, its gradient is a sum."""
    offsets = table.shape[-1]
    n = (offsets + 1) // 2
    repeated = F.pad(table, (0, 1))[..., None, :].expand(*table.shape[:-1], n, offsets + 1)
    return repeated.flatten(-2)[..., : n * offsets].unflatten(-1, (n, offsets))[..., n - 1 :]


def _depthwise(x: Tensor, kernel: Tensor) -> Tensor:
    """A convolution of each feature by itself, as shifted products that compile to one loop."""
    (height, width), (rows, columns) = x.shape[1:3], kernel.shape[:2]
    x = F.pad(x, (0, 0, columns // 2, columns // 2, rows // 2, rows // 2))
    taps = [(i, j) for i in range(rows) for j in range(columns)]
    first, *rest = (x[:, i : i + height, j : j + width] * kernel[i, j] for i, j in taps)
    return sum(rest, first)
