"""Train a forecaster on time series, backtest it, and predict with intervals."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import fnlab
from fnlab.models.mrpt_presets import SHAPES
from fnlab.train import cli
from fnlab.train.options import Checked, RunOptions, TrainOptions, listed

RECIPES: dict[str, dict[str, Any]] = {
    "small": {},
    "spec": {"lr": 5e-3, "eval_every": 200},
    "base": {"lr": 2e-3, "eval_every": 500},
}
# The batch, the most steps, and the passes over the training windows.
LENGTHS = {"small": (128, 1500, 2), "spec": (128, 5000, 3), "base": (256, 20_000, 3)}
LEAST_STEPS = 300
SPELLING = ("time_column", "series_columns", "symbols", "date_order", "decimal")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Checked):
    time_column: str | None = None
    """The column of times, where it cannot be found."""
    series_columns: tuple[str, ...] | None = None
    """The columns that name each row's series in a long table, where they cannot be found."""
    symbols: tuple[str, ...] | None = None
    """The series to keep: files of a folder, names in a long table, or columns of a wide one."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """For dates such as 01/02/24, where none shows the order of day, month and year."""
    decimal: Literal[".", ","] | None = None
    """For numbers such as 1,234, where none shows the decimal mark."""

    def lists(self, *names: str) -> dict[str, Any]:
        """As `given`, with names that were typed as A,B parted."""
        return {
            name: listed(x) if isinstance(x, tuple) else x for name, x in self.given(*names).items()
        }


@dataclass(frozen=True, kw_only=True)
class Options(ReadOptions, TrainOptions):
    """Train MRPT. `predict DIR --data FILE` forecasts with a run, and `evaluate DIR` scores it."""

    data: str | None = None
    """A CSV or Parquet file, or a folder with one a symbol. Without it, generated hourly demand."""
    val_data: str | None = None
    """Not for series, which --split divides by time."""
    config: str = "small"
    """small, spec or base."""
    horizon: int | None = None
    """Steps to forecast. Without it, what suits the data, such as 24 hours or 14 days."""
    context: int | None = None
    """Steps that a forecast reads. Without it, 512 or what the data allows."""
    split: str = "0.7,0.15,0.15"
    """Training, validation and test, in order of time: fractions or row counts."""
    targets: tuple[str, ...] | None = None
    """The columns to forecast. Without it, the close of price bars, or else all numbers."""
    past_covariates: tuple[str, ...] | None = None
    """Columns that help, and are known up to the forecast's origin."""
    future_covariates: tuple[str, ...] | None = None
    """Columns that are known ahead, such as promotions. predict then needs --future."""
    timezone: str | None = None
    """Where times with no offset were written, and where days begin, such as Europe/Berlin."""
    missing: Literal["mask", "zero"] = "mask"
    """What a step with no value is. zero suits sales files that omit the days without a sale."""
    returns: Literal["auto", "on", "off"] = "auto"
    """Model log returns. auto does so for what looks like prices."""
    loss: Literal["student_t", "quantile", "mse"] = "student_t"
    """Each gives a Student-t forecast."""
    stride: int = 1
    """Train on one origin in this many. Validation and the test take them all."""
    max_per_session: int | None = None
    """Train on at most this many origins of a session or day, drawn by --seed."""
    train_from: str | None = None
    """The earliest origin to train on, such as 2023-01-01."""
    train_until: str | None = None
    """The latest."""
    width: int = SHAPES["small"]["width"]
    """Features of a patch."""
    layers: int = SHAPES["small"]["layers"]
    """Blocks of attention and MLP."""
    heads: int = SHAPES["small"]["heads"]
    """Attention heads."""
    patches: int = SHAPES["small"]["patches"]
    """At each resolution."""
    dropout: float = 0.0
    """Of the patches' features, and of what each attention and MLP adds."""
    lr: float = 0.01
    """AdamW's peak learning rate."""
    muon_gain: float = 2.0
    """Muon's rate, as a multiple of --lr."""
    weight_decay: float = 2.0
    """Decoupled, on every parameter with two axes or more, but not on the linear path."""
    ema_decay: float = 0.99
    """Of the averaged weights that validate and predict."""
    eval_every: int = 50
    """Steps between validations."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "horizon", "stride", "max_per_session")
        self.at_least(1, "width", "layers", "heads", "patches")
        self.at_least(2, "context")
        self.fraction("dropout", "ema_decay")
        if self.val_data:
            raise ValueError("series are split by time: put all rows in --data, and give --split")

    def score_definitions(self) -> dict[str, dict[str, Any]]:
        """`val_loss` is in the units of `--loss`, and `val_crps` is the same for every loss."""
        names = (*SPELLING, "split", "horizon", "targets", "timezone", "missing", "returns")
        problem = super().score_definitions()["val_loss"] | self.given(*names)
        return {"val_loss": problem | self.given("loss"), "val_crps": problem}


def defaults(options: Options) -> dict[str, Any]:
    return cli.preset(SHAPES, options.config) | RECIPES[options.config]


def load_task(options: Options) -> fnlab.train.forecasting.Task:
    series, forecasting = fnlab.data.series, fnlab.train.forecasting
    named = options.lists(*SPELLING, "targets", "past_covariates", "future_covariates", "timezone")
    panel, framing, cuts = series.load_framed(
        options.data,
        series.Layout(missing=options.missing, **named),
        options.split,
        returns={"on": True, "off": False}.get(options.returns),
        **options.given("context", "horizon"),
    )
    return forecasting.Task(
        panel,
        framing,
        cuts,
        start=forecasting.moment(panel, options.train_from),
        end=forecasting.moment(panel, options.train_until, end=True),
        **options.given("stride", "max_per_session", "seed"),
    )


def train(options: Options) -> fnlab.Job:
    device, task = fnlab.train.start(options), load_task(options)
    fnlab.train.say(task)
    windows, (batch, most, passes) = len(task.origins["train"]), LENGTHS[options.config]
    largest = min(windows, 8 * max(1, windows // 400))  # A pass is at least 50 steps.
    batch = options.batch_for(batch, largest)
    steps = min(most, max(LEAST_STEPS, round(passes * windows / batch / 50) * 50))
    options = replace(options, batch_size=batch, num_steps=options.num_steps or steps)
    sizes = options.given("width", "layers", "heads", "patches", "dropout")
    model = fnlab.models.Mrpt(fnlab.models.MrptConfig(**asdict(task.shape), **sizes)).eval()
    model.linear.load_state_dict(task.linear.state_dict())
    params, apply = fnlab.functional(model)

    loss_fn = fnlab.methods.forecasting.forecast_loss(apply, options.loss)
    rules = {
        "learned": fnlab.train.optimizer(options, model.is_hidden),
        "fitted": fnlab.optim.freeze(),
    }
    optimizer = fnlab.optim.chain(
        fnlab.optim.partition(
            rules, lambda name, p: "fitted" if model.is_fitted(name) else "learned"
        ),
        fnlab.optim.track_ema(options.ema_decay),
    )
    init, step = fnlab.make_step(
        loss_fn, optimizer, gradient=fnlab.accumulate(options.accum), precision=options.precision
    )

    def validate(params: Any, opt_state: Any) -> dict[str, float]:
        weights = fnlab.optim.ema_params(opt_state)
        results = (loss_fn(weights, fnlab.tree.to(batch, device)) for _, batch in task.checked)
        return fnlab.train.average({"val_loss": loss} | metrics for loss, metrics in results)

    return fnlab.train.job(
        "forecast",
        options,
        init,
        step,
        params,
        task.windows.batches(task.origins["train"], batch, options.seed),
        {"model": asdict(model.config)} | task.described,
        evaluate=validate,
        predict=lambda params, batch: apply(params, batch["past"], batch["future"]),
        finish=lambda result: task.finish(options.output_dir or Path(), options.device),
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(ReadOptions, RunOptions):
    """Backtest a run on the test split, beside baselines that are fitted to the training split."""

    data: Path | None = None
    """Series with the run's step. Without it, the run's own."""
    split: str | None = None
    """Fractions or row counts. Without it, the run's."""


