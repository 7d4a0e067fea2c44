"""How a panel is split in time, scaled and cut into windows, with defaults that fit the data."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fnlab.data.series.clock import DAY, MONTH
from fnlab.data.series.layout import Layout, are_closes
from fnlab.data.series.panel import Panel, load_series
from fnlab.data.series.profile import fit_profile

SPLIT = "0.7,0.15,0.15"
CYCLES = (DAY, 7 * DAY, 12 * MONTH)
DEFAULT_CONTEXT, MAX_STEPS = 512, 4096
MIN_TRAINING_ROWS = 8

Cuts = tuple[int, int, int]  # The last time of training, of validation and of the test.


@dataclass(frozen=True, kw_only=True)
class Framing:
    """The form and the scaling of a run's windows. A run saves it, to treat later data alike.

    Attributes:
        context: The number of past steps in a window.
        horizon: The number of future steps in a window.
        season: The number of steps after which the series is expected to repeat.
        returns: Whether the values are prices, which are modelled as logarithms in units of their
            usual change in a step.
        sessions: Whether the days have opening hours.
        cycles: Whether the model is given the time of day, of the week and of the year.
        means: The mean of each covariate over the training rows.
        spreads: The standard deviation of each covariate over the training rows.
        profile: With `returns`, the logarithm of the usual variance at each time of day, as
            `day_bins` numbers them.
    """

    context: int
    horizon: int
    season: int = 1
    returns: bool = False
    sessions: bool = False
    cycles: tuple[bool, ...] = (False, False, False)
    means: tuple[float, ...] = ()
    spreads: tuple[float, ...] = ()
    profile: tuple[float, ...] = field(default=(), repr=False)

    @property
    def marked(self) -> bool:
        """Whether a future covariate is added: the profile, or else a flag where sessions open."""
        return self.returns or self.sessions


def split_times(panel: Panel, split: str = SPLIT) -> Cuts:
    """Split the data in time into a training, a validation and a test part.

    Args:
        panel: The series. All of them are cut at the same times.
        split: The sizes of the three parts, separated by commas. They are fractions of the data's
            distinct times, or counts of them.

    Returns:
        The last time of each part, as in `panel.utc`.

    Raises:
        ValueError: If `split` is malformed, or the data is too short for it.

    Example:
        >>> panel = load_series()
        >>> str(panel.clock.write(np.array(split_times(panel, "24,24,24")), None)[0])
        '2024-01-01 23:00:00'
    """
    count = len(panel.moments)
    try:
        sizes = np.array(split.split(","), float)
    except ValueError:
        sizes = np.zeros(0)
    are_fractions = sizes.sum() < 1 + 1e-6
    if (
        len(sizes) != 3
        or not (sizes > 0).all()
        or not (are_fractions or (sizes.round() == sizes).all())
    ):
        raise ValueError(
            f"--split takes three row counts, or fractions such as {SPLIT}: not {split}"
        )
    ends = (sizes.cumsum() * (count if are_fractions else 1)).round()
    if ends[-1] > count:
        raise ValueError(f"--split {split} needs {ends[-1]:,.0f} rows, and the data has {count:,}")
    if ends[0] < MIN_TRAINING_ROWS or (np.diff(ends) < 1).any():
        raise ValueError(f"the data has {count:,} distinct times, too few for --split {split}")
    train, validation, test = panel.moments[ends.astype(int) - 1].tolist()
    return train, validation, test


def rows_until(panel: Panel, time: int | np.ndarray) -> list[slice]:
    """Each series' rows up to and including a time, which may differ between series."""
    times = np.broadcast_to(time, len(panel.names))
    spans = zip(map(panel.rows, range(len(times))), times, strict=True)
    return [
        slice(s.start, s.start + int(np.searchsorted(panel.utc[s], t, "right"))) for s, t in spans
    ]


