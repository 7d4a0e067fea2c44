"""A panel made ready to train on, and the backtest that ends a run."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fnlab.data.series import Batch, Framing, Panel, Windows, sample
from fnlab.data.series.framing import Cuts
from fnlab.loop.outputs import write_output
from fnlab.methods.forecasting import Linear, WindowShape, fit_linear
from fnlab.train.forecasting.backtest import MODEL, Tally, backtest, by_series, show, summarise
from fnlab.train.forecasting.baselines import baselines
from fnlab.train.forecasting.calibration import Calibration, Chunks, Validation
from fnlab.train.forecasting.forecaster import Forecaster
from fnlab.train.forecasting.output import to_csv
from fnlab.train.forecasting.pictures import plot_calibration, plot_fans

CHUNK = 1024
RIDGE_STEPS = 2**24  # The steps, over all its windows, that the linear path is fitted to.
CHECKED, CALIBRATED = 2048, 6144  # Windows of validation, during training and after it.


class Task:
    """The windows of each split. `thinning` goes to `Windows.origins`, for training alone."""

    def __init__(self, panel: Panel, framing: Framing, cuts: Cuts, **thinning: Any) -> None:
        self.panel, self.framing = panel, framing
        self.windows = Windows(panel, framing, cuts)
        self.origins = {
            part: self.windows.origins(part, **(thinning if part == "train" else {}))
            for part in ("train", "validation", "test")
        }
        for part, origins in self.origins.items():
            if not len(origins):
                raise ValueError(f"the {part} split has no window with values before and after it")
        self.shape = WindowShape(
            context=framing.context,
            horizon=framing.horizon,
            season=framing.season,
            past_covariates=len(panel.layout.past_covariates),
            future_covariates=len(panel.layout.future_covariates) + framing.marked,
            returns=framing.returns,
        )

    def __str__(self) -> str:
        panel, framing = self.panel, self.framing
        names = ", ".join(panel.names[:8]) + ", ..." * (len(panel.names) > 8)
        manner = " in sessions" * framing.sessions + ", as returns" * framing.returns
        counts = ", ".join(f"{len(origins):,} {part}" for part, origins in self.origins.items())
        lines = [
            f"{len(panel.names):,} series ({names}), every {panel.clock}{manner}.",
            f"Context {framing.context:,}, horizon {framing.horizon:,}. Windows: {counts}.",
        ]
        if panel.ignored:
            lines.append(f"Ignored columns: {', '.join(panel.ignored)}.")
        if (missing := np.isnan(panel.values[:, 0]).mean()) >= 0.001:
            hint = " If those stand for 0, as days without a sale do, give --missing zero."
            lines.append(
                f"{missing:.1%} of the steps have no value." + hint * (not framing.returns)
            )
        return "\n".join(lines)

    @property
    def described(self) -> dict[str, Any]:
        """What a run must keep to read other data as it read this."""
        panel = self.panel
        # A covariate's effect is in z-scores, so a series keeps the spread that it trained with.
        spreads = zip(panel.names, self.windows.scalers[:, 1].tolist(), strict=True)
        return {
            "framing": asdict(self.framing),
            "layout": asdict(panel.layout),
            "clock": asdict(panel.clock),
            "spreads": dict(spreads) if panel.layout.covariates else {},
            "cuts": self.windows.cuts,
            "ignored": panel.ignored,
            "data_digest": panel.digest,
        }

    def chunks(self, part: str, most: int | None = None) -> Iterator[tuple[np.ndarray, Batch]]:
        """A split's origins and their batches: all of them, or a fixed sample."""
        origins = sample(self.origins[part], most) if most else self.origins[part]
        for start in range(0, len(origins), CHUNK):
            yield origins[start : start + CHUNK], self.windows.batch(origins[start : start + CHUNK])

    @cached_property
    def checked(self) -> Chunks:
        return list(self.chunks("validation", CHECKED))

    @cached_property
    def linear(self) -> Linear:
        """The ridge regression that starts the model, and is a baseline."""
        most = RIDGE_STEPS // max(256, self.framing.context, self.framing.horizon)
        train, validation = (
            [batch for _, batch in self.chunks(part, count)]
            for part, count in (("train", most), ("validation", most // 8))
        )
        return fit_linear(self.shape, train, validation)

    @cached_property
    def validation(self) -> Validation:
        chunks = list(self.chunks("validation", CALIBRATED))
        return Validation(self.windows, chunks, len(self.origins["validation"]))

    @torch.no_grad()
    def backtest(self, forecaster: Forecaster) -> dict[str, Tally]:
        """Every test window, for the model and the baselines."""
        fitting = [*self.chunks("train", CHECKED), *self.checked]
        others = baselines(self.windows, self.linear, fitting, self.validation)
        return backtest(self.windows, {MODEL: forecaster, **others}, self.chunks("test"))

    def scores(self, tallies: dict[str, Tally]) -> dict[str, Any]:
        counts = np.bincount(self.windows.series(self.origins["test"]))
        return summarise(tallies) | {"test_windows": round(float(counts[counts > 0].mean()))}

    def finish(self, folder: Path, device: str = "auto") -> dict[str, Any]:
        """Calibrate a run's best checkpoint, backtest it, and write its table and pictures."""
        forecaster = Forecaster(folder, device, Calibration())
        ends = [self.validation.forecasts(partial(forecaster.raw, x)) for x in forecaster.parts]
        forecaster.calibration = self.validation.calibration(*ends)
        tallies = self.backtest(forecaster)
        show(tallies)
        write_output(folder / "backtest.csv", to_csv(by_series(tallies, self.panel.names)).encode())
        plot_fans(folder / "forecast.png", self.windows, forecaster, self.origins["test"])
        plot_calibration(folder / "calibration.png", tallies)
        validated = {"val_crps": self.validation.crps(forecaster.calibration(*ends))}
        return validated | self.scores(tallies) | asdict(forecaster.calibration)


def moment(panel: Panel, text: str | None, end: bool = False) -> int | None:
    """A typed time as the panel counts it. With `end`, a date stands for its last instant."""
    if text is None:
        return None
    try:
        if not panel.clock.dated:
            return int(text)
        time = pd.to_datetime(text, format="ISO8601")
    except ValueError:
        raise ValueError(f"{text!r} is not a time such as {panel.times([0])[0]}") from None
    time = pd.Period(text).end_time.floor("us") if end and ":" not in text else time
    return int(panel.clock.read(pd.DatetimeIndex([time]))[0][0])
