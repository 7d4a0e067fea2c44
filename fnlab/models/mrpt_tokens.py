"""MRPT's input tokens: patches of a window's context at several resolutions, and of its horizon."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.methods.forecasting.history import FLOOR, HALF_LIVES, History, centred, recent
from fnlab.methods.forecasting.linear import PHASES, WindowShape
from fnlab.nn.layers import linear

ZOOMS = (1, 4, 16)  # The longest patch's length is divided by each of these.
HARMONICS = 4  # The number of sine and cosine pairs for each calendar phase.


class Tokens(nn.Module):
    """Embeds a window as a sequence of tokens.

    Each resolution has `patches` tokens. The longest patches cover the whole context, and the
    shorter ones cover its end. The last `queries` tokens cover the horizon, with `stride` steps
    each.
    """

    def __init__(self, shape: WindowShape, width: int, patches: int) -> None:
        super().__init__()
        self.shape, self.patches = shape, patches
        self.sizes = sorted({-(-shape.context // (patches * zoom)) for zoom in ZOOMS})
        self.stride = -(-shape.horizon // patches)
        self.queries = -(-shape.horizon // self.stride)
        channels = 2 + shape.past_covariates + shape.future_covariates
        self.embed = nn.ModuleList(linear(size * channels, width) for size in self.sizes)
        # These start at zero, so a model that was trained without gaps ignores the gap flags.
        self.gaps = nn.ModuleList(linear(size, width, gain=0) for size in self.sizes)
        self.status = linear(len(HALF_LIVES) + 2, width, gain=0)
        self.motion = linear((1 + shape.returns) * len(HALF_LIVES), width)
        self.ahead = linear(self.stride * (1 + shape.future_covariates), width)
        self.calendar = linear(2 * HARMONICS * PHASES, width, gain=0.5)
        count = patches * len(self.sizes) + self.queries
        self.positions = nn.Parameter(0.5 * torch.randn(count, width))

    def forward(
        self, seen: History, expected: Tensor, sign: Tensor, past: Tensor, future: Tensor
    ) -> Tensor:
        """Return the tokens, `[batch, tokens, width]`.

        `expected` is the linear forecast. `sign` is `[batch, 1]`, and -1 where the series is
        negated.
        """
        size = seen.size + FLOOR
        changes = seen.changes / size
        values = changes if self.shape.returns else (seen.filled - seen.level) / size
        tokens = self._context(sign * values, changes.abs(), 1 - seen.seen, past)
        tokens.append(self._horizon(sign * (expected - seen.level) / size, past, future))
        return torch.cat(tokens, 1) + self.positions + self._summary(seen, changes, sign)[:, None]

    def _context(self, values: Tensor, sizes: Tensor, gaps: Tensor, past: Tensor) -> list[Tensor]:
        steps = torch.stack([_squashed(values), sizes.log1p()], 1)  # [batch, channels, context]
        if past.shape[-1] > 1:
            steps = torch.cat([steps, _squashed(centred(past[..., 1:], past[..., 1:])).mT], 1)

        def patched(steps: Tensor, size: int) -> Tensor:
            covered = F.pad(steps, (self.patches * size - steps.shape[-1], 0))  # Pads or crops.
            return covered.unflatten(-1, (-1, size)).transpose(1, 2).flatten(2)

        return [
            embed(patched(steps, size)) + embed_gaps(patched(gaps[:, None], size))
            for size, embed, embed_gaps in zip(self.sizes, self.embed, self.gaps, strict=True)
        ]

    def _horizon(self, expected: Tensor, past: Tensor, future: Tensor) -> Tensor:
        steps = expected[..., None]
        if known := self.shape.future_covariates:
            steps = torch.cat([steps, centred(future[..., PHASES:], past[..., -known:])], -1)
        steps = F.pad(_squashed(steps), (0, 0, 0, -self.shape.horizon % self.stride))
        phases = future[:, :: self.stride, :PHASES, None]
        turns = 2 * math.pi * torch.arange(1, HARMONICS + 1, device=future.device)
        angles = phases.where(~phases.isnan(), 0) * turns
        waves = torch.cat([angles.sin(), angles.cos()], -1).flatten(2)
        return self.ahead(steps.unflatten(1, (self.queries, -1)).flatten(2)) + self.calendar(waves)

    def _summary(self, seen: History, changes: Tensor, sign: Tensor) -> Tensor:
        """Embed the size of the recent changes, the fraction of missing values, and the sign."""
        missing = recent(1 - seen.seen)
        motion = ((recent(changes.abs()) + 0.01) / (1.01 - missing)).log()
        if self.shape.returns:  # A price's ratios stay near 1, and its spread grows after a fall.
            pairs = zip(recent(changes).unbind(-1), HALF_LIVES, strict=True)
            drifts = torch.stack([drift * life**0.5 for drift, life in pairs], -1)
            motion = torch.cat([3 * motion, _squashed(drifts)], -1)
        return self.motion(motion) + self.status(torch.cat([missing, seen.age.log1p(), sign], -1))


def _squashed(x: Tensor) -> Tensor:
    """Compress large values to about their square root, so that a spike cannot swamp a patch."""
    return x * (1 + x.abs() / 4).rsqrt()
