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
MIN_ZEROS_BEFORE_LAUNCH = 6
NEVER = np.iinfo(np.int64).max


def placeholders(values: np.ndarray) -> np.ndarray:
    """Which values stand for no measurement at all.

    These are codes such as -9999 far outside the range of the other values, and the zeros before a
    launch. Leading zeros count as such if they last far longer than any later run of zeros.
    """
    coded = np.isin(values, CODES)
    others = values[~coded & np.isfinite(values)]
    if len(others) < FIRST_SURPRISES or not others.any():
        return np.zeros(len(values), bool)
    low, high = others.min(), others.max()
    reach = max(high - low, abs(np.median(others)) / 2)
    impossible = (values < 0) & (low >= 0)
    found = coded & ((values < low - reach) | (values > high + reach) | impossible)
    active = np.flatnonzero(~found & (abs(values) > 0))
    later = values[active[0] :]
    longest_pause = int(np.diff(np.flatnonzero(later), append=len(later)).max()) - 1
    if active[0] >= max(MIN_ZEROS_BEFORE_LAUNCH, 4 * longest_pause) and len(active) > 1:
        found[: active[0]] = True
    return found


def find_outliers(
    values: np.ndarray, lags: Sequence[int], tolerance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the values that are far from all that the earlier values suggest.

    Later values may show that such a value was real: the series stays at its level, or it comes
    again a season or a year later. A forecast may read it only from then on, since a backtest
    would otherwise know which jumps last.

    Args:
        values: One series, with NaN for a missing value.
        lags: The numbers of steps after which a peak may recur. The first is the season.
        tolerance: For each step, how many times the usual surprise an outlier exceeds.

    Returns:
        The positions of the outliers, and for each the position of the value that confirms it, or
        `NEVER`.
    """
    jumps, surprises = _surprises(values, lags[0])
    suspect = surprises > tolerance
    # Amounts are often skewed, so a high one must be surprising as a logarithm too.
    high_amount = suspect & (jumps > 0) & (np.fmin.accumulate(values) >= 0)
    if high_amount.any():
        logs = np.log(values.clip(0) + values[values > 0][:FIRST_SURPRISES].min())
        suspect &= ~high_amount | (_surprises(logs, lags[0])[1] > tolerance)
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


def _surprises(values: np.ndarray, season: int) -> tuple[np.ndarray, np.ndarray]:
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
    return jumps, surprises


def _earlier_percentile(values: np.ndarray, percent: int, size: int, first: int) -> np.ndarray:
    """A percentile of the `size` values before each. The `first` values fill in at the start."""
    padded = np.concatenate([np.resize(values[:first], size), values])
    return ndimage.percentile_filter(padded, percent, size)[size // 2 :][: len(values)]
