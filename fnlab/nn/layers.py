"""Small layers that the models share."""

import math

import torch
from torch import Tensor, nn


def rms_norm(x: Tensor) -> Tensor:
    """RMSNorm over the last axis, with no gain: the matrix after it can learn one."""
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def one_hot(ids: Tensor, count: int) -> Tensor:
    """Booleans, and none for an id out of range. Unlike a scatter, it fuses with what reads it."""
    return ids[..., None] == torch.arange(count, device=ids.device)


def linear(inputs: int, outputs: int, *, gain: float = 1.0, bias: bool = False) -> nn.Linear:
    """A linear layer that scales its input's spread by `gain`. A gain of 0 starts it at zero."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    layer.gain = gain  # type: ignore[assignment]
    bound = gain * math.sqrt(3 / inputs)
    nn.init.uniform_(layer.weight, -bound, bound)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def embedding(rows: int, width: int, std: float = 0.1) -> nn.Embedding:
    """A table that starts small, so that a rare row learns quickly."""
    weight = torch.empty(rows, width)
    # On the meta device, a normal draw would spend a second importing the compiler.
    return nn.Embedding.from_pretrained(
        weight if weight.is_meta else weight.normal_(std=std), False
    )


class MLP(nn.Module):
    """Squared ReLU between two matrices. It starts at zero, as a residual branch should."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = linear(width, hidden), linear(hidden, width, gain=0)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).relu().square())


def sinusoids(x: Tensor, size: int, highest: float) -> Tensor:
    """`size` features of each number: waves of frequencies from 1 to `highest`."""
    index = torch.arange(size, device=x.device)
    frequencies = highest ** ((index // 2) / (size // 2 - 1))
    return (x[..., None] * frequencies + index % 2 * (math.pi / 2)).sin()


def rope_tables(positions: Tensor, size: int, base: float) -> tuple[Tensor, Tensor]:
    """RoPE's factors for positions `[..., axes]`. The axes share a head's `size` equally."""
    count = size // 2 // positions.shape[-1]
    frequencies = base ** (-torch.arange(count, device=positions.device) / count)
    angles = (positions[..., None] * frequencies).flatten(-2)[..., None, :]
    signs = 2 * torch.arange(2, device=positions.device)[:, None] - 1
    return angles.cos(), angles.sin() * signs


def rotate(x: Tensor, tables: tuple[Tensor, Tensor]) -> Tensor:
    """RoPE: turn each pair of features, one from either half of the last axis."""
    halves, (cos, sin) = x.unflatten(-1, (2, -1)), tables
    return (halves * cos + halves.flip(-2) * sin).flatten(-2)
