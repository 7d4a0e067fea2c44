"""Finding the values of a series that a forecast should not read."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

# Numbers that loggers and statistical offices write in place of a missing value.
CODES = [
    sign * code
    for sign in (1, -1)
    for code in (99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 99_999, 999_999, 9_999_999)
]
NEIGHBOURS = 7  # A value is compared with the median of this many before it.
SURPRISES = 49  # The usual surprise is the 80th percentile of this many earlier ones.
FIRST_SURPRISES = 12  # These stand in for the surprises before the series began.
SHIFT_STEPS = 3  # This many outliers in a row, on the same side, are a new level.
MIN_ZEROS_BEFORE_LAUNCH, MIN_VALUES_BESIDE_CODE = 6, 3
NEVER = np.iinfo(np.int64).max


def placeholders(values: np.ndarray, trained: int | None = None) -> np.ndarray:
    """Which values stand for no measurement at all.

    These are codes such as -9999 far outside the range of the other values, and the zeros before a
    launch. Leading zeros count as such if they last far longer than any later run of zeros.

    Args:
        values: One series, with NaN for a missing value.
        trained: The number of training values, by default all. They are judged together. Each later
            value is judged by those before it, so nothing depends on a later held-out value.
    """
    trained = len(values) if trained is None else trained
    found = _codes(values, trained)
    active = np.flatnonzero((~found & (abs(values) > 0))[:trained])
    if len(active) > 1:
        later = values[active[0] : trained]
        longest_pause = int(np.diff(np.flatnonzero(later), append=len(later)).max()) - 1
        if active[0] >= max(MIN_ZEROS_BEFORE_LAUNCH, 4 * longest_pause):
            found[: active[0]] = True
    return found


def measured_span(values: np.ndarray) -> tuple[int, int]:
    """The positions of a series' first and last values, without what may be placeholders."""
    kept = np.flatnonzero(np.isfinite(values) & ~_codes(values, 0))
    start = int(((abs(values) > 0) & ~np.isin(values, CODES)).argmax())
    return start if start >= MIN_ZEROS_BEFORE_LAUNCH else int(kept[0]), int(kept[-1])


def _codes(values: np.ndarray, trained: int) -> np.ndarray:
    """Which values are among `CODES`, and far from the training values and all earlier ones."""
    if not (coded := np.isin(values, CODES)).any():
        return coded
    others = np.where(coded, np.nan, values)
    known = np.arange(len(values)).clip(trained - 1)  # The last position that each value may read.
    low, high = np.fmin.accumulate(others)[known], np.fmax.accumulate(others)[known]
    count = np.isfinite(others).cumsum()[known]
    reach = np.maximum(high - low, abs(high + low) / 4)
    reach *= np.maximum(1, FIRST_SURPRISES / count.clip(1))  # A few values understate the range.
    is_far = (values < low - reach) | (values > high + reach) | ((values < 0) & (low >= 0))
    return coded & is_far & (count >= MIN_VALUES_BESIDE_CODE) & (reach > 0)


def find_outliers(
    values: np.ndarray, lags: Sequence[int], tolerance: np.ndarray, trained: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Find the values that are far from all that the earlier values suggest.

    Later values may show that such a value was real: the series stays at its level, or it comes
    again a season or a year later. A forecast may read it only from then on, since a backtest
    would otherwise know which jumps last.

    Args:
        values: One series, with NaN for a missing value.
        lags: The numbers of steps after which a peak may recur. The first is the season.
        tolerance: For each step, how many times the usual surprise an outlier exceeds.
        trained: As for `placeholders`.

    Returns:
        The positions of the outliers, and for each the position of the value that confirms it, or
        `NEVER`.
    """
    jumps, surprises = _surprises(values, lags[0], trained)
    suspect = surprises > tolerance
    # Amounts are often skewed, so a high one must be surprising as a logarithm too.
    high_amount = suspect & (jumps > 0) & (np.fmin.accumulate(values) >= 0)
    if high_amount.any():
        count = np.clip((values[:trained] > 0).sum(), 1, FIRST_SURPRISES)
        logs = np.log(values.clip(0) + values[values > 0][:count].min())
        suspect &= ~high_amount | (_surprises(logs, lags[0], trained)[1] > tolerance)
    places = np.flatnonzero(suspect)

    def recurs(lag: int) -> np.ndarray:
        other = values.take(places + lag, mode="clip")
        inside = (places + lag >= 0) & (places + lag < len(values))
        return inside & (abs(other - values[places]) < abs(jumps[places]) / 2)

    cycles = [lag for lag in lags if lag > 1]
    for lag in cycles:
        places = places[~recurs(-lag)]
    confirmed = np.full(len(places), NEVER)
    for lag in sorted(cycles, reverse=True):
        confirmed = np.where(recurs(lag), places + lag, confirmed)
    ranks = np.isfinite(values).cumsum()[places]
    breaks = (np.diff(ranks) > 1) | (np.diff(jumps[places] > 0) != 0)
    for run in np.split(np.arange(len(places)), np.flatnonzero(breaks) + 1):
        if len(run) >= SHIFT_STEPS:
            confirmed[run] = places[run[SHIFT_STEPS - 1]]
    return places, confirmed


def _surprises(
    values: np.ndarray, season: int, trained: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each value less the median before it, and how unusual that is as a multiple of the usual.

    A value that is near the one a season earlier is not unusual.
    """
    seen, jumps = np.isfinite(values), np.full(len(values), np.nan)
    jumps[seen] = values[seen] - _earlier_percentile(values[seen], 50, NEIGHBOURS, NEIGHBOURS)
    sizes, surprises = abs(jumps), np.zeros(len(values))
    if season > 1:
        sizes[season:] = np.fmin(sizes[season:], abs(values[season:] - values[:-season]))
    if (moved := sizes > 1e-9 * abs(values)).sum() >= FIRST_SURPRISES:
        usual = _earlier_percentile(sizes[moved], 80, SURPRISES, FIRST_SURPRISES)
        surprises[moved] = sizes[moved] / usual
    if moved[:trained].sum() < FIRST_SURPRISES:  # Later held-out values would judge the first ones.
        surprises[np.flatnonzero(moved)[:FIRST_SURPRISES]] = 0
    return jumps, surprises


def _earlier_percentile(values: np.ndarray, percent: int, size: int, first: int) -> np.ndarray:
    """A percentile of the `size` values before each. The `first` values fill in at the start."""
    padded = np.concatenate([np.resize(values[:first], size), values])
    return ndimage.percentile_filter(padded, percent, size)[size // 2 :][: len(values)]
