"""Training the combiner beside MRPT, in the same step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.data.series import Batch, sample
from fnlab.methods.forecasting import Linear
from fnlab.models.mrpt_combiner import Combiner, CombinerConfig, combiner_loss, examples
from fnlab.train.forecasting.paths import COMBINER, REFIT, concatenated, encoded, prefixed, under
from fnlab.train.forecasting.task import Task

MAX_CONTEXT = 512
MAX_WINDOWS, MAX_VALUES = 2**15, 2**24  # Limits on the windows that a combiner trains on.
RECENT_HORIZONS = 8  # A window this many horizons old is e times less likely to be among them.


class Combining:
    """Two copies of the combiner: one for the training rows, and one for all rows.

    The first is validated and backtested, and the second predicts. They share no parameter and no
    optimizer state, so the second tells the first nothing about the held-out rows.
    """

    def __init__(self, task: Task, members: int, batch_size: int, seed: int) -> None:
        horizon, season = task.framing.horizon, task.framing.season
        self.task, self.batch_size, self.seed = task, batch_size, seed
        self.config = CombinerConfig(
            context=min(MAX_CONTEXT, max(2 * horizon, 2 * season, 8)),
            horizon=horizon,
            season=season,
            extras=task.inputs.num_extras,
            members=members,
        )
        params, self.apply = functional(Combiner(self.config).eval())
        self.pools = {
            COMBINER: self._pool("train", task.linear),
            REFIT + COMBINER: self._pool("all", task.refitted_linear),
        }
        self.params = {
            name: p.clone() for copy in self.pools for name, p in prefixed(copy, params).items()
        }

    def loss(self, params: Tree, batch: Tree, key: Tensor) -> Tensor:
        """The mean of the two copies' losses, on a batch from `batches`."""
        parts = [(under(copy, params), batch[copy]) for copy in self.pools]
        losses = [combiner_loss(self.apply(p, b["features"], key=key), b) for p, b in parts]
        return torch.stack(losses).mean()

    def batches(self, others: Callable[[int], Batch]) -> Callable[[int], dict[str, Any]]:
        """Add windows for each member of each copy to the batches of `others`."""

        def draw(step: int) -> dict[str, Any]:
            rng = np.random.default_rng([self.seed, int(step)])
            places = rng.random((self.batch_size, self.config.members))
            batch: dict[str, Any] = others(step)
            for copy, pool in self.pools.items():
                rows = torch.from_numpy(places * len(pool["move"])).long()
                batch[copy] = {name: values[rows] for name, values in pool.items()}
            return batch

        return draw

    @torch.no_grad()
    def _pool(self, part: str, linear: Linear) -> Batch:
        """A fixed sample of a part's windows that favours recent ones, ready for the loss."""
        config, windows = self.config, self.task.windows
        most = min(MAX_WINDOWS, MAX_VALUES // (config.context + 9 * config.horizon))
        origins = sample(self.task.origins[part], 8 * most)
        # The classical forecasts from under a season of values would mislead the networks.
        lengths = origins[:, 0] - windows.starts[windows.series(origins)]
        if (long_enough := lengths > max(3, config.season)).mean() > 0.25:
            origins = origins[long_enough]
        series, places = windows.series(origins), origins[:, 0]
        first = places[np.searchsorted(series, series)]
        last = places[np.searchsorted(series, series, "right") - 1]
        ages = (last - places) / np.maximum(RECENT_HORIZONS * config.horizon, (last - first) / 2)
        chosen = np.argsort(ages - np.random.default_rng(0).gumbel(size=len(ages)))[:most]
        return concatenated(
            examples(encoded(config, b, linear(b["past"], b["future"]).loc), b["target"])
            for _, b in self.task.inputs.chunks(origins[np.sort(chosen)])
        )
