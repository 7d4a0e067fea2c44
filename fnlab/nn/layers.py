"""Small layers that the models share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

NORM_EPSILON = 1e-6


def rms_norm(x: Tensor) -> Tensor:
    """RMSNorm over the last axis. It has no gain, since the matrix after it can learn one.

    References:
        Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019.
    """
    return x * (x.square().mean(-1, keepdim=True) + NORM_EPSILON).rsqrt()


def one_hot(ids: Tensor, count: int) -> Tensor:
    """Boolean one-hot vectors, `[..., count]`, which are all false for an id out of range.

    Unlike `F.one_hot`, which scatters, it can be fused with the operator that reads it.
    """
    return ids[..., None] == torch.arange(count, device=ids.device)


def linear(inputs: int, outputs: int, *, gain: float = 1.0, bias: bool = False) -> nn.Linear:
    """A linear layer whose output starts with `gain` times the standard deviation of its input."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    layer.gain = gain  # type: ignore[assignment]
    bound = gain * math.sqrt(3 / inputs)
    nn.init.uniform_(layer.weight, -bound, bound)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def embedding(rows: int, width: int, std: float = 0.1) -> nn.Embedding:
    """An embedding table with small initial values, so that rare rows learn quickly."""
    weight = torch.empty(rows, width).normal_(std=std)
    return nn.Embedding.from_pretrained(weight, freeze=False)


@contextmanager
def shapes_only() -> Iterator[None]:
    """Build modules on the `meta` device, where they take no memory, and draw no initial values.

    On that device, torch would import its compiler and SymPy for the first draw.
    """
    with torch.device("meta"), _WithoutDraws():
        yield


class _WithoutDraws(TorchFunctionMode):
    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn in (Tensor.normal_, nn.init.uniform_, nn.init.kaiming_uniform_):
            return args[0] if args else kwargs["tensor"]
        return fn(*args, **(kwargs or {}))


class MLP(nn.Module):
    """Two linear layers around a squared ReLU. Its output starts at zero, for a residual branch.

    References:
        So et al., "Primer: Searching for Efficient Transformers for Language Modeling", 2021.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = linear(width, hidden), linear(hidden, width, gain=0)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).relu().square())


class GatedMLP(nn.Module):
    """SwiGLU: `down(silu(gate(x)) * up(x))`. Its output starts at zero, for a residual branch.

    References:
        Shazeer, "GLU Variants Improve Transformer", 2020.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width, gain=0)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def sinusoids(x: Tensor, size: int, highest: float) -> Tensor:
    """Sinusoidal features, `[..., size]`, with frequencies from 1 to `highest`."""
    index = torch.arange(size, device=x.device)
    frequencies = highest ** ((index // 2) / (size // 2 - 1))
    return (x[..., None] * frequencies + index % 2 * (math.pi / 2)).sin()


def rope_tables(positions: Tensor, size: int, base: float) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines of a rotary position embedding (RoPE).

    Args:
        positions: `[..., axes]`. The axes share a head's features equally.
        size: The number of features in a head.
        base: The frequencies fall geometrically from 1 towards `1 / base`.

    Returns:
        The tables for `rotate`, of shapes `[..., 1, size / 2]` and `[..., 2, size / 2]`.

    References:
        Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding", 2021.
    """
    count = size // 2 // positions.shape[-1]
    frequencies = base ** (-torch.arange(count, device=positions.device) / count)
    angles = (positions[..., None] * frequencies).flatten(-2)[..., None, :]
    signs = 2 * torch.arange(2, device=positions.device)[:, None] - 1
    return angles.cos(), angles.sin() * signs


def rotate(x: Tensor, tables: tuple[Tensor, Tensor]) -> Tensor:
    """Apply RoPE to `[..., size]`. Feature `i` is paired with feature `i + size / 2`."""
    halves, (cos, sin) = x.unflatten(-1, (2, -1)), tables
    return (halves * cos + halves.flip(-2) * sin).flatten(-2)
