"""The forecaster's job, and the calibration and backtest that end it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fnlab import checkpoint, optim
from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.data.series import Layout, Panel, fit_framing, load_framed
from fnlab.data.series.framing import rows_until
from fnlab.data.series.names import find
from fnlab.loop.console import say
from fnlab.loop.jobs import Job
from fnlab.loop.metrics import average
from fnlab.loop.outputs import write_output
from fnlab.loop.run import Run
from fnlab.methods.forecasting import forecast_loss
from fnlab.models.mrpt import Mrpt, MrptConfig
from fnlab.models.mrpt_combiner import CombinerConfig
from fnlab.train.configs import base_config, resumed_config
from fnlab.train.forecasting.backtest import by_series, show
from fnlab.train.forecasting.calibration import Calibration
from fnlab.train.forecasting.combining import Combining
from fnlab.train.forecasting.forecaster import CALIBRATION, REFITTED, Forecaster
from fnlab.train.forecasting.inputs import Inputs
from fnlab.train.forecasting.options import READING_OPTIONS, ForecastOptions
from fnlab.train.forecasting.output import to_csv
from fnlab.train.forecasting.paths import NAMES, REFIT, of_mrpt, prefixed, under
from fnlab.train.forecasting.pictures import plot_calibration, plot_fans
from fnlab.train.forecasting.preparation import Preparation
from fnlab.train.forecasting.refitting import refitted_mrpt
from fnlab.train.forecasting.steps import training_step
from fnlab.train.forecasting.task import Task, parse_time
from fnlab.train.jobs import job
from fnlab.train.options import listed


class Length(NamedTuple):
    """How long a preset trains by default."""

    batch_size: int
    max_steps: int
    epochs: int


LENGTHS = {
    "small": Length(batch_size=128, max_steps=1500, epochs=2),
    "spec": Length(batch_size=128, max_steps=5000, epochs=3),
    "base": Length(batch_size=256, max_steps=20_000, epochs=3),
}
MIN_STEPS = 300
SCORED_TRAINING_WINDOWS = 64
LONG_SERIES = 5000  # With this many training values in a series, MRPT does as well alone.
MIN_SHARE_TO_REFIT = 0.01  # Of the transformer in the mean. Below it, training more changes little.
COLUMN_ROLES = (
    "targets",
    "past_covariates",
    "future_covariates",
    "static_covariates",
    "categorical",
)


def forecast_job(options: ForecastOptions) -> Job:
    """Read the series, fit the linear path, and build the networks and their job."""
    device = find_device(options.device)
    options, task = _task_with_earlier_columns(options)
    say(task)
    options = _with_length(options, len(task.origins["train"]))
    if options.init_from:  # Recorded, so that resuming does not need the earlier run.
        options = replace(options, context=task.framing.context, horizon=task.framing.horizon)
    sizes = options.given("width", "layers", "heads", "patches", "dropout")
    model = Mrpt(MrptConfig(**asdict(task.shape), **sizes)).eval()
    model.linear.load_state_dict(task.linear.state_dict())
    params, apply = functional(model)

    batches = task.windows.batches(task.origins["train"], options.batch_size or 1, options.seed)
    mrpt_loss, combining = forecast_loss(apply, options.loss), _combining(options, task)
    if task.preparation.adjusts:
        params |= prefixed(f"{REFIT}linear.", task.refitted_linear.state_dict())
    if combining:
        params, batches = params | combining.params, combining.batches(batches)

    def loss_fn(params: Tree, batch: Tree, key: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metrics = mrpt_loss(of_mrpt(params), batch, key)
        if not combining:
            return loss, metrics
        # The combiner adds its gradient but not its value, so `loss` and `val_loss` stay alike.
        other = combining.loss(params, batch, key)
        return loss + (other - other.detach()), metrics | {"combiner_loss": other.detach()}

    init, step = training_step(options, loss_fn, combining is not None)
    (seen,) = task.plain_batches("train", SCORED_TRAINING_WINDOWS)

    def validate(params: Tree, opt_state: Tree) -> dict[str, float]:
        weights = of_mrpt(optim.ema_params(opt_state))
        results = (mrpt_loss(weights, tree.to(batch, device)) for batch in task.quick_validation)
        scores = average({"val_loss": loss} | metrics for loss, metrics in results)
        return scores | {"train_score": -float(mrpt_loss(weights, tree.to(seen, device))[0])}

    built = job(
        "forecast",
        options,
        init,
        step,
        params,
        batches,
        {"model": asdict(model.config), "combiner": combining and asdict(combining.config)}
        | task.described,
        evaluate=validate,
        predict=lambda params, batch: apply(of_mrpt(params), batch["past"], batch["future"]),
        finish=lambda result: _finish(task, options, model),
    )
    # On a short series the transformer soon overfits, which is no fault: its best weights are used.
    return replace(built, accuracy_score="train_score")


def load_task(options: ForecastOptions) -> Task:
    """The series that the options name, split by time and cut into windows."""
    reading = options.given_lists(*READING_OPTIONS, *COLUMN_ROLES, "timezone")
    if static := reading.pop("static_covariates", ()):  # The model finds which ones are constant.
        reading["past_covariates"] = (*reading.get("past_covariates", ()), *static)
    layout = Layout(missing=options.missing, **reading)
    returns = {"on": True, "off": False}.get(options.returns)
    lengths = options.given("context", "horizon")
    panel, framing, cuts = load_framed(
        options.data, layout, options.split, returns=returns, **lengths
    )
    _check_roles(panel, reading.get("categorical", ()), static)
    resumed, calendars = resumed_config(options), listed(options.holidays)
    preparation = (
        Preparation.of_run(resumed) if resumed else Preparation.fit(panel, cuts, calendars)
    )
    ends = preparation.cuts(panel, cuts)
    prepared = preparation.apply(panel, ends)
    framing = fit_framing(prepared, ends, returns=framing.returns or returns, **lengths)
    if base := base_config(options):
        # With the earlier run's window, all of its weights fit. This data may be too short for it.
        lengths = {name: base["framing"][name] for name in ("context", "horizon")} | lengths
        with suppress(ValueError):
            framing = fit_framing(prepared, ends, returns=framing.returns, **lengths)
    return Task(
        panel,
        framing,
        cuts,
        preparation,
        start=parse_time(panel, options.train_from),
        end=parse_time(panel, options.train_until, end=True),
        **options.given("stride", "max_per_session", "seed"),
    )


def _check_roles(panel: Panel, categorical: Sequence[str], static: Sequence[str]) -> None:
    covariates = panel.layout.covariates
    for name in categorical:
        find(name, covariates, "covariate")
    for name in static:
        column = panel.values[:, 1 + covariates.index(name)]
        low, high = (f.reduceat(column, panel.starts[:-1]) for f in (np.fmin, np.fmax))
        if (high > low).any():
            raise ValueError(
                f"{name} changes within {panel.names[(high > low).argmax()]}, so it is not static: "
                "give it as one of --future_covariates or --past_covariates"
            )


def _combining(options: ForecastOptions, task: Task) -> Combining | None:
    """The combiner's training, or None if MRPT forecasts alone.

    Long series need no combiner. Prices have no level, trend or season for it to find.
    """
    panel = task.panel
    training = rows_until(panel, task.windows.cuts[:, 0])
    length = np.median([np.isfinite(panel.values[rows, 0]).sum() for rows in training])
    default = CombinerConfig.members if length < LONG_SERIES else 0
    members = default if options.members is None else options.members
    if task.framing.returns or not (members and task.preparation.adjusts):
        return None
    return Combining(task, members, options.batch_size or 1, options.seed)


def _task_with_earlier_columns(options: ForecastOptions) -> tuple[ForecastOptions, Task]:
    """With `--init_from`, the columns keep their roles if this data has them and none is named.

    The earlier run's covariates would otherwise be forecast as series of their own.
    """
    base = base_config(options)
    if base and not options.given(*COLUMN_ROLES):
        roles: dict[str, Any] = {name: tuple(base[name]) for name in COLUMN_ROLES if base.get(name)}
        if roles:
            with suppress(ValueError):
                inherited = replace(options, **roles)
                return inherited, load_task(inherited)
    return options, load_task(options)


def _with_length(options: ForecastOptions, windows: int) -> ForecastOptions:
    """The options with the batch size and the number of steps that suit this many windows."""
    length = LENGTHS[options.config]
    largest_batch = min(windows, 8 * max(1, windows // 400))  # An epoch is at least 50 steps.
    batch_size = options.batch_for(length.batch_size, largest_batch)
    steps = round(length.epochs * windows / batch_size / 50) * 50
    steps = options.num_steps or min(length.max_steps, max(MIN_STEPS, steps))
    return replace(options, batch_size=batch_size, num_steps=steps)


def _finish(task: Task, options: ForecastOptions, model: Mrpt) -> dict[str, Any]:
    """Calibrate and backtest a run, write its table and pictures, and prepare it to predict."""
    folder = options.output_dir or Path()
    forecaster = Forecaster(folder, options.device, Calibration())
    paths = partial(forecaster.paths, forecaster.params)
    calibration, val_crps = task.validation.calibration(paths, task.training_sample)
    forecaster.calibration = calibration
    errors = task.backtest(forecaster)
    show(errors)
    write_output(folder / "backtest.csv", to_csv(by_series(errors, task.panel.names)).encode())
    plot_fans(folder / "forecast.png", task.inputs, forecaster, task.origins["test"], errors)
    plot_calibration(folder / "calibration.png", errors)

    final = task.held_out("held_out").calibration(paths, task.training_sample)[0]
    (folder / REFITTED).unlink(missing_ok=True)  # A resumed run may have one from its earlier end.
    if task.preparation.adjusts and final.trust * final.weights[0] >= MIN_SHARE_TO_REFIT:
        start = of_mrpt(forecaster.params | under(REFIT, forecaster.params))
        checkpoint.save(
            folder / REFITTED, refitted_mrpt(task, options, model, start, forecaster.step)
        )
    has_effects = task.inputs.adjusted.prior is not None
    prior = (
        Inputs(task.panel, task.framing, task.preparation).adjusted.prior if has_effects else None
    )
    stored: dict[str, Any] = {"backtest": calibration, "predict": final, "effects": prior}
    Run(folder).write(CALIBRATION, {name: x and asdict(x) for name, x in stored.items()})
    numbers = {name: getattr(calibration, name) for name in ("trust", "spread_trust", "widening")}
    weights = {f"weight_{n}": x for n, x in zip(NAMES, calibration.weights, strict=False)}
    return {"val_crps": val_crps} | task.scores(errors) | numbers | weights
