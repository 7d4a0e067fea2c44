"""MRPT: a multi-resolution patch transformer that corrects a linear forecast."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.methods.forecasting.history import FLOOR, History, history
from fnlab.methods.forecasting.linear import Linear, WindowShape
from fnlab.methods.forecasting.student_t import StudentT
from fnlab.models.mrpt_presets import SHAPES
from fnlab.models.mrpt_tokens import Tokens
from fnlab.nn.attention import attention
from fnlab.nn.layers import MLP, linear, rms_norm

SIMPLE_FORECASTS = 6  # Seasonal means and levels, which the mean can be moved towards.
GATE_SCALE = 0.3  # Slows the learning of how far it is moved.


@dataclass(frozen=True, kw_only=True)
class MrptConfig(WindowShape):
    """The size of an `Mrpt`, besides the shape of its windows.

    Example:
        >>> MrptConfig.preset("small", context=96, horizon=24).width
        48
    """

    width: int = SHAPES["small"]["width"]
    layers: int = SHAPES["small"]["layers"]
    heads: int = SHAPES["small"]["heads"]
    patches: int = SHAPES["small"]["patches"]
    """Patches at each resolution of the context. The horizon has at most this many."""
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"the width, {self.width}, must be a multiple of the heads")

    @classmethod
    def preset(cls, name: str, **fields: Any) -> MrptConfig:
        """The size `"small"`, `"spec"` or `"base"`, with any `fields` set or replaced."""
        return cls(**SHAPES[name] | fields)


class Mrpt(nn.Module):
    """A multi-resolution patch transformer, which forecasts a Student-t for each coming step.

    The model starts as its linear path, `model.linear`, which is fitted by ridge regression and
    gets no gradient. One token for each patch of the horizon attends to the context, and corrects
    the mean and the spread of that linear forecast.

    In training the transformer sees each window either as it is or negated, at random, and is told
    which. That slows down memorisation. A forecast averages both views. Prices are never negated,
    since their volatility responds differently to falls and rises.

    Args:
        config: The shape of a window, and the size of the network.

    Example:
        >>> model = Mrpt(MrptConfig(context=32, horizon=4)).eval()
        >>> past, future = torch.randn(2, 32, 1), torch.zeros(2, 4, 3)
        >>> model(past, future).loc.shape
        torch.Size([2, 4])

    References:
        Nie et al., "A Time Series is Worth 64 Words: Long-term Forecasting with Transformers"
        (PatchTST), 2023. https://arxiv.org/abs/2211.14730

        Zeng et al., "Are Transformers Effective for Time Series Forecasting?" (the linear
        path), 2023. https://arxiv.org/abs/2205.13504
    """

    def __init__(self, config: MrptConfig) -> None:
        super().__init__()
        self.config = config
        self.linear, self.tokens = Linear(config), Tokens(config, config.width, config.patches)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.drop = nn.Dropout(config.dropout)
        self.head = linear(
            config.width, 3 * self.tokens.stride + SIMPLE_FORECASTS, gain=0, bias=True
        )

    def forward(self, past: Tensor, future: Tensor) -> StudentT:
        """Forecast a batch of windows.

        Args:
            past: `[batch, context, 1 + covariates]`, with NaN for a missing value.
            future: `[batch, horizon, 3 + known covariates]`. The first three features are the time
                of day, of the week and of the year.

        Returns:
            A Student-t distribution whose parameters are `[batch, horizon]`.
        """
        return self.forecasts(past, future)[1]

    def forecasts(self, past: Tensor, future: Tensor) -> tuple[StudentT, StudentT]:
        """The linear path's forecast, and the whole model's."""
        seen = history(past, self.config.returns)
        base = StudentT(*(x.detach() for x in self.linear.read(seen, past, future)))
        signs = [up := torch.ones_like(seen.size)]
        if not self.config.returns:
            signs = [(torch.rand_like(up) < 0.5) * 2 - up] if self.training else [up, -up]
        views = [self._corrections(sign, seen, base, past, future) for sign in signs]
        move, widen, tails = (torch.stack(parts).mean(0) for parts in zip(*views, strict=True))
        return base, StudentT(
            base.loc + move,
            base.scale * (3 * (widen / 3).tanh()).exp(),
            2 + (base.df - 2) * (2 * (tails / 2).tanh()).exp(),
        )

    def _corrections(
        self, sign: Tensor, seen: History, base: StudentT, past: Tensor, future: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """How far to move the mean, and the logs of factors on the spread and the tails."""
        horizon, stride = self.config.horizon, self.tokens.stride
        h = self.drop(self.tokens(seen, base.loc, sign, past, future))
        for i, block in enumerate(self.blocks, 1):
            h = block(h, self.tokens.queries if i == self.config.layers else h.shape[1])
        steps, gates = self.head(rms_norm(h)).split([3 * stride, SIMPLE_FORECASTS], -1)
        shift, widen, tails = steps.unflatten(-1, (3, -1)).movedim(2, 0).flatten(2)[..., :horizon]
        varying = seen.size / (seen.size + FLOOR)  # A constant stays constant.
        move = sign * shift * base.scale * varying
        if not self.config.returns:
            gates = gates[:, :, None].expand(-1, -1, stride, -1).flatten(1, 2)[:, :horizon]
            move = move + GATE_SCALE * (
                gates * (self._simple_forecasts(seen) - base.loc[..., None])
            ).sum(-1)
        return move, widen, tails

    def _simple_forecasts(self, seen: History) -> Tensor:
        """`[batch, horizon, SIMPLE_FORECASTS]`: three means over seasons, and three levels."""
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
    """A pre-norm transformer block that can drop the tokens which no later block reads."""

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
