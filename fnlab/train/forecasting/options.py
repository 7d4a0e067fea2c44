"""The forecaster's options, presets and commands. This module loads without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

lazy import pandas as pd

from fnlab.core import ranges
from fnlab.models.mrpt_presets import SHAPES
from fnlab.train.options import Options, TrainOptions, listed
from fnlab.train.system import Command, Evaluate
lazy from fnlab.train.forecasting.forecaster import Forecaster
lazy from fnlab.train.forecasting.output import require_apart, to_csv, write_csv

RECIPES: dict[str, dict[str, Any]] = {
    "small": {},
    "spec": {"lr": 5e-3, "eval_every": 200},
    "base": {"lr": 2e-3, "eval_every": 500},
}
READING_OPTIONS = (
    "time_column",
    "time_format",
    "series_columns",
    "symbols",
    "date_order",
    "decimal",
)


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(Options):
    """How to read a table, where that cannot be worked out from its contents."""

    time_column: tuple[str, ...] | None = None
    """The column of times, if it cannot be found, or several, such as a year and a quarter."""
    time_format: str | None = None
    """How the times are spelled, in the codes of strftime, with %q for a quarter: "Q%q %Y"."""
    series_columns: tuple[str, ...] | None = None
    """The columns that name each row's series in a long table, if they cannot be found."""
    symbols: tuple[str, ...] | None = None
    """The series to keep: files of a folder, names in a long table, or columns of a wide one."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year in dates such as 01/02/24, if no date shows it."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in numbers such as 1,234, if no number shows it."""

    def given_lists(self, *names: str) -> dict[str, Any]:
        """As `given`, but names that were typed as `A,B` are split at the commas."""
        values = self.given(*names).items()
        return {name: listed(x) if isinstance(x, tuple) else x for name, x in values}


@dataclass(frozen=True, kw_only=True)
class ForecastOptions(ReadingOptions, TrainOptions):
    """Train MRPT. `predict DIR --data FILE` forecasts with a run, and `evaluate DIR` scores it."""

    PRESETS = frozendict({name: SHAPES[name] | RECIPES[name] for name in SHAPES})
    SHAPE_OPTIONS = ("width", "layers", "heads", "patches")

    data: str | None = None
    """A CSV, Excel, JSON or Parquet file, or a folder of them. By default, built-in data."""
    val_data: str | None = None
    """Not used: --split divides series by time."""
    config: str = "small"
    """The preset: small, spec or base."""
    horizon: int | None = None
    """Steps to forecast. By default it suits the data, such as 24 hours or 14 days."""
    context: int | None = None
    """The number of past steps that a forecast reads. By default 512, or what the data allows."""
    split: str = "0.7,0.15,0.15"
    """The sizes of the training, validation and test periods, as fractions or as row counts."""
    targets: tuple[str, ...] | None = None
    """The columns to forecast. By default the close of price bars, or else every numeric column."""
    past_covariates: tuple[str, ...] | None = None
    """Helpful columns whose values are known only up to the start of a forecast."""
    future_covariates: tuple[str, ...] | None = None
    """Columns that are known in advance, such as promotions. predict then needs --future."""
    static_covariates: tuple[str, ...] | None = None
    """Columns that describe a series and never change within it, such as a product's category."""
    categorical: tuple[str, ...] | None = None
    """Covariates whose numbers are labels. Those that hold text are categorical anyway."""
    holidays: tuple[str, ...] | None = None
    """Whose holidays count: countries, regions or exchanges, such as US, DE-BY or NYSE."""
    timezone: str | None = None
    """The zone of times that have no offset, and in which days begin, such as Europe/Berlin."""
    missing: Literal["mask", "zero"] = "mask"
    """How to read a step with no value. zero suits sales files that omit days without a sale."""
    returns: Literal["auto", "on", "off"] = "auto"
    """Whether to model log returns. auto does so for series that look like prices."""
    loss: Literal["student_t", "quantile", "mse"] = "student_t"
    """The transformer's training loss."""
    stride: int = 1
    """Train on every n-th window only. Validation and the test use all of theirs."""
    max_per_session: int | None = None
    """Train on at most this many windows from each session or day, chosen by --seed."""
    train_from: str | None = None
    """Train only on windows whose forecast starts at or after this time, such as 2023-01-01."""
    train_until: str | None = None
    """Train only on windows whose forecast starts at or before this time."""
    width: int = SHAPES["small"]["width"]
    """The hidden size."""
    layers: int = SHAPES["small"]["layers"]
    """The number of transformer blocks."""
    heads: int = SHAPES["small"]["heads"]
    """The number of attention heads."""
    patches: int = SHAPES["small"]["patches"]
    """The number of patches at each resolution."""
    members: int | None = None
    """The networks in the combiner: by default 6, or 0 for long series. With 0, MRPT is alone."""
    dropout: float = 0.0
    """Dropout on the patch embeddings, and after each attention and MLP."""
    lr: float = 0.01
    """AdamW's peak learning rate."""
    muon_gain: float = 2.0
    """Muon's learning rate, as a multiple of --lr."""
    weight_decay: float = 2.0
    """Decoupled weight decay, on the network's matrices but not on the linear path."""
    ema_decay: float = 0.99
    """The decay of the moving average of the weights, which validates and predicts."""
    eval_every: int = 50
    """Steps between validations."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # A run records a single column by its name alone, and resumes only with the same record.
        if isinstance(self.time_column, tuple) and len(names := listed(self.time_column)) == 1:
            object.__setattr__(self, "time_column", names[0])
        ranges.require_at_least(1, **self.flags("horizon", "stride", "max_per_session"))
        ranges.require_at_least(1, **self.flags("width", "layers", "heads", "patches"))
        ranges.require_at_least(0, **self.flags("members"))
        ranges.require_at_least(2, **self.flags("context"))
        ranges.require_fraction(**self.flags("dropout", "ema_decay"))
        if self.val_data:
            raise ValueError("series are split by time: put all rows in --data, and give --split")

    def score_definitions(self) -> dict[str, dict[str, Any]]:
        """`val_loss` is in the units of `--loss`, and `val_crps` is the same for every loss."""
        names = (*READING_OPTIONS, "split", "horizon", "targets", "timezone", "missing", "returns")
        problem = super().score_definitions()["val_loss"] | self.given(*names)
        return {"val_loss": problem | self.given("loss"), "val_crps": problem}


@dataclass(frozen=True, kw_only=True)
class Backtest(ReadingOptions, Evaluate):
    """Backtest a run on the test period, beside baselines fitted to the training period."""

    data: Path | None = None
    """Series with the same time step as the run's. By default, the run's own data."""
    split: str | None = None
    """The sizes of the three periods, as fractions or row counts. By default, the run's."""


