"""The forecaster's training step, with an optimizer for each of its parts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fnlab import optim
from fnlab.models.mrpt import Mrpt
from fnlab.step.gradients import accumulate
from fnlab.step.make_step import Init, Step, make_step
from fnlab.train.forecasting.options import ForecastOptions
from fnlab.train.forecasting.paths import COMBINER, REFIT
from fnlab.train.optimizers import optimizer, schedule

COMBINER_LR_GAIN, COMBINER_DECAY_GAIN = 0.3, 1.5  # Factors on --lr and on --weight_decay.


def training_step(
    options: ForecastOptions, loss_fn: Callable[..., Any], has_combiner: bool = False
) -> tuple[Init, Step]:
    """Train the transformer and any combiner, average their weights, and leave the linear path."""
    rules = {"learned": optimizer(options, Mrpt.is_hidden), "fitted": optim.freeze()}
    if has_combiner:
        rate = schedule(options, COMBINER_LR_GAIN)
        decay = COMBINER_DECAY_GAIN * options.weight_decay
        rules["stacked"] = optim.adamw(rate, *options.betas, weight_decay=decay)

    def group(name: str, param: Tensor) -> str:
        name = name.removeprefix(REFIT)
        return "fitted" if Mrpt.is_fitted(name) else "stacked" if COMBINER in name else "learned"

    rule = optim.chain(optim.partition(rules, group), optim.track_ema(options.ema_decay))
    return make_step(loss_fn, rule, gradient=accumulate(options.accum), precision=options.precision)
