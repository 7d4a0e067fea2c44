"""A trained forecaster."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from fnlab import optim
from fnlab.core import tree
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.data import series
from fnlab.data.series import Batch, Clock, Framing, Layout, Panel, Windows
from fnlab.data.series.framing import Cuts
from fnlab.data.series.stored import restored
from fnlab.loop.console import say, warn
from fnlab.loop.jobs import DivergedError
from fnlab.loop.run import Run
from fnlab.methods.forecasting import Linear, StudentT, WindowShape
from fnlab.models.mrpt import Mrpt, MrptConfig
from fnlab.train.configs import read_config, require_same_data
from fnlab.train.forecasting.calibration import Calibration
from fnlab.train.forecasting.in_memory import write_table
from fnlab.train.forecasting.options import READING_OPTIONS, ForecastOptions
from fnlab.train.forecasting.prediction import QUANTILES, predict
from fnlab.train.forecasting.task import Task
from fnlab.train.in_memory import as_path
from fnlab.train.trained import TrainedModel
from fnlab.train.values import converted


class Forecaster(TrainedModel):
    """A trained forecaster: the averaged weights of a run's best checkpoint, calibrated.

    If the network diverged before any checkpoint, the linear path forecasts alone. That path is
    fitted before training, and training does not change it.

    Args:
        folder: The run's folder. Nothing else is needed.
        device: A device's name. `"auto"` is the accelerator if there is one.
        calibration: By default, the one that the run chose when it finished.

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
        self.apply = functional(Mrpt(MrptConfig(**self.config["model"])).eval())[1]
        if calibration is None and self.summary:
            calibration = Calibration(
                **{name: self.summary[name] for name in asdict(Calibration())}
            )
        elif calibration is None:
            warn(f"{folder} has not finished, so its intervals are not calibrated")
        self.calibration = calibration or Calibration()

    def load_params(self) -> Tree:
        read_config(self.path, "forecast")  # Refuses a run of another system.
        try:
            saved = Run(self.path).load_healthy(best=True)
        except DivergedError as error:
            warn(f"{error}. Until then, the linear path forecasts alone.")
            saved, self.network_diverged = Run(self.path).load(best=True), True
        return optim.ema_params(saved["opt_state"])

    def predict(
        self,
        data: Any = None,
        future: Any = None,
        quantiles: float | Sequence[float] = QUANTILES,
        **reading: Any,
    ) -> pd.DataFrame:
        """Forecast the steps after the data's end.

        Args:
            data: A `DataFrame` or a path, with the same time step as the run's data. By default,
                the run's own data.
            future: A `DataFrame` or a path with the times to predict. A run that has
                `future_covariates` needs it, with their values.
            quantiles: The levels to report, between 0 and 1.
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
        data = self.config["data"] if data is None else data
        with as_path(data, write_table) as source, as_path(future, write_table) as coming:
            records = series.read_records(source, self._layout(reading))
            panel = series.to_panel(records, self.clock, self.framing.horizon, coming)
        self._warn_of_ignored_columns(panel)
        windows = Windows(panel, self.framing, spreads=self.config["spreads"])
        return predict(windows, self, np.atleast_1d(quantiles).tolist())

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
        with as_path(self.config["data"] if data is None else data, write_table) as source:
            panel = series.load_series(source, self._layout(reading), self.clock)
        if data is None and not reading.get("symbols"):
            require_same_data(self.config, {"data_digest": panel.digest})
        sizes = converted(ForecastOptions, {"split": split or self.config["split"]})["split"]
        cuts = series.split_times(panel, sizes)
        task = Task(panel, self.framing, cuts)
        if panel.digest == self.config["data_digest"] and not (split or reading):
            task.linear = self._linear_path(task.shape)  # Fitting it again would give the same.
        self._warn_of_ignored_columns(panel)
        self._warn_if_test_was_seen(panel, cuts)
        return task.scores(task.backtest(self))

    def initial_params(self, fresh: Tree) -> Tree:
        """The network's trained weights. The linear path stays as it was fitted to the new data.

        The input and output layers depend on the window's lengths and on the covariates. Those
        whose shape has changed start afresh.
        """
        if self.network_diverged:
            raise DivergedError(f"{self.path} diverged, so it has no weights to start from")
        network = [name for name in fresh if not Mrpt.is_fitted(name)]
        kept = {
            name: self.params[name]
            for name in network
            if name in self.params and self.params[name].shape == fresh[name].shape
        }
        if len(kept) < len(network):
            changed = len(network) - len(kept)
            say(
                f"This data has another window or other covariates, so {changed} input or output "
                "layers start afresh."
            )
        return fresh | kept

    def __call__(self, origins: np.ndarray, batch: Batch) -> StudentT:
        """The calibrated forecast of a batch of windows, `[batch, horizon]`."""
        return self.calibration(*self.uncalibrated(batch))

    @torch.no_grad()
    def uncalibrated(self, batch: Batch) -> tuple[StudentT, StudentT]:
        """The forecasts of the linear path and of the whole model, on the CPU."""
        past, future = (batch[name].to(self.device) for name in ("past", "future"))
        linear, full = tree.to(self.apply(self.params, past, future, method="forecasts"), "cpu")
        return linear, linear if self.network_diverged else full

    def _linear_path(self, shape: WindowShape) -> Linear:
        model = Linear(shape)
        model.load_state_dict({name: self.params[f"linear.{name}"] for name in model.state_dict()})
        return model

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