@dataclass(frozen=True, kw_only=True)
class TableCommand(ReadingOptions, Command):
    """A command that writes forecasts as CSV."""

    data: Path | None = None
    """Series with the same time step as the run's. By default, the run's own data."""
    out: Path | None = None
    """The file to write. By default the forecasts go to standard output."""
    quantiles: tuple[str, ...] | None = None
    """Quantile levels between 0 and 1. By default, 0.05 0.1 0.25 0.5 0.75 0.9 0.95."""
    convention: Literal["fnlab", "nixtla"] = "fnlab"
    """The names of the first columns: series and time, or with nixtla unique_id and ds."""

    def write(self, method: Callable[..., pd.DataFrame], *inputs: str | Path | None) -> None:
        """Write the result of a forecaster's method, which reads `inputs` besides the data."""
        if self.out:
            require_apart(self.out, self.data, *inputs)
        table = method(**self.arguments("out", "quantiles"), **self._levels())
        if self.out:
            write_csv(table, self.out)
            self.record_output(self.out)
            print(f"Wrote {len(table):,} rows, up to {table.iloc[:, 1].max()}, to {self.out}.")
        else:
            print(to_csv(table), end="")

    def _levels(self) -> dict[str, Any]:
        words = listed(self.quantiles)
        try:
            return {"quantiles": [float(word) for word in words]} if words else {}
        except ValueError:
            raise ValueError(f"--quantiles takes numbers, got {' '.join(words)}") from None


@dataclass(frozen=True, kw_only=True)
class Predict(TableCommand):
    """Forecast the steps after the data's end, as CSV: series, time, mean and quantiles."""

    future: Path | None = None
    """A table of the times to predict, with any covariates that are known in advance."""

    def execute(self, model: Forecaster) -> None:
        self.write(model.predict, self.future, model.config["data"])


@dataclass(frozen=True, kw_only=True)
class RollingBacktest(TableCommand):
    """Write each series' forecasts of the test period, beside the actual values and baselines."""

    split: str | None = None
    """The sizes of the three periods, as fractions or row counts. By default, the run's."""
    windows: int | None = None
    """The most forecasts of each series, counted back from its end. By default, all that fit."""
    step: int | None = None
    """The number of steps between two forecasts. By default, the horizon."""

    def execute(self, model: Forecaster) -> None:
        self.write(model.backtest, model.config["data"])
