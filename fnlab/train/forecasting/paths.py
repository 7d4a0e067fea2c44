"""The forecasts that a run blends, from its parameters and a batch of windows."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.data.series import Batch
from fnlab.methods.forecasting import StudentT
from fnlab.methods.forecasting.classical import METHODS, Classical
from fnlab.models.mrpt import Mrpt, MrptConfig
from fnlab.models.mrpt_combiner import Combiner, CombinerConfig, Encoded, encode

# The average lies far from a trending series, so a blend would use it to bet on a downturn.
BLENDED = [i for i, name in enumerate(METHODS) if name != "average"]
NAMES = ("mrpt", "combiner", *(METHODS[i] for i in BLENDED))
COMBINER = "combiner."  # Begins the names of the combiner's parameters.
REFIT = "refit."  # Begins the names of the copies that are fitted to all rows.


class Paths(NamedTuple):
    """Several forecasts of the same windows, with the effects of covariates in them.

    Attributes:
        linear: The linear path's forecast.
        full: That of the linear path and the transformer.
        means: `[batch, paths, horizon]`, the combiner's and then the classical forecasts.
        spreads: `[batch, paths, horizon]`, the combiner's and then that of ETS's latest errors.
            Without a combiner, both have no paths.
        lengths: `[batch, 1]`, the number of values in each window's history.
    """

    linear: StudentT
    full: StudentT
    means: Tensor
    spreads: Tensor
    lengths: Tensor

    def with_means_of(self, other: Paths) -> Paths:
        """These spreads and tails around the means of other forecasts of the same windows."""
        linear, full = (
            self.linear._replace(loc=other.linear.loc),
            self.full._replace(loc=other.full.loc),
        )
        return self._replace(linear=linear, full=full, means=other.means)


def concatenated[T](parts: Iterable[T]) -> T:
    """The forecasts of several batches as one."""
    return tree.map(lambda *leaves: torch.cat(leaves), *parts)


def with_effects(t: StudentT, batch: Batch) -> StudentT:
    """A forecast of the adjusted series as one of the actual series."""
    return StudentT(t.loc * batch["gain"] + batch["offset"], t.scale * batch["gain"], t.df)


def encoded(config: CombinerConfig, batch: Batch, linear: Tensor) -> Encoded:
    classical = Classical(batch["classical"], batch["noise"])
    return encode(config, batch["history"], batch["zero"], classical, linear, batch["extras"])


def under(prefix: str, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters whose names begin with `prefix`, named without it."""
    return {name.removeprefix(prefix): p for name, p in params.items() if name.startswith(prefix)}


def prefixed(prefix: str, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: p for name, p in params.items()}


def of_mrpt(params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: p for name, p in params.items() if not name.startswith((COMBINER, REFIT))}


class Networks:
    """The networks that a run's config describes, as functions of the run's parameters."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.mrpt = functional(Mrpt(MrptConfig(**config["model"])).eval())[1]
        self.config = CombinerConfig(**config["combiner"]) if config.get("combiner") else None
        if self.config:
            self.combiner = functional(Combiner(self.config).eval())[1]

    @torch.no_grad()
    def __call__(self, params: Tree, batch: Batch) -> Paths:
        """The forecasts of a batch from `Inputs.batch`, on the CPU."""
        device = device_of(params)
        past, future = batch["past"].to(device), batch["future"].to(device)
        linear, full = tree.to(self.mrpt(of_mrpt(params), past, future, method="forecasts"), "cpu")
        means = spreads = linear.loc[:, None][:, :0]
        if self.config:
            features, base, size, _ = encoded(self.config, batch, linear.loc)
            features = features.to(device)[:, None].expand(-1, self.config.members, -1)
            move, log_spread = tree.to(self.combiner(under(COMBINER, params), features), "cpu")
            combined = base + size * move.mean(1)
            means = torch.cat([combined[:, None], batch["classical"][:, BLENDED]], 1)
            spreads = torch.stack([size * log_spread.mean(1).exp(), batch["noise"]], 1)
        gain, offset = batch["gain"][:, None], batch["offset"][:, None]
        linear, full = with_effects(linear, batch), with_effects(full, batch)
        lengths = batch["history"].isfinite().sum(1, keepdim=True)
        return Paths(linear, full, means * gain + offset, spreads * gain, lengths)
