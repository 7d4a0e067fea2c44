"""The Student-t distribution that a forecast gives for each step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from scipy import special
from torch import Tensor


class StudentT(NamedTuple):
    """A Student-t distribution for each entry of three tensors that have one shape.

    `log_prob` and `smooth_quantiles` can be differentiated, vmapped and compiled. The other methods
    are exact, and are computed on the CPU by SciPy.

    Attributes:
        loc: The mean.
        scale: The scale, above 0.
        df: The degrees of freedom. They are above 2, so the variance exists.

    Example:
        >>> t = StudentT(torch.zeros(1), torch.ones(1), torch.tensor([4.0]))
        >>> t.quantiles([0.5, 0.9]).round(decimals=3).tolist()
        [[0.0, 1.533]]

    References:
        Jordan, Krüger and Lerch, "Evaluating Probabilistic Forecasts with scoringRules", 2017,
        arXiv:1709.04743, for the closed form of the CRPS.
    """

    loc: Tensor
    scale: Tensor
    df: Tensor

    def log_prob(self, y: Tensor) -> Tensor:
        """The logarithm of the density at `y`."""
        z = (y - self.loc) / self.scale
        return _log_peak(self.df) - self.scale.log() - (self.df + 1) / 2 * (z * z / self.df).log1p()

    def smooth_quantiles(self, levels: Tensor) -> Tensor:
        """Differentiable approximations of the quantiles, `[..., len(levels)]`.

        For levels from 0.05 to 0.95 and `df` of 3 or more, the error is within 4% of the scale.
        """
        z, df = math.sqrt(2) * (2 * levels - 1).erfinv(), self.df[..., None]
        stretch = (df - 1.5 + 0.1 / df) / (df - 1) ** 2
        t = z.sign() * (df * (z * z * stretch).expm1() + 1e-12).sqrt()
        return self.loc[..., None] + self.scale[..., None] * t

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """The exact quantiles, as float64 `[..., len(levels)]`."""
        t = _special(special.stdtrit, self.df[..., None], torch.tensor(levels, dtype=torch.float64))
        return self.loc[..., None] + self.scale[..., None] * t

    def cdf(self, y: Tensor) -> Tensor:
        """The probability of a value at or below `y`."""
        return _special(special.stdtr, self.df, (y - self.loc) / self.scale)

    def crps(self, y: Tensor, cdf: Tensor | None = None) -> Tensor:
        """The continuous ranked probability score: the integral of `(cdf(x) - [x >= y])**2`.

        Pass `cdf` if `self.cdf(y)` has already been computed.
        """
        df, z = self.df.double(), ((y - self.loc) / self.scale).double()
        cdf = self.cdf(y) if cdf is None else cdf
        # Most baselines have one `df` for all of their forecasts, and the gamma function is slow.
        if df.numel() and df.min() == df.max():
            df = df.flatten()[0]
        peak = _log_peak(df)
        density = (peak - (df + 1) / 2 * (z * z / df).log1p()).exp()
        pairs = (2 * peak - _log_peak(2 * df - 1)).exp() * df * (df / (2 * df - 1)).sqrt()
        return self.scale * (z * (2 * cdf - 1) + 2 * (density * (df + z * z) - pairs) / (df - 1))


def _log_peak(df: Tensor) -> Tensor:
    return ((df + 1) / 2).lgamma() - (df / 2).lgamma() - (df * math.pi).log() / 2


def _special(fn: Callable[..., Any], df: Tensor, x: Tensor) -> Tensor:
    return torch.as_tensor(fn(df.double().cpu().numpy(), x.double().cpu().numpy())).to(df.device)
