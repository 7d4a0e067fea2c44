"""A trained forecaster."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fnlab import checkpoint, optim
from fnlab.core import ranges
from fnlab.core.tree import Tree
from fnlab.data import series
from fnlab.data.series import Batch, Clock, Framing, Layout, Panel
from fnlab.data.series.framing import Cuts
from fnlab.data.series.records import Records
from fnlab.data.series.stored import restored
from fnlab.loop.console import say, warn
from fnlab.loop.health import recorded_fault
from fnlab.loop.jobs import DivergedError
from fnlab.loop.run import Run
from fnlab.methods.forecasting import Linear
from fnlab.methods.forecasting.ratios import Predictive
from fnlab.models.mrpt import Mrpt
from fnlab.train.configs import read_config, require_same_data
from fnlab.train.forecasting.adjustments import EffectPrior
from fnlab.train.forecasting.calendars import without_closed_days
from fnlab.train.forecasting.calibration import Calibration
from fnlab.train.forecasting.in_memory import write_table
from fnlab.train.forecasting.inputs import Inputs
from fnlab.train.forecasting.options import READING_OPTIONS, ForecastOptions
from fnlab.train.forecasting.output import in_convention
from fnlab.train.forecasting.paths import REFIT, Networks, Paths, of_mrpt, under
from fnlab.train.forecasting.prediction import QUANTILES, checked_levels, predict
from fnlab.train.forecasting.preparation import Preparation
from fnlab.train.forecasting.rolling import rolling_backtest
from fnlab.train.forecasting.task import Task
from fnlab.train.in_memory import as_path
from fnlab.train.trained import TrainedModel
from fnlab.train.values import converted

CALIBRATION = "calibration.json"
REFITTED = "checkpoints/refitted.msgpack"  # MRPT, after it has trained on all rows.
SPARE_DAYS = 10  # More than any run of holidays.


class Forecaster(TrainedModel):
    """A trained forecaster: a calibrated blend of MRPT, the combiner and classical methods.

    Backtests use the parts that were fitted to the training rows. `predict` takes its mean from
    copies that were fitted to all rows.

    If the network diverged before any checkpoint, the linear path forecasts alone. That path is
    fitted before training, and training does not change it.

    Args:
        folder: The run's folder. Nothing else is needed.
        device: A device's name. `"auto"` is the accelerator if there is one.
        calibration: By default, those that the run chose when it finished.

    Attributes:
        step: The step of the checkpoint that the transformer's weights come from.

    Example:
        ```python
        model = fnlab.load_model("runs/sales")
        forecast = model.predict(frame, quantiles=[0.1, 0.9])
        ```
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        device: str = "auto",
        calibration: Calibration | None = None,
    ) -> None:
        self.network_diverged = False
        super().__init__(folder, device)
        self.framing = restored(Framing, self.config["framing"])
        self.layout = restored(Layout, self.config["layout"])
        self.clock = restored(Clock, self.config["clock"])
        self.preparation, self.networks = Preparation.of_run(self.config), Networks(self.config)
        if calibration is None and not self.summary:
            warn(f"{folder} has not finished, so its intervals are not calibrated")
        path = self.path / CALIBRATION
        stored = json.loads(path.read_bytes()) if self.summary and path.exists() else {}
        self.calibration, self.final_calibration = (
            calibration or Calibration.restored(stored.get(use, self.summary))
            for use in ("backtest", "predict")
        )
        self.prior = EffectPrior(**stored["effects"]) if stored.get("effects") else None

    def load_params(self) -> Tree:
        """MRPT's averaged weights at its best checkpoint, and the combiner's at the last one."""
        read_config(self.path, "forecast")  # Refuses a run of another system.
        run = Run(self.path)
        try:
            best = run.load_healthy(best=True)
        except DivergedError as error:
            warn(f"{error}. Until then, the linear path forecasts alone.")
            best, self.network_diverged = run.load(best=True), True
        self.step = int(best["step"])
        last = best if recorded_fault(last := run.load()) else last
        return optim.ema_params(last["opt_state"]) | of_mrpt(optim.ema_params(best["opt_state"]))

    def predict(
        self,
        data: Any = None,
        future: Any = None,
        quantiles: float | Sequence[float] = QUANTILES,
        convention: str = "fnlab",
        **reading: Any,
    ) -> pd.DataFrame:
        """Forecast the steps after the data's end.

        Args:
            data: A `DataFrame` or a path, with the same time step as the run's data. By default,
                the run's own data.
            future: A `DataFrame` or a path with the times to predict. A run that has
                `future_covariates` needs it, with their values.
            quantiles: The levels to report, between 0 and 1.
            convention: With `"nixtla"`, the first two columns are named `unique_id` and `ds`.
            **reading: `time_column`, `time_format`, `series_columns`, `symbols`, `date_order` or
                `decimal`, where this table differs from the run's.

        Returns:
            A row for each series and step, with the columns `series`, `time`, `mean`, and one for
            each level, such as `q0.1`. Values are in the data's units.
        """
        if self.layout.future_covariates and future is None:
            names = ", ".join(self.layout.future_covariates)
            raise ValueError(
                f"this run needs the coming values of {names}: give them with --future"
            )
        given = self.config["data"] if data is None else data
        with as_path(given, write_table) as source, as_path(future, write_table) as coming:
            panel = self._with_future_steps(
                series.read_records(source, self._layout(reading)), coming
            )
        self._warn_of_ignored_columns(panel)
        panel, spreads = self.preparation.apply(panel), self.config["spreads"]
        inputs = Inputs(panel, self.framing, self.preparation, spreads=spreads, prior=self.prior)
        refitted = self.params | under(REFIT, self.params)
        if self.summary and (self.path / REFITTED).exists():
            refitted |= checkpoint.load(self.path / REFITTED, device=self.device)

        def forecast(origins: np.ndarray, batch: Batch) -> Predictive:
            # The calibration has measured the spreads of the backtest's copies, and of no others.
            paths = self.paths(self.params, batch).with_means_of(self.paths(refitted, batch))
            return self.final_calibration(paths, batch)

        return in_convention(predict(inputs, forecast, checked_levels(quantiles)), convention, data)

    def evaluate(self, data: Any = None, split: Any = None, **reading: Any) -> dict[str, Any]:
        """Backtest on the test period, beside baselines that are fitted to the training period.

        Args:
            data: A `DataFrame` or a path. By default, the run's own data.
            split: The sizes of the three periods, such as `"0.7,0.15,0.15"`. By default, the run's.
            **reading: As for `predict`.

        Returns:
            `test_mse`, `test_mae`, `test_mase` and `test_crps` in each series' z-scores, the
            coverage of three intervals, and the errors of each baseline.
        """
        task = self._task(data, split, reading)
        return task.scores(task.backtest(self))

    def backtest(
        self,
        data: Any = None,
        split: Any = None,
        windows: int | None = None,
        step: int | None = None,
        quantiles: float | Sequence[float] = QUANTILES,
        convention: str = "fnlab",
        **reading: Any,
    ) -> pd.DataFrame:
        """Forecast each series from a rolling origin in its test period.

        Args:
            data: As for `evaluate`.
            split: As for `evaluate`.
            windows: The most forecasts of each series, counted back from its end. By default, all
                that fit in the test period.
            step: The number of steps between two origins. By default, the horizon.
            quantiles: As for `predict`.
            convention: As for `predict`. With `"nixtla"`, `actual` is named `y`.
            **reading: As for `predict`.

        Returns:
            A row for each series, origin and step. The columns are `series`, `time`, `cutoff` (the
            last time that the forecast read), `actual`, `mean`, the quantiles, and the mean of each
            baseline. Values are in the data's units.
        """
        ranges.require_at_least(1, windows=windows, step=step)
        task, levels = self._task(data, split, reading), checked_levels(quantiles)
        table = rolling_backtest(task, self, levels, windows, step or self.framing.horizon)
        return in_convention(table, convention, data)

    def initial_params(self, fresh: Tree) -> Tree:
        """The network's trained weights. The linear path stays as it was fitted to the new data.

        The input and output layers depend on the window's lengths and on the covariates. Those
        whose shape has changed start afresh.
        """
        if self.network_diverged:
            raise DivergedError(f"{self.path} diverged, so it has no weights to start from")
        network = [name for name in fresh if not Mrpt.is_fitted(name.removeprefix(REFIT))]
        kept = {
            name: self.params[name]
            for name in network
            if name in self.params and self.params[name].shape == fresh[name].shape
        }
        if changed := sum(name in self.params and name not in kept for name in network):
            say(
                f"This data has another window or other covariates, so {changed} input or output "
                "layers start afresh."
            )
        return fresh | kept

    def __call__(self, origins: np.ndarray, batch: Batch) -> Predictive:
        """The backtest's forecast of a batch from `Inputs.batch`, `[batch, horizon]`."""
        return self.calibration(self.paths(self.params, batch), batch)

    def paths(self, params: Tree, batch: Batch) -> Paths:
        """The forecasts that a calibration blends."""
        found = self.networks(params, batch)
        if not self.network_diverged:
            return found
        return found._replace(
            full=found.linear, means=found.means[:, :0], spreads=found.spreads[:, :0]
        )

    def _task(self, data: Any, split: Any, reading: dict[str, Any]) -> Task:
        with as_path(self.config["data"] if data is None else data, write_table) as source:
            panel = series.load_series(source, self._layout(reading), self.clock)
        if data is None and not reading.get("symbols"):
            require_same_data(self.config, {"data_digest": panel.digest})
        sizes = converted(ForecastOptions, {"split": split or self.config["split"]})["split"]
        task = Task(panel, self.framing, series.split_times(panel, sizes), self.preparation)
        if panel.digest == self.config["data_digest"] and not (split or reading):
            task.linear = Linear(task.shape)  # Fitting it again would give the same.
            task.linear.load_state_dict(under("linear.", self.params))
        self._warn_of_ignored_columns(panel)
        self._warn_if_test_was_seen(panel, task.cuts)
        return task

    def _with_future_steps(self, records: Records, future: Path | None) -> Panel:
        horizon, calendars = self.framing.horizon, self.preparation.calendars
        if future or not (calendars and self.clock.per_day):
            return series.to_panel(records, self.clock, horizon, future)
        ahead = horizon + horizon // 8 + SPARE_DAYS * self.clock.per_day
        are_steps = not (self.framing.returns or self.framing.sessions)
        panel = series.to_panel(records, self.clock, ahead)
        return without_closed_days(panel, calendars, horizon, are_steps)

    def _layout(self, reading: dict[str, Any]) -> Layout:
        options = ForecastOptions(**converted(ForecastOptions, reading))
        if unknown := reading.keys() - set(READING_OPTIONS):
            raise ValueError(f"{unknown.pop()} is fixed by training, and cannot be given here")
        return replace(self.layout, **options.given_lists(*reading))

    def _warn_of_ignored_columns(self, panel: Panel) -> None:
        if new := [name for name in panel.ignored if name not in self.config["ignored"]]:
            warn(f"Ignored columns: {', '.join(new)}.")

    def _warn_if_test_was_seen(self, panel: Panel, cuts: Cuts) -> None:
        for end, use in zip(self.config["cuts"], ("trained", "was calibrated"), strict=False):
            if cuts[1] < end:
                time = panel.clock.write(np.array([end]), panel.tz)[0]
                warn(
                    f"The run {use} on times up to {time}, and this test begins before then: "
                    "on the run's own series, the scores are too good."
                )
                return
