"""MRPT: a multi-resolution patch transformer that corrects a linear forecast."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.methods.forecasting.history import FLOOR, HALF_LIVES, History, centred, history, recent
from fnlab.methods.forecasting.linear import PHASES, Linear, WindowShape
from fnlab.methods.forecasting.student_t import StudentT
from fnlab.models.mrpt_presets import SHAPES
from fnlab.nn.attention import attention
from fnlab.nn.layers import MLP, linear, rms_norm

ZOOMS = (1, 4, 16)  # Each resolution's patches are this much shorter than the longest.
HARMONICS = 4
SIMPLE = 6  # Simple forecasts that the mean can be moved towards.
GATE = 0.3  # Slows the learning of how far.


@dataclass(frozen=True, kw_only=True)
class MrptConfig(WindowShape):
    width: int = SHAPES["small"]["width"]
    layers: int = SHAPES["small"]["layers"]
    heads: int = SHAPES["small"]["heads"]
    patches: int = SHAPES["small"]["patches"]
    """At each resolution, and at most this many in the horizon."""
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"the width, {self.width}, must be a multiple of the heads")

    @classmethod
    def preset(cls, name: str, **fields: Any) -> "MrptConfig":
        return cls(**SHAPES[name] | fields)

    @property
    def patch_sizes(self) -> list[int]:
        """The longest cover the context, and shorter ones its most recent part."""
        return sorted({-(-self.context // (self.patches * zoom)) for zoom in ZOOMS})


class Mrpt(nn.Module):
    """`model(past, future)` is a Student-t `[batch, horizon]`, for a batch of `Windows`.

    It starts as its linear path, `model.linear`, which gradients leave as it was fitted. One token
    for each patch of the horizon attends to the context, and moves that forecast and its spread.

    The transformer sees a training window upright or upside down at random, and is told which.
    That slows its learning of the training rows by heart. A forecast is the mean of both views.
    """

    def __init__(self, config: MrptConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.linear = Linear(config)
        self.stride = -(-config.horizon // config.patches)
        self.queries = -(-config.horizon // self.stride)
        channels = 2 + config.past_covariates + config.future_covariates
        self.embed = nn.ModuleList(linear(size * channels, width) for size in config.patch_sizes)
        # Zero, so that a model which never met a gap takes no fright at one.
        self.gaps = nn.ModuleList(linear(size, width, gain=0) for size in config.patch_sizes)
        self.status = linear(len(HALF_LIVES) + 2, width, gain=0)
        self.volatility = linear(len(HALF_LIVES), width)
        self.ahead = linear(self.stride * (1 + config.future_covariates), width)
        self.calendar = linear(2 * HARMONICS * PHASES, width, gain=0.5)
        tokens = config.patches * len(self.embed) + self.queries
        self.positions = nn.Parameter(0.5 * torch.randn(tokens, width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.drop = nn.Dropout(config.dropout)
        self.head = linear(width, 3 * self.stride + SIMPLE, gain=0, bias=True)

    def forward(self, past: Tensor, future: Tensor) -> StudentT:
        seen = history(past, self.config.returns)
        base = StudentT(*(x.detach() for x in self.linear.read(seen, past, future)))
        up = torch.ones_like(seen.size)
        signs = [(torch.rand_like(up) < 0.5) * 2 - up] if self.training else [up, -up]
        views = [self._view(sign, seen, base, past, future) for sign in signs]
        move, widen, tails = (torch.stack(parts).mean(0) for parts in zip(*views, strict=True))
        return StudentT(
            base.loc + move,
            base.scale * (3 * (widen / 3).tanh()).exp(),
            2 + (base.df - 2) * (2 * (tails / 2).tanh()).exp(),
        )

    def start(self, past: Tensor, future: Tensor) -> StudentT:
        """The linear path's forecast."""
        return self.linear(past, future)

    def _view(
        self, sign: Tensor, seen: History, base: StudentT, past: Tensor, future: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        config, size = self.config, seen.size + FLOOR
        values = (seen.changes if config.returns else seen.filled - seen.level) * sign / size
        expected = (base.loc - seen.level) * sign / size
        tokens = [*self._context(values, seen, past), self._horizon(expected, past, future)]
        h = self.drop(torch.cat(tokens, 1) + self.positions + self._summary(seen, sign)[:, None])
        for i, block in enumerate(self.blocks, 1):
            h = block(h, self.queries if i == config.layers else h.shape[1])
        steps, gates = self.head(rms_norm(h)).split([3 * self.stride, SIMPLE], -1)
        shift, widen, tails = (
            steps.unflatten(-1, (3, -1)).movedim(2, 0).flatten(2)[..., : config.horizon]
        )
        move = sign * shift * base.scale * (seen.size / size)  # A constant stays constant.
        if not config.returns:
            gates = gates[:, :, None].expand(-1, -1, self.stride, -1).flatten(1, 2)
            move = move + GATE * (
                gates[:, : config.horizon] * (self._simple(seen) - base.loc[..., None])
            ).sum(-1)
        return move, widen, tails

    def _context(self, values: Tensor, seen: History, past: Tensor) -> list[Tensor]:
        sizes = (seen.changes.abs() / (seen.size + FLOOR)).log1p()
        steps = torch.stack([_squashed(values), sizes], 1)  # [batch, channels, context]
        if past.shape[-1] > 1:
            steps = torch.cat([steps, _squashed(centred(past[..., 1:], past[..., 1:])).mT], 1)

        def patched(steps: Tensor, size: int) -> Tensor:
            covered = F.pad(steps, (self.config.patches * size - steps.shape[-1], 0))  # Or cut.
            return covered.unflatten(-1, (-1, size)).transpose(1, 2).flatten(2)

        return [
            embed(patched(steps, size)) + gaps(patched(1 - seen.seen[:, None], size))
            for size, embed, gaps in zip(
                self.config.patch_sizes, self.embed, self.gaps, strict=True
            )
        ]

    def _horizon(self, expected: Tensor, past: Tensor, future: Tensor) -> Tensor:
        steps = expected[..., None]
        if known := self.config.future_covariates:
            steps = torch.cat([steps, centred(future[..., PHASES:], past[..., -known:])], -1)
        steps = F.pad(_squashed(steps), (0, 0, 0, -self.config.horizon % self.stride))
        phases = future[:, :: self.stride, :PHASES, None]
        turns = 2 * math.pi * torch.arange(1, HARMONICS + 1, device=future.device)
        angles = phases.where(~phases.isnan(), 0) * turns
        waves = torch.cat([angles.sin(), angles.cos()], -1).flatten(2)
        return self.ahead(steps.unflatten(1, (self.queries, -1)).flatten(2)) + self.calendar(waves)

    def _summary(self, seen: History, sign: Tensor) -> Tensor:
        """How large the recent changes have been, how many values are missing, and the view."""
        missing, sizes = recent(1 - seen.seen), recent(seen.changes.abs() / (seen.size + FLOOR))
        status = torch.cat([missing, seen.age.log1p(), sign], -1)
        return self.volatility(((sizes + 0.01) / (1.01 - missing)).log()) + self.status(status)

    def _simple(self, seen: History) -> Tensor:
        """`[batch, horizon, SIMPLE]`: three means over seasons, and three levels."""
        config = self.config
        seasons = seen.filled[:, config.context % config.season :].unflatten(1, (-1, config.season))
        repeats = -(-config.horizon // config.season)
        shapes = [
            seasons[:, -count:].mean(1).repeat(1, repeats)[:, : config.horizon]
            for count in (1, 4, config.context)
        ]
        levels = (
            seen.filled[:, -1:],
            seen.filled[:, -max(8, config.season) :].mean(-1, True),
            seen.level,
        )
        return torch.stack([*shapes, *(level.expand_as(shapes[0]) for level in levels)], -1)

    @staticmethod
    def is_hidden(name: str, leaf: Tensor) -> bool:
        """Whether a parameter is one of the matrices that suit Muon."""
        return name.startswith("blocks.")

    @staticmethod
    def is_fitted(name: str) -> bool:
        """Whether a parameter is of the linear path, which even weight decay should leave alone."""
        return name.startswith("linear.")


class Block(nn.Module):
    def __init__(self, config: MrptConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.q, self.kv = linear(width, width), linear(width, 2 * width)
        self.out, self.mlp = linear(width, width, gain=0), MLP(width, 2 * width)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, h: Tensor, kept: int) -> Tensor:
        """The last `kept` tokens, after they have attended to all."""
        x, h = rms_norm(h), h[:, -kept:]
        q = self.q(x[:, -kept:]).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k, v = self.kv(x).unflatten(-1, (2 * self.heads, -1)).transpose(1, 2).chunk(2, 1)
        h = h + self.drop(self.out(attention(q, [k], [v]).transpose(1, 2).flatten(2)))
        return h + self.drop(self.mlp(rms_norm(h)))


def _squashed(x: Tensor) -> Tensor:
    """Near `x` up to 2 or so, and growing as its root beyond, so that no spike swamps a patch."""
    return x * (1 + x.abs() / 4).rsqrt()
