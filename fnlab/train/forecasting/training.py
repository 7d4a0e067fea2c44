"""The forecaster's job, and the calibration and backtest that end it."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from fnlab import optim
from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.data.series import Layout, fit_framing, load_framed
from fnlab.loop.console import say
from fnlab.loop.jobs import Job
from fnlab.loop.metrics import average
from fnlab.loop.outputs import write_output
from fnlab.methods.forecasting import forecast_loss
from fnlab.models.mrpt import Mrpt, MrptConfig
from fnlab.step.gradients import accumulate
from fnlab.step.make_step import make_step
from fnlab.train.configs import base_config
from fnlab.train.forecasting.backtest import by_series, show
from fnlab.train.forecasting.calibration import Calibration, concatenated
from fnlab.train.forecasting.forecaster import Forecaster
from fnlab.train.forecasting.options import READING_OPTIONS, ForecastOptions
from fnlab.train.forecasting.output import to_csv
from fnlab.train.forecasting.pictures import plot_calibration, plot_fans
from fnlab.train.forecasting.task import Task, parse_time
from fnlab.train.jobs import job
from fnlab.train.optimizers import optimizer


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
COLUMN_ROLES = ("targets", "past_covariates", "future_covariates")


def forecast_job(options: ForecastOptions) -> Job:
    """Read the series, fit the linear path, and build MRPT and its job."""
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

    loss_fn = forecast_loss(apply, options.loss)
    rules = {"learned": optimizer(options, model.is_hidden), "fitted": optim.freeze()}
    rule = optim.chain(
        optim.partition(rules, lambda name, p: "fitted" if model.is_fitted(name) else "learned"),
        optim.track_ema(options.ema_decay),
    )
    init, step = make_step(
        loss_fn, rule, gradient=accumulate(options.accum), precision=options.precision
    )

    def validate(params: Tree, opt_state: Tree) -> dict[str, float]:
        weights = optim.ema_params(opt_state)
        results = (loss_fn(weights, tree.to(batch, device)) for _, batch in task.quick_validation)
        return average({"val_loss": loss} | metrics for loss, metrics in results)

    return job(
        "forecast",
        options,
        init,
        step,
        params,
        task.windows.batches(task.origins["train"], options.batch_size or 1, options.seed),
        {"model": asdict(model.config)} | task.described,
        evaluate=validate,
        predict=lambda params, batch: apply(params, batch["past"], batch["future"]),
        finish=lambda result: _finish(task, options.output_dir or Path(), options.device),
    )


def load_task(options: ForecastOptions) -> Task:
    """The series that the options name, split by time and cut into windows."""
    reading = options.given_lists(*READING_OPTIONS, *COLUMN_ROLES, "timezone")
    layout = Layout(missing=options.missing, **reading)
    returns = {"on": True, "off": False}.get(options.returns)
    lengths = options.given("context", "horizon")
    panel, framing, cuts = load_framed(
        options.data, layout, options.split, returns=returns, **lengths
    )
    if base := base_config(options):
        # With the earlier run's window, all of its weights fit. This data may be too short for it.
        lengths = {name: base["framing"][name] for name in ("context", "horizon")} | lengths
        with suppress(ValueError):
            framing = fit_framing(panel, cuts, returns=framing.returns, **lengths)
    return Task(
        panel,
        framing,
        cuts,
        start=parse_time(panel, options.train_from),
        end=parse_time(panel, options.train_until, end=True),
        **options.given("stride", "max_per_session", "seed"),
    )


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


def _finish(task: Task, folder: Path, device: str) -> dict[str, Any]:
    """Calibrate a run's best checkpoint, backtest it, and write its table and pictures."""
    forecaster = Forecaster(folder, device, Calibration())
    pairs = (forecaster.uncalibrated(batch) for _, batch in task.validation.chunks)
    linear, full = map(concatenated, zip(*pairs, strict=True))
    forecaster.calibration = calibration = task.validation.calibration(linear, full)
    errors = task.backtest(forecaster)
    show(errors)
    write_output(folder / "backtest.csv", to_csv(by_series(errors, task.panel.names)).encode())
    plot_fans(folder / "forecast.png", task.windows, forecaster, task.origins["test"])
    plot_calibration(folder / "calibration.png", errors)
    val_crps = task.validation.crps(calibration(linear, full))
    return {"val_crps": val_crps} | task.scores(errors) | asdict(calibration)
