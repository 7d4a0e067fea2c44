"""A trained run as a forecaster. It needs nothing but the run's folder."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fnlab import optim
from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.functional import functional
from fnlab.data.series import Batch, Clock, Framing, Layout, Panel, Windows, read_records, to_panel
from fnlab.data.series.framing import Cuts
from fnlab.data.series.stored import restored
from fnlab.loop.console import warn
from fnlab.loop.jobs import DivergedError
from fnlab.loop.run import SUMMARY, Run
from fnlab.methods.forecasting import StudentT
from fnlab.models.mrpt import Mrpt, MrptConfig
from fnlab.train.experiment import stored_config
from fnlab.train.forecasting.calibration import Calibration
from fnlab.train.forecasting.prediction import QUANTILES, predict


class Forecaster:
    """The averaged weights of a run's best checkpoint, with the run's calibration.

    If the network diverged before any checkpoint, the linear path forecasts alone. That is fitted
    before training, and training does not change it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        device: str = "auto",
        calibration: Calibration | None = None,
    ) -> None:
        run, self.device = Run(folder), find_device(device)
        self.config = config = stored_config(run.folder, "forecast")
        self.framing = restored(Framing, config["framing"])
        self.layout = restored(Layout, config["layout"])
        self.clock = restored(Clock, config["clock"])
        self.apply = functional(Mrpt(MrptConfig(**config["model"])).eval())[1]
        self.parts = ("start", "forward")  # The methods of the linear path and of the whole model.
        try:
            saved = run.load_healthy(best=True)
        except DivergedError as error:
            warn(f"{error}. Until then, the linear path forecasts alone.")
            saved, self.parts = run.load(best=True), ("start", "start")
        self.params = tree.to(optim.ema_params(saved["opt_state"]), self.device)
        if calibration is None and (run.folder / SUMMARY).exists():
            summary = run.summary()
            calibration = Calibration(**{name: summary[name] for name in asdict(Calibration())})
        elif calibration is None:
            warn(f"{folder} has not finished, so its intervals are not calibrated")
        self.calibration = calibration or Calibration()

    def __call__(self, origins: np.ndarray, batch: Batch) -> StudentT:
        return self.calibration(*(self.raw(part, origins, batch) for part in self.parts))

    @torch.no_grad()
    def raw(self, part: str, origins: np.ndarray, batch: Batch) -> StudentT:
        """The forecast of one of `parts`, before calibration."""
        past, future = (batch[name].to(self.device) for name in ("past", "future"))
        return StudentT(*(x.cpu() for x in self.apply(self.params, past, future, method=part)))

    def predict(
        self,
        data: str | os.PathLike[str] | None,
        future: str | os.PathLike[str] | None = None,
        quantiles: Sequence[float] = QUANTILES,
        **layout: Any,
    ) -> pd.DataFrame:
        """`series`, `time`, `mean` and quantiles, for the steps after the data's end.

        `data` of `None` is the built-in data. `layout` replaces fields of the run's `Layout`.
        """
        if self.layout.future_covariates and future is None:
            names = ", ".join(self.layout.future_covariates)
            raise ValueError(
                f"this run needs the coming values of {names}: give them with --future"
            )
        source, coming = (None if path is None else Path(path) for path in (data, future))
        records = read_records(source, replace(self.layout, **layout))
        panel = to_panel(records, self.clock, self.framing.horizon, coming)
        self.check_columns(panel)
        windows = Windows(panel, self.framing, spreads=self.config["spreads"])
        return predict(windows, self, quantiles)

    def check_columns(self, panel: Panel) -> None:
        """Warn of ignored columns that training did not name already."""
        if new := [name for name in panel.ignored if name not in self.config["ignored"]]:
            warn(f"Ignored columns: {', '.join(new)}.")

    def check_unseen(self, panel: Panel, cuts: Cuts) -> None:
        """Warn if a test split reaches back into the times that made the run."""
        for end, use in zip(self.config["cuts"], ("trained", "was calibrated"), strict=False):
            if cuts[1] < end:
                time = panel.clock.write(np.array([end]), panel.tz)[0]
                warn(
                    f"The run {use} on times up to {time}, and this test begins before then: "
                    "on the run's own series, the scores are too good."
                )
                return