def fit_framing(
    panel: Panel,
    cuts: Cuts | np.ndarray,
    context: int | None = None,
    horizon: int | None = None,
    returns: bool | None = None,
) -> Framing:
    """Choose the form of the windows and the covariates' scaling, from the training rows alone.

    Args:
        panel: The series.
        cuts: The result of `split_times`, or a row of such times for each series.
        context: The number of past steps. By default it is 512, or fewer if the series are short.
        horizon: The number of future steps. By default it follows from the season.
        returns: Whether to model the values as prices. By default their names and their behaviour
            decide.

    Returns:
        The framing, to give to `Windows`.

    Raises:
        ValueError: If the training rows are too few for the context or the horizon, or hold no
            value of a covariate.

    Example:
        >>> panel = load_series()
        >>> framing = fit_framing(panel, split_times(panel))
        >>> framing.context, framing.horizon, framing.season
        (512, 24, 24)
    """
    ends = np.asarray(cuts)[..., 0]
    training = [rows for rows in rows_until(panel, ends) if rows.stop > rows.start]
    lengths = [rows.stop - rows.start for rows in training]
    length, clock, sessions = int(np.median(lengths)), panel.clock, bool(panel.opens.any())
    longest = training[int(np.argmax(lengths))]
    longest = slice(max(longest.start, longest.stop - 100_000), longest.stop)
    season = _season(panel, longest)
    if returns is None:
        returns = _are_prices(panel, training)
    if horizon is None:
        usual = {5: 10, 7: 14, 52: 13, 4: 8}.get(season, min(season, 48) if season > 1 else 12)
        horizon = max(1, min(min(12, season // 2) if sessions else usual, length // 7))
    if context is None:
        wanted = max(DEFAULT_CONTEXT, 2 * horizon, season if season <= 1440 else 0)
        context = min(wanted, MAX_STEPS, max(2, length // 3, min(season + 1, length // 2)))
    for name, steps in (("horizon", horizon), ("context", context)):
        if not 0 < steps <= (most := min(MAX_STEPS, max(lengths) * 2 // 3)):
            raise ValueError(
                f"--{name} is {steps:,}, and {max(lengths):,} training rows allow at most {most:,}"
            )
    span = int(ends.max()) - int(panel.moments[len(panel.moments) // 100])
    cycles = [clock.dated and clock.step < cycle <= span / 2 for cycle in CYCLES]
    scalers = []
    for i, name in enumerate(panel.layout.covariates, 1):
        values = np.concatenate([panel.values[rows, i] for rows in training])
        if np.isnan(values).all():
            raise ValueError(f"the covariate {name} has no value in the training rows")
        scalers.append(moments(values))
    return Framing(
        context=max(2, context),
        horizon=horizon,
        season=season if season <= context else 1,
        returns=returns,
        sessions=sessions,
        cycles=(cycles[0], cycles[1], cycles[2] and not returns),
        means=tuple(mean for mean, _ in scalers),
        spreads=tuple(spread for _, spread in scalers),
        profile=tuple(np.log(fit_profile(panel, training)).round(3).tolist()) if returns else (),
    )


def load_framed(
    path: str | os.PathLike[str] | None, layout: Layout, split: str = SPLIT, **given: Any
) -> tuple[Panel, Framing, Cuts]:
    """Call `load_series`, `split_times` and `fit_framing` in turn.

    Whether a holiday is a step depends on whether the values are prices, which only the loaded
    values show. So daily data is loaded again if its columns' names suggested otherwise.

    Args:
        path: As for `load_series`.
        layout: As for `load_series`.
        split: As for `split_times`.
        **given: `context`, `horizon` and `returns`, as for `fit_framing`.

    Returns:
        The panel, its framing, and the last time of each part of the split.

    Example:
        >>> panel, framing, cuts = load_framed(None, Layout(), horizon=6)
        >>> framing.horizon
        6
    """
    panel = load_series(path, layout)
    cuts = split_times(panel, split)
    framing = fit_framing(panel, cuts, **given)
    if panel.clock.step == DAY and layout.prices is None and panel.layout.prices != framing.returns:
        layout = replace(layout, prices=framing.returns)
        return load_framed(path, layout, split, **given | {"returns": framing.returns})
    return panel, framing, cuts


def moments(values: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation, computed so that huge values cannot overflow.

    A constant has no deviation, so it is given its own magnitude, or 1 if it is zero.
    """
    values = values[np.isfinite(values)]
    size = float(abs(values).max(initial=0)) or 1.0
    if not len(values) or values.min() == values.max():
        return float(values[:1].sum()), size
    return size * float(np.mean(values / size)), size * float(np.std(values / size))


def _season(panel: Panel, rows: slice) -> int:
    """The number of steps in a session, a day, a week or a year, whichever suits the step."""
    clock, wall = panel.clock, panel.wall[rows]
    if not clock.dated:
        return _period(panel.values[rows, 0])
    if panel.opens[rows].sum() > 2:
        return int(np.median(np.diff(np.flatnonzero(panel.opens[rows]))))
    if clock.step == DAY:
        return int((np.bincount(wall // DAY % 7) > len(wall) / 70).sum())
    return max(1, round((DAY if clock.step < DAY else 12 * MONTH) / clock.step))


def _period(values: np.ndarray) -> int:
    """The lag at which the changes of an undated series repeat best, if they do."""
    changes = np.nan_to_num(np.diff(values / moments(values)[1]))
    power = abs(np.fft.rfft(changes - changes.mean(), 2 * len(changes))) ** 2
    covariance = np.fft.irfft(power)[: min(DEFAULT_CONTEXT, len(changes) // 3)]
    if len(covariance) < 5 or covariance[0] <= 0:
        return 1
    peaks = np.where(np.minimum.accumulate(covariance) < 0, covariance, 0) / covariance[0]
    return int(peaks.argmax()) if peaks.max() > 0.3 else 1


def _are_prices(panel: Panel, training: Sequence[slice]) -> bool:
    """Whether the targets are named as closing prices, or are random walks with closed times."""
    sample = [panel.values[rows, 0][-10_000:] for rows in training[:100]]
    if any((panel.values[rows, 0] <= 0).any() for rows in training):
        return False
    if are_closes(panel.targets):
        return True
    if panel.clock.week == (0, 0):
        return False
    walks = [np.log(values[np.isfinite(values)]) for values in sample]
    ratios = [
        np.var(x[10:] - x[:-10]) / (10 * np.var(np.diff(x)) + 1e-30) for x in walks if len(x) > 50
    ]
    return bool(ratios and min(ratios) > 0.5 and max(ratios) < 2)
