"""What is done to the series between reading and modelling them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fnlab.data.cache import digest
from fnlab.data.series import Panel
from fnlab.data.series.framing import Cuts, rows_until
from fnlab.data.series.windows import END
from fnlab.methods.forecasting.outliers import placeholders
from fnlab.train.forecasting.calendars import holiday_names
from fnlab.train.forecasting.splits import own_cuts

MAX_CATEGORIES = 32  # The most frequent values of a column. The rarer ones count as one.


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """How a run treats its series. The run's config records it, to treat later data alike.

    Attributes:
        adjusts: Whether each series is split by its own end, and loses its outliers and the effects
            of its covariates. A run whose config records no preparation does none of this.
        categories: The codes of the values of each categorical covariate.
        static: The positions of the covariates that are constant within every series, after each
            categorical one has become a column for each of its values.
        calendars: The countries or exchanges whose holidays count.
        holidays: The names of the holidays that have an effect of their own.
    """

    adjusts: bool = True
    categories: dict[str, list[float]] = field(default_factory=dict)
    static: Sequence[int] = ()
    calendars: Sequence[str] = ()
    holidays: Sequence[str] = ()

    @classmethod
    def fit(cls, panel: Panel, cuts: Cuts, calendars: Sequence[str] = ()) -> Preparation:
        """The preparation that suits some series.

        It reads held-out values only of the covariates that are known in advance. A label that is
        new there gets a column if one is left, so that `predict` can learn its effect.
        """
        ends = np.repeat(own_cuts(panel, cuts)[:, 0], np.diff(panel.starts))
        is_training, categories = panel.utc <= ends, {}
        for name, column in zip(panel.layout.covariates, _known(panel, is_training).T, strict=True):
            if name in (panel.layout.categorical or ()):
                codes, places = np.unique(column[np.isfinite(column)], return_inverse=True)
                counts = np.bincount(places, is_training[np.isfinite(column)])
                categories[name] = codes[np.argsort(-counts, stable=True)[:MAX_CATEGORIES]].tolist()
        covariates = _known(cls(categories=categories).expanded(panel), is_training)
        low, high = (f.reduceat(covariates, panel.starts[:-1]) for f in (np.fmin, np.fmax))
        return cls(
            categories=categories,
            static=np.flatnonzero(~(high > low).any(0)).tolist(),
            calendars=calendars,
            holidays=holiday_names(panel, calendars) if calendars else (),
        )

    @classmethod
    def of_run(cls, config: dict[str, Any]) -> Preparation:
        return cls(**config.get("preparation") or {"adjusts": False})

    def apply(self, panel: Panel, ends: np.ndarray | None = None) -> Panel:
        """The panel with numbers for its categories, and with placeholders as missing values.

        `ends` is the result of `cuts`. Without it, every row counts as a training row.
        """
        panel = self.expanded(panel)
        training = enumerate(rows_until(panel, END if ends is None else ends[:, 0]))
        missing = np.concatenate(
            [placeholders(panel.values[panel.rows(i), 0], x.stop - x.start) for i, x in training]
        )
        if not (self.adjusts and missing.any()):
            return panel
        return with_targets(panel, np.where(missing, np.nan, panel.values[:, 0]))

    def expanded(self, panel: Panel) -> Panel:
        """The panel with a column of 0 and 1 for each value of each categorical covariate."""
        if not self.categories:
            return panel
        layout, columns = panel.layout, [panel.values[:, :1]]
        for name, column in zip(layout.covariates, panel.values.T[1:, :, None], strict=True):
            codes = self.categories.get(name)
            columns.append(np.where(np.isnan(column), np.nan, column == codes) if codes else column)
        past, future = (
            tuple(name for name in names for _ in self.categories.get(name) or [0])
            for names in (layout.past_covariates, layout.future_covariates)
        )
        return replace(
            panel,
            values=np.hstack(columns),
            layout=replace(layout, past_covariates=past, future_covariates=future),
            digest=digest(panel.digest, repr(self.categories)),
        )

    def cuts(self, panel: Panel, cuts: Cuts) -> np.ndarray:
        """The last time of each period for each series, `[series, 3]`."""
        return own_cuts(panel, cuts) if self.adjusts else np.tile(cuts, (len(panel.names), 1))


def _known(panel: Panel, is_training: np.ndarray) -> np.ndarray:
    """The covariates, with NaN for what is not known when the training rows end."""
    is_future = np.arange(len(panel.layout.covariates)) >= len(panel.layout.past_covariates)
    return np.where(is_training[:, None] | is_future, panel.values[:, 1:], np.nan)


def with_targets(panel: Panel, targets: np.ndarray) -> Panel:
    """A copy of the panel with other values for the series themselves."""
    values = np.column_stack([targets, panel.values[:, 1:]])
    return replace(panel, values=values, digest=digest(panel.digest, targets))
