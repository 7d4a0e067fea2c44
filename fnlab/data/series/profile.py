"""The intraday volatility profile: how much a price usually moves at each time of day."""

from collections.abc import Sequence

import numpy as np

from fnlab.data.series.clock import DAY
from fnlab.data.series.panel import Panel

BINS = 288  # Five-minute bins in a day. There are as many again for the first step of a session.
PRIOR_STEPS = (
    5  # Each bin starts with this many steps of average volatility, which shrinks rare bins.
)


def day_bins(panel: Panel, rows: slice) -> np.ndarray:
    """The bin of each row's time of day, from 0 to `2 * BINS - 1`."""
    within = panel.wall[rows] % DAY if panel.clock.dated and panel.clock.step < DAY else 0
    return within * BINS // DAY + BINS * panel.opens[rows]


def fit_profile(panel: Panel, spans: Sequence[slice]) -> np.ndarray:
    """Estimate the relative variance of a log return in each bin, from the rows in `spans`.

    A return over a gap counts for every step of the gap.
    """
    parts = []
    for rows in spans:
        seen = np.flatnonzero(panel.values[rows, 0] > 0)
        if (sizes := abs(np.diff(np.log(panel.values[rows, 0][seen])))).any():
            parts.append((day_bins(panel, rows)[: seen[-1] + 1], seen, sizes))
    variance = np.ones(2 * BINS)
    for _ in range(8):
        sums, counts = np.full((2, 2 * BINS), float(PRIOR_STEPS))
        for bins, seen, sizes in parts:
            standard = sizes / np.diff(variance[bins].cumsum()[seen]) ** 0.5
            shares = np.repeat(standard / standard.mean(), np.diff(seen))
            sums += np.bincount(bins[seen[0] + 1 :], shares, 2 * BINS)
            counts += np.bincount(bins[seen[0] + 1 :], minlength=2 * BINS)
        variance *= (sums / counts) ** 2
    return variance
