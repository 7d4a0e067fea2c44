"""Small networks that blend and correct several forecasts of a window."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.methods.forecasting.classical import METHODS, Classical
from fnlab.methods.forecasting.history import FLOOR

PATHS = len(METHODS) + 1  # The classical forecasts, and the linear path's.
FIRST_BLEND = (0.3, 0.4, 0.3, 0.0, 0.0, 0.0)  # The weights of an untrained network.
SUMMARIES = 5
LIMIT = 30.0  # On inputs and targets, in units of the window's own size.
OUTPUT_SCALE = 0.3  # Slows the learning of the outputs.


@dataclass(frozen=True, kw_only=True)
class CombinerConfig:
    """The size of a `Combiner`.

    Attributes:
        context: The number of past steps that the networks read at most.
        horizon: The number of future steps.
        season: The number of steps in a season.
        extras: The number of further inputs, such as static covariates.
        members: The number of networks.
        width: Their hidden size.
        layers: Their number of residual blocks.
        dropout: The fraction of the inputs that training drops.
    """

    context: int
    horizon: int
    season: int = 1
    extras: int = 0
    members: int = 6
    width: int = 64
    layers: int = 1
    dropout: float = 0.15


class Encoded(NamedTuple):
    """Windows as a `Combiner` reads them: `value = base + size * output`."""

    features: Tensor
    base: Tensor
    size: Tensor
    naive_error: Tensor
    """The mean change over a season, which MASE divides by."""


def encode(
    config: CombinerConfig,
    past: Tensor,
    zero: Tensor,
    classical: Classical,
    linear: Tensor,
    extras: Tensor,
) -> Encoded:
    """Scale each window and its forecasts by the window's own mean change.

    Args:
        config: The size of the networks.
        past: `[batch, steps]`, with NaN for a missing value.
        zero: `[batch, 1]`, the value in `past` that stands for 0 in the data.
        classical: The classical forecasts of the windows.
        linear: `[batch, horizon]`, the linear path's forecast.
        extras: `[batch, config.extras]`.
    """
    paths = torch.cat([classical.means, linear[:, None]], 1)
    base = torch.tensor(FIRST_BLEND) @ paths
    recent = F.pad(past, (config.context - past.shape[1], 0), value=torch.nan)  # Pads or crops.
    season = config.season

    def mean_change(x: Tensor, lag: int) -> Tensor:
        change = (x[:, lag:] - x[:, :-lag]).abs().nanmean(1, keepdim=True)
        return change.where(~change.isnan(), classical.noise[:, :1])

    step, seasonal = mean_change(recent, 1), mean_change(recent, season)
    size, level = 1.5 * (step + seasonal), base[:, :season].mean(1, keepdim=True)
    unit = size + FLOOR**2
    ratios = torch.cat([step, seasonal, classical.noise[:, :1]], 1) / unit
    deviations = (paths - base[:, None]).flatten(1)
    scaled = torch.cat([recent - level, deviations, base - level], 1) / unit
    features = [
        scaled.nan_to_num().clamp(-LIMIT, LIMIT),
        (ratios + 0.01).log() + 1,
        ((level - zero) / unit).asinh().clamp(-8, 8) / 2 - 1,
        recent.isnan().float().mean(1, keepdim=True),
        extras.nan_to_num().asinh(),
    ]
    naive_error = mean_change(past, season).maximum(unit / 10)
    return Encoded(torch.cat(features, 1), base, size, naive_error)


class Combiner(nn.Module):
    """An ensemble of residual MLPs, each of which blends and corrects a window's forecasts.

    The members differ in their initial weights, their batches and how far back they read. Their
    weights are stacked, so all run in one batched matrix product. Each starts as a fixed blend of
    ETS, Theta and the drift method.

    References:
        Oreshkin et al., "N-BEATS: Neural basis expansion analysis for interpretable time series
        forecasting", 2020, arXiv:1905.10437, for an ensemble of windowed MLPs trained on MASE.
    """

    def __init__(self, config: CombinerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width

        def weights(rows: int, columns: int, gain: float) -> nn.Parameter:
            return nn.Parameter(torch.randn(config.members, rows, columns) * gain / math.sqrt(rows))

        inputs = config.context + (PATHS + 1) * config.horizon + SUMMARIES + config.extras
        self.drop = nn.Dropout(config.dropout)
        self.embed = weights(inputs + 1, width, 1)
        self.up = nn.ParameterList(weights(width, width, 1.4) for _ in range(config.layers))
        self.down = nn.ParameterList(weights(width, width, 0) for _ in range(config.layers))
        self.head = weights(width + 1, 2 * config.horizon + PATHS, 0)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's correction and the log of its mean absolute error, in the window's size.

        `features` is `[batch, members, inputs]`, and both results are `[batch, members, horizon]`.
        """
        config, x = self.config, self.drop(features).transpose(0, 1)
        context, horizon = config.context, config.horizon
        skipped = torch.linspace(0, context // 2, config.members, device=x.device)
        x = x * (torch.arange(x.shape[-1], device=x.device) >= skipped[:, None, None])
        h = F.pad(x, (0, 1), value=1) @ self.embed  # The padding gives each layer a bias.
        for up, down in zip(self.up, self.down, strict=True):
            h = h + (h @ up).relu() @ down
        output = OUTPUT_SCALE * (F.pad(h, (0, 1), value=1) @ self.head).float()
        shift, spread, gates = output.split([horizon, horizon, PATHS], -1)
        paths = x[..., context : context + PATHS * horizon].unflatten(-1, (PATHS, horizon))
        move = shift + (gates.tanh()[..., None] * paths).sum(-2)
        return move.transpose(0, 1), (5 * (spread / 5).tanh() - 1).transpose(0, 1)


def examples(encoded: Encoded, target: Tensor) -> dict[str, Tensor]:
    """What `combiner_loss` reads of some windows. `target` has NaN for a missing value."""
    move = (target - encoded.base) / (encoded.size + FLOOR**2)
    return {
        "features": encoded.features,
        "move": move.nan_to_num().clamp(-LIMIT, LIMIT),
        "weight": ~target.isnan() * encoded.size / encoded.naive_error,
    }


def combiner_loss(outputs: tuple[Tensor, Tensor], batch: dict[str, Tensor]) -> Tensor:
    """The mean absolute scaled error. A Laplace likelihood adds a gradient for the spread alone."""
    move, log_spread = outputs
    error = (move - batch["move"]).abs()
    spread = 0.1 * (log_spread + error.detach() * (-log_spread).exp()) * (batch["weight"] > 0)
    return (batch["weight"] * error + spread - spread.detach()).mean()