def evaluate(options: EvaluateOptions) -> None:
    series, forecasting = fnlab.data.series, fnlab.train.forecasting
    forecaster = forecasting.Forecaster(options.run, options.device)
    config, layout = forecaster.config, replace(forecaster.layout, **options.lists(*SPELLING))
    panel = series.load_series(options.data or config["data"], layout, forecaster.clock)
    if not (options.data or options.symbols):
        fnlab.train.require_same_data(config, {"data_digest": panel.digest})
    cuts = series.split_times(panel, options.split or config["split"])
    task = forecasting.Task(panel, forecaster.framing, cuts)
    forecaster.check_columns(panel)
    forecaster.check_unseen(panel, cuts)
    fnlab.train.report(task.scores(task.backtest(forecaster)))


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ReadOptions, RunOptions):
    """Forecast the steps after the data's end, as CSV: series, time, mean and quantiles."""

    data: Path | None = None
    """Series with the run's step. Without it, the run's own."""
    out: Path | None = None
    """The file to write. Without it, standard output."""
    future: Path | None = None
    """A table of the times to predict, with any known-future covariates."""
    quantiles: tuple[str, ...] | None = None
    """Levels between 0 and 1. Without it, 0.05 0.1 0.25 0.5 0.75 0.9 0.95."""

    def levels(self) -> dict[str, Any]:
        words = listed(self.quantiles)
        try:
            return {"quantiles": [float(word) for word in words]} if words else {}
        except ValueError:
            raise ValueError(f"--quantiles takes numbers, got {' '.join(words)}") from None


def predict(options: PredictOptions) -> None:
    forecasting = fnlab.train.forecasting
    forecaster = forecasting.Forecaster(options.run, options.device)
    data = options.data or forecaster.config["data"]
    if options.out:
        forecasting.require_apart(options.out, data, options.future, forecaster.config["data"])
    chosen = options.levels() | options.lists(*SPELLING)
    table = forecaster.predict(data, options.future, **chosen)
    if options.out:
        forecasting.write_csv(table, options.out)
        print(f"Wrote {len(table):,} rows, up to {table['time'].max()}, to {options.out}.")
    else:
        print(forecasting.to_csv(table), end="")


def main(argv: Sequence[str] | None = None) -> None:
    cli.main("forecast", train, defaults, evaluate, predict, argv=argv)


if __name__ == "__main__":
    main()
