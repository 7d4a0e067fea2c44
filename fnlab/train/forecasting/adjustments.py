"""Taking outliers and the effects of covariates out of a panel, before any model reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from fnlab.data.series import Framing, Panel
from fnlab.data.series.clock import DAY, MONTH
from fnlab.data.series.framing import moments
from fnlab.methods.forecasting import effects
from fnlab.methods.forecasting.outliers import NEVER, find_outliers
from fnlab.train.forecasting.calendars import holiday_covariates
from fnlab.train.forecasting.preparation import Preparation, with_targets

TOLERANCE = 8.0  # An outlier is this many times as surprising as usual.
PRICE_TOLERANCE = 64.0  # Prices do jump.
EVENT_LENIENCE = 5.0  # A factor on the tolerance during a promotion, a holiday or the like.
MAX_LOG_EFFECT = 5.0
RECURRENCES = (7, 364, 365, 366, 371)  # The days after which a peak may come again.


@dataclass(frozen=True)
class EffectPrior:
    """What a run's series say about the effects of covariates, in a form that JSON can hold."""

    multiplies: bool
    shared: list[list[float]]
    variance: list[float]


class Adjusted(NamedTuple):
    """A panel as the models read it, where `original = adjusted * gain + offset` in each row.

    Attributes:
        panel: The series without the effects, and without the outliers that nothing confirms.
        doubtful: `[count, 2]`, the rows of the other outliers and of the values that confirm them.
        prior: The prior of the effects, or None if no covariate is known in advance.
        effect: `[rows, 2]`, the gain and the offset, or None likewise.
    """

    panel: Panel
    doubtful: np.ndarray = np.zeros((0, 2), int)
    prior: EffectPrior | None = None
    effect: np.ndarray | None = None


def traits(panel: Panel, framing: Framing, preparation: Preparation) -> np.ndarray:
    """The standardised static covariates of each series, `[series, count]`."""
    static = np.array(preparation.static, int)
    series = np.repeat(np.arange(len(panel.names)), np.diff(panel.starts))
    values = pd.DataFrame(panel.values[:, 1 + static]).groupby(series).first().to_numpy(float)
    means, spreads = (np.array(x)[static] for x in (framing.means, framing.spreads))
    return np.nan_to_num((values - means) / spreads)


def adjust(
    panel: Panel,
    framing: Framing,
    preparation: Preparation,
    periods: Sequence[Sequence[slice]],
    prior: EffectPrior | None = None,
) -> Adjusted:
    """Adjust a panel, with the effects' `prior` if one is given.

    `periods` has each series' rows up to the end of training, and then those up to the end of
    validation. The effects are fitted to the first. No later row changes a value in either.
    """
    if not preparation.adjusts:
        return Adjusted(panel)
    known = _known_covariates(panel, framing, preparation)
    values, doubtful = _without_outliers(panel, framing, known, periods)
    training, effect = periods[0], None
    if known.shape[1] and not framing.returns:
        static = np.column_stack([np.ones(len(training)), traits(panel, framing, preparation)])
        prior, effect = _fit_effects(panel, values, known, static, training, framing.season, prior)
        values = (values - effect[:, 1]) / effect[:, 0]
    unchanged = np.array_equal(values, panel.values[:, 0], equal_nan=True)
    return Adjusted(panel if unchanged else with_targets(panel, values), doubtful, prior, effect)


def _known_covariates(panel: Panel, framing: Framing, preparation: Preparation) -> np.ndarray:
    """The holidays and the standardised future covariates that vary, `[rows, count]`."""
    future = range(len(panel.layout.past_covariates), len(panel.layout.covariates))
    columns = [
        np.nan_to_num((panel.values[:, 1 + i] - framing.means[i]) / framing.spreads[i])
        for i in future
        if i not in preparation.static
    ]
    if preparation.calendars:
        columns.append(holiday_covariates(panel, preparation.calendars, preparation.holidays))
    return np.column_stack([np.zeros((len(panel.utc), 0)), *columns])


def _without_outliers(
    panel: Panel, framing: Framing, known: np.ndarray, periods: Sequence[Sequence[slice]]
) -> tuple[np.ndarray, np.ndarray]:
    clock, lags = panel.clock, [framing.season, 2 * framing.season]
    if clock.dated and clock.step < MONTH and not framing.returns:
        lags += [round(days * DAY / clock.step) for days in RECURRENCES]
    usual = PRICE_TOLERANCE if framing.returns else TOLERANCE
    values, doubtful = panel.values[:, 0].copy(), []
    for i, rows in enumerate(map(panel.rows, range(len(panel.names)))):
        ends = [period[i].stop - rows.start for period in periods]
        seen = known[rows][: max(1, ends[0])]
        events = (abs(known[rows] - seen.mean(0)) > 2 * seen.std(0) + 1e-9).any(1)
        tolerance = usual * np.where(events, EVENT_LENIENCE, 1)
        places, confirmed = find_outliers(values[rows], lags, tolerance, ends[0])
        for end in ends:
            confirmed[(places < end) & (confirmed >= end)] = NEVER
        values[rows][places[confirmed == NEVER]] = np.nan
        doubtful.append(rows.start + np.stack([places, confirmed], 1)[confirmed != NEVER])
    return values, np.concatenate(doubtful)


def _fit_effects(
    panel: Panel,
    values: np.ndarray,
    known: np.ndarray,
    static: np.ndarray,
    training: Sequence[slice],
    season: int,
    prior: EffectPrior | None,
) -> tuple[EffectPrior, np.ndarray]:
    """Fit effects that multiply or that add, whichever is likelier. Also return their prior."""

    def measure(rows: slice, multiplies: bool) -> effects.Evidence:
        y = values[rows]
        unit = y + _lift(y) if multiplies else np.where(np.isnan(y), np.nan, moments(y)[1])
        found = effects.measure(np.log(unit) if multiplies else y / unit, known[rows], season)
        # The Jacobian makes the likelihoods of the two forms comparable.
        return found._replace(log_likelihood=found.log_likelihood - np.nansum(np.log(unit)))

    forms = [prior.multiplies] if prior else [True, False]
    tried = {form: [measure(rows, form) for rows in training] for form in forms}
    multiplies = max(forms, key=lambda form: sum(e.log_likelihood for e in tried[form]))
    if prior is None:
        shared, variance = effects.fit_prior(tried[multiplies], static)
        prior = EffectPrior(multiplies, shared.tolist(), variance.tolist())
    arrays = effects.Prior(np.array(prior.shared), np.array(prior.variance))
    effect = np.tile([1.0, 0.0], (len(values), 1))
    for i, sizes in enumerate(effects.effects(tried[multiplies], static, arrays)):
        rows, y = panel.rows(i), values[training[i]]
        total = known[rows] @ sizes
        total -= total[: max(1, len(y))].mean()
        if multiplies:
            gain = np.exp(total.clip(-MAX_LOG_EFFECT, MAX_LOG_EFFECT))
            effect[rows] = np.stack([gain, _lift(y) * (gain - 1)], 1)
        else:
            effect[rows, 1] = moments(y)[1] * total
    return prior, effect


def _lift(values: np.ndarray) -> float:
    """What to add to a series so that it has a logarithm."""
    lowest = np.fmin.reduce(values, initial=np.inf)
    return 0.0 if lowest > 0 else (float(np.nanmean(values - lowest)) or 1.0) - lowest
