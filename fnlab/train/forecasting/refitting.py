"""Training the transformer on the held-out rows too, once they have served to score it."""

from dataclasses import replace
from typing import Any

import torch

from fnlab import optim
from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.loop.console import quiet, say
from fnlab.loop.fitting import fit
from fnlab.loop.jobs import DivergedError
from fnlab.loop.metrics import average
from fnlab.methods.forecasting import forecast_loss
from fnlab.models.mrpt import Mrpt
from fnlab.train.forecasting.options import ForecastOptions
from fnlab.train.forecasting.steps import training_step
from fnlab.train.forecasting.task import QUICK_VALIDATION_WINDOWS, Task

SHARE_OF_STEPS = 0.3  # Of those that led to the best checkpoint.


def refitted_mrpt(
    task: Task, options: ForecastOptions, model: Mrpt, params: Tree, best_step: int
) -> Tree:
    """Train MRPT's best parameters further, on windows from all rows.

    No rows are left to validate on. So the run is short, and its result is dropped unless it fits
    the rows that were held out better than its start did.
    """
    steps = max(1, round(SHARE_OF_STEPS * best_step))
    say(f"Training the transformer on all rows, for {steps:,} more steps.")
    options = replace(options, num_steps=steps, warmup_steps=steps // 10)
    loss_fn, device = forecast_loss(functional(model)[1], options.loss), device_of(params)
    init, step = training_step(options, loss_fn)
    batches = task.windows.batches(task.origins["all"], options.batch_size or 1, options.seed)
    settings: dict[str, Any] = {"seed": options.seed, "compile": options.compile}
    try:
        with quiet():
            result = fit(init, step, params, batches, num_steps=steps, **settings)
    except DivergedError:
        return params
    latest = tree.to(task.plain_batches("held_out", QUICK_VALIDATION_WINDOWS // 2), device)

    @torch.no_grad()
    def latest_loss(weights: Tree) -> float:
        results = (loss_fn(weights, batch) for batch in latest)
        return average({"loss": loss} | metrics for loss, metrics in results)["loss"]

    return min(params, optim.ema_params(result.opt_state), key=latest_loss)
