"""Series made ready to train on and to backtest."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from fnlab.data.series import Batch, Framing, Panel, Windows, sample
from fnlab.data.series.framing import Cuts
from fnlab.methods.forecasting import Linear, WindowShape, fit_linear
from fnlab.train.forecasting.backtest import MODEL, ErrorSums, backtest, summarise
from fnlab.train.forecasting.baselines import baselines
from fnlab.train.forecasting.calibration import Chunks, Forecast, Validation

WINDOWS_PER_CHUNK = 1024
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
        **thinning: Options of `Windows.origins`, such as `stride`, for the training windows alone.

    Attributes:
        windows: Makes a batch from the origins of some windows.
        origins: Where each window's forecast starts, under `"train"`, `"validation"` and `"test"`.
        shape: The shape of a window, for a model's config.

    Example:
        >>> from fnlab.data.series import Layout, load_framed
        >>> task = Task(*load_framed(None, Layout(), context=96, horizon=24))
        >>> task.windows.batches(task.origins["train"], 32)(0)["target"].shape
        torch.Size([32, 24])
    """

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
        """What was read, for the start of a run."""
        panel, framing = self.panel, self.framing
        names = ", ".join(panel.names[:SHOWN_SERIES])
        if len(panel.names) > SHOWN_SERIES:
            names += f" and {len(panel.names) - SHOWN_SERIES:,} more"
        manner = " in sessions" if framing.sessions else ""
        manner += ", as returns" if framing.returns else ""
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
                f"{missing:.1%} of the steps have no value.{'' if framing.returns else hint}"
            )
        return "\n".join(lines)

    @property
    def described(self) -> dict[str, Any]:
        """What a run's config records, so that other data can be read in the same way."""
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
        for start in range(0, len(origins), WINDOWS_PER_CHUNK):
            yield (
                origins[start : start + WINDOWS_PER_CHUNK],
                self.windows.batch(origins[start : start + WINDOWS_PER_CHUNK]),
            )

    @cached_property
    def quick_validation(self) -> Chunks:
        """The fixed sample of validation windows that is scored during training."""
        return list(self.chunks("validation", QUICK_VALIDATION_WINDOWS))

    @cached_property
    def linear(self) -> Linear:
        """The fitted ridge regression, which is the model's linear path and also a baseline."""
        most = RIDGE_STEPS // max(256, self.framing.context, self.framing.horizon)
        train, validation = (
            [batch for _, batch in self.chunks(part, count)]
            for part, count in (("train", most), ("validation", most // 8))
        )
        return fit_linear(self.shape, train, validation)

    @cached_property
    def validation(self) -> Validation:
        """The sample of validation windows that calibrates the model and the baselines."""
        chunks = list(self.chunks("validation", CALIBRATION_WINDOWS))
        return Validation(self.windows, chunks, len(self.origins["validation"]))

    @torch.no_grad()
    def backtest(self, forecaster: Forecast) -> dict[str, ErrorSums]:
        """Forecast every test window with the model and with each baseline, and sum the errors."""
        fitting = [*self.chunks("train", QUICK_VALIDATION_WINDOWS), *self.quick_validation]
        others = baselines(self.windows, self.linear, fitting, self.validation)
        return backtest(self.windows, {MODEL: forecaster, **others}, self.chunks("test"))

    def scores(self, errors: dict[str, ErrorSums]) -> dict[str, Any]:
        """The scores of a backtest, with the mean number of test windows in a series."""
        counts = np.bincount(self.windows.series(self.origins["test"]))
        return summarise(errors) | {"test_windows": round(float(counts[counts > 0].mean()))}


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
