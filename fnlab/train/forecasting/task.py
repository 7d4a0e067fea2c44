"""Series made ready to train on and to backtest."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from fnlab.data.series import Batch, Framing, Panel, Windows, sample
from fnlab.data.series.framing import Cuts
from fnlab.data.series.windows import PARTS
from fnlab.methods.forecasting import Linear, WindowShape, fit_linear
from fnlab.methods.forecasting.ridge import refit_linear
from fnlab.train.forecasting.backtest import MODEL, ErrorSums, backtest, summarise
from fnlab.train.forecasting.baselines import baselines
from fnlab.train.forecasting.calibration import Chunks, Forecast
from fnlab.train.forecasting.inputs import WINDOWS_PER_CHUNK, Inputs
from fnlab.train.forecasting.preparation import Preparation
from fnlab.train.forecasting.validation import Validation

RIDGE_STEPS = 2**24  # The linear path is fitted to windows with this many steps in all.
QUICK_VALIDATION_WINDOWS = 2048  # Scored at each validation during training.
CALIBRATION_WINDOWS = 6144
SHOWN_SERIES = 8


class Task:
    """The training, validation and test windows of a set of series.

    Args:
        panel: The series.
        framing: The lengths and the scaling of a window.
        cuts: The last time of each of the three periods.
        preparation: How the series are cleaned and split. By default it is fitted to the panel.
        **thinning: Options of `Windows.origins`, such as `stride`, for the training windows alone.

    Attributes:
        windows: Makes a batch from the origins of some windows. It has the series without their
            outliers, and without the effects of covariates that are known in advance.
        origins: Where each window's forecast starts, under `"train"`, `"validation"` and `"test"`.
        shape: The shape of a window, for a model's config.

    Example:
        >>> from fnlab.data.series import Layout, load_framed
        >>> task = Task(*load_framed(None, Layout(), context=96, horizon=24))
        >>> task.windows.batches(task.origins["train"], 32)(0)["target"].shape
        torch.Size([32, 24])
    """

    def __init__(
        self,
        panel: Panel,
        framing: Framing,
        cuts: Cuts,
        preparation: Preparation | None = None,
        **thinning: Any,
    ) -> None:
        self.source, self.framing, self.cuts = panel, framing, cuts
        self.preparation = preparation or Preparation.fit(panel, cuts)
        ends = self.preparation.cuts(panel, cuts)
        self.panel = panel = self.preparation.apply(panel, ends)
        self.inputs = Inputs(panel, framing, self.preparation, ends)
        self.windows = self.inputs.windows
        self.unadjusted = Windows(panel, framing, self.windows.cuts)  # It sets the scores' units.
        self.origins = {
            part: self.unadjusted.origins(part, **(thinning if PARTS[part][0] == 0 else {}))
            for part in PARTS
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
        """What was read, for the start of a run."""
        panel, framing = self.panel, self.framing
        names = ", ".join(panel.names[:SHOWN_SERIES])
        if len(panel.names) > SHOWN_SERIES:
            names += f" and {len(panel.names) - SHOWN_SERIES:,} more"
        manner = " in sessions" if framing.sessions else ""
        manner += ", as returns" if framing.returns else ""
        counts = ", ".join(f"{len(self.origins[part]):,} {part}" for part in list(PARTS)[:3])
        lines = [
            f"{len(panel.names):,} series ({names}), every {panel.clock}{manner}.",
            f"Context {framing.context:,}, horizon {framing.horizon:,}. Windows: {counts}.",
        ]
        if panel.ignored:
            lines.append(f"Ignored columns: {', '.join(panel.ignored)}.")
        if (missing := np.isnan(self.source.values[:, 0]).mean()) >= 0.001:
            hint = " If those stand for 0, as days without a sale do, give --missing zero."
            lines.append(
                f"{missing:.1%} of the steps have no value.{'' if framing.returns else hint}"
            )
        before = np.isfinite(self.source.values[:, 0]).sum()
        if dropped := before - np.isfinite(self.windows.panel.values[:, 0]).sum():
            lines.append(
                f"Not read: {dropped:,} outliers, codes such as -9999, or zeros before a launch."
            )
        return "\n".join(lines)

    @property
    def described(self) -> dict[str, Any]:
        """What a run's config records, so that other data can be read in the same way."""
        panel = self.source
        # A covariate's effect is in z-scores, so a series keeps the spread that it trained with.
        spreads = zip(panel.names, self.windows.scalers[:, 1].tolist(), strict=True)
        return {
            "framing": asdict(self.framing),
            "layout": asdict(panel.layout),
            "clock": asdict(panel.clock),
            "spreads": dict(spreads) if panel.layout.covariates else {},
            "cuts": self.cuts,
            "preparation": asdict(self.preparation) if self.preparation.adjusts else None,
            "ignored": panel.ignored,
            "data_digest": panel.digest,
        }

    def plain_batches(self, part: str, most: int) -> list[Batch]:
        """A fixed sample of a part's windows, as `windows` gives them."""
        origins = sample(self.origins[part], most)
        starts = range(0, len(origins), WINDOWS_PER_CHUNK)
        return [self.windows.batch(origins[i : i + WINDOWS_PER_CHUNK]) for i in starts]

    def chunks(self, part: str, most: int) -> Chunks:
        """A fixed sample of a part's origins, with their batches as `inputs` gives them."""
        return list(self.inputs.chunks(sample(self.origins[part], most)))

    @cached_property
    def quick_validation(self) -> list[Batch]:
        """The fixed sample of validation windows that is scored during training."""
        return self.plain_batches("validation", QUICK_VALIDATION_WINDOWS)

    @cached_property
    def training_sample(self) -> Chunks:
        return self.chunks("train", QUICK_VALIDATION_WINDOWS)

    @cached_property
    def linear(self) -> Linear:
        """The fitted ridge regression, which is the model's linear path and also a baseline."""
        train = self.plain_batches("train", self._ridge_windows)
        validation = self.plain_batches("validation", self._ridge_windows // 8)
        return fit_linear(self.shape, train, validation)

    @cached_property
    def refitted_linear(self) -> Linear:
        """The same regression, fitted to all rows."""
        return refit_linear(self.linear, self.plain_batches("all", self._ridge_windows))

    @property
    def _ridge_windows(self) -> int:
        return RIDGE_STEPS // max(256, self.framing.context, self.framing.horizon)

    def held_out(self, part: str) -> Validation:
        """A sample of a part's windows, to calibrate on."""
        chunks = self.chunks(part, CALIBRATION_WINDOWS)
        return Validation(self.windows, chunks, len(self.origins[part]))

    @cached_property
    def validation(self) -> Validation:
        """The sample of validation windows that calibrates the backtest's forecasters."""
        return self.held_out("validation")

    @torch.no_grad()
    def with_baselines(self, forecaster: Forecast) -> dict[str, Forecast]:
        """The model and each baseline, by name."""
        fitting = [*self.training_sample, *self.chunks("validation", QUICK_VALIDATION_WINDOWS)]
        return {MODEL: forecaster, **baselines(self.windows, self.linear, fitting, self.validation)}

    @torch.no_grad()
    def backtest(self, forecaster: Forecast) -> dict[str, ErrorSums]:
        """Forecast every test window with the model and with each baseline, and sum the errors."""
        forecasts, chunks = (
            self.with_baselines(forecaster),
            self.inputs.chunks(self.origins["test"]),
        )
        units = self.windows.scalers[:, 1] / self.unadjusted.scalers[:, 1]
        return backtest(self.unadjusted, forecasts, chunks, units)

    def scores(self, errors: dict[str, ErrorSums]) -> dict[str, Any]:
        """The scores of a backtest, with the mean number of test windows in a series."""
        counts = np.bincount(self.windows.series(self.origins["test"]))
        windows, series = round(float(counts[counts > 0].mean())), int((counts > 0).sum())
        return summarise(errors) | {"test_windows": windows, "test_series": series}


def parse_time(panel: Panel, text: str | None, end: bool = False) -> int | None:
    """A typed time as the panel counts it. With `end`, a date stands for its last instant."""
    if text is None:
        return None
    try:
        if not panel.clock.dated:
            return int(text)
        time = pd.to_datetime(text, format="ISO8601")
    except ValueError:
        raise ValueError(f"{text!r} is not a time such as {panel.times(slice(0, 1))[0]}") from None
    time = pd.Period(text).end_time.floor("us") if end and ":" not in text else time
    return int(panel.clock.read(pd.DatetimeIndex([time]))[0][0])
