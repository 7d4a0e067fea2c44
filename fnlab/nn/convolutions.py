"""Convolutions on grids whose features come last: `[batch, rows, columns, features]`."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from fnlab.nn.layers import linear, rms_norm


class Conv3x3(nn.Module):
    """A 3x3 convolution whose output starts with `gain` times the standard deviation of its input.

    Its weight is stored as a matrix, `[outputs, 3 * 3 * inputs]`. That is the layout in which the
    kernels for channels-last data read it, and the shape in which Muon updates it.
    """

    def __init__(self, inputs: int, outputs: int, *, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, 9 * inputs))
        nn.init.normal_(self.weight, std=gain / math.sqrt(9 * inputs))

    def forward(self, x: Tensor) -> Tensor:
        kernel = rearrange(self.weight, "o (h w i) -> o i h w", h=3, w=3)
        return F.conv2d(x.permute(0, 3, 1, 2), kernel, padding=1).permute(0, 2, 3, 1)


class ConvBlock(nn.Module):
    """A residual convolution whose features are scaled and shifted by each example's embedding."""

    def __init__(self, width: int, embedding_size: int) -> None:
        super().__init__()
        self.modulation = linear(embedding_size, 2 * width, gain=0, bias=True)
        self.conv, self.out = Conv3x3(width, width), linear(width, width, gain=0)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, None, None].chunk(2, -1)
        return x + self.out(F.silu(self.conv(rms_norm(x)) * (1 + scale) + shift))
