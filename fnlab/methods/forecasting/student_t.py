"""The Student-t distribution that a forecast gives for each step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from scipy import special
from torch import Tensor


class StudentT(NamedTuple):
    """Tensors of one shape. `df` is above 2, so the mean and the variance exist.

    `log_prob` and `smooth_quantiles` can be differentiated, vmapped and compiled. The rest are
    exact, and computed on the CPU.

    >>> t = StudentT(torch.zeros(1), torch.ones(1), torch.tensor([4.0]))
    >>> t.quantiles([0.5, 0.9]).round(decimals=3).tolist()
    [[0.0, 1.533]]
    """

    loc: Tensor
    scale: Tensor
    df: Tensor

    def log_prob(self, y: Tensor) -> Tensor:
        z = (y - self.loc) / self.scale
        return _log_peak(self.df) - self.scale.log() - (self.df + 1) / 2 * (z * z / self.df).log1p()

    def smooth_quantiles(self, levels: Tensor) -> Tensor:
        """`[..., levels]`, within 4% of a scale between the levels 0.05 and 0.95 from `df` 3 up."""
        z, df = math.sqrt(2) * (2 * levels - 1).erfinv(), self.df[..., None]
        stretch = (df - 1.5 + 0.1 / df) / (df - 1) ** 2
        t = z.sign() * (df * (z * z * stretch).expm1() + 1e-12).sqrt()
        return self.loc[..., None] + self.scale[..., None] * t

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """`[..., levels]`, in float64."""
        t = _special(special.stdtrit, self.df[..., None], torch.tensor(levels, dtype=torch.float64))
        return self.loc[..., None] + self.scale[..., None] * t

    def cdf(self, y: Tensor) -> Tensor:
        return _special(special.stdtr, self.df, (y - self.loc) / self.scale)

    def crps(self, y: Tensor, cdf: Tensor | None = None) -> Tensor:
        """The integral of `(cdf(x) - [x >= y])**2` over x, in closed form. `cdf` is that of `y`."""
        df, z = self.df.double(), ((y - self.loc) / self.scale).double()
        cdf = self.cdf(y) if cdf is None else cdf
        peak = _log_peak(df)
        density = (peak - (df + 1) / 2 * (z * z / df).log1p()).exp()
        pairs = (2 * peak - _log_peak(2 * df - 1)).exp() * df * (df / (2 * df - 1)).sqrt()
        return self.scale * (z * (2 * cdf - 1) + 2 * (density * (df + z * z) - pairs) / (df - 1))


def _log_peak(df: Tensor) -> Tensor:
    return ((df + 1) / 2).lgamma() - (df / 2).lgamma() - (df * math.pi).log() / 2


def _special(fn: Callable[..., Any], df: Tensor, x: Tensor) -> Tensor:
    return torch.as_tensor(fn(df.double().cpu().numpy(), x.double().cpu().numpy())).to(df.device)
