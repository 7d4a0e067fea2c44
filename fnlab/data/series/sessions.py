"""Opening hours: when in the week a series is open, and which steps it therefore has.

A *tick* is a number of steps since 1970 in local time, and `per_day` ticks make a day.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

CLOSED_SHARE = 0.1  # A weekday or time of day is closed below this share of the usual rows.
MIN_EVIDENCE = 8  # An empty weekday counts as closed only if a usual one has this many rows.
MAX_GAP = 1024  # A longer gap is shortened to this many missing steps.
MAX_STEPS_PER_ROW = 100  # Data is refused if its grid has more steps than this for each row.


@dataclass(frozen=True)
class Week:
    """The weekly pattern of open and closed times.

    Attributes:
        open: bool `[7, per_day]`. The first index is the number of days since 1970, modulo 7.
        cut: The tick of the day at which the days of `open` begin, chosen so that no session is
            divided.
    """

    open: np.ndarray
    cut: int = 0

    @property
    def has_sessions(self) -> bool:
        return not self.open.any(0).all()

    def day(self, ticks: np.ndarray) -> np.ndarray:
        return (ticks - self.cut) // self.open.shape[1]

    def is_open(self, ticks: np.ndarray) -> np.ndarray:
        return self.open.ravel()[(ticks - self.cut) % self.open.size]

    def after(self, tick: int, count: int) -> np.ndarray:
        """The next `count` open ticks."""
        return self._nth(self._count(tick) + np.arange(count))

    def skipped(self, ticks: np.ndarray) -> np.ndarray:
        """How many open ticks lie between each of `ticks` and the next."""
        return self._count(ticks[1:] - 1) - self._count(ticks[:-1])

    def skipped_days(self, ticks: np.ndarray) -> np.ndarray:
        return Week(np.max(self.open, axis=1, keepdims=True)).skipped(self.day(ticks))

    def grid(self, ticks: np.ndarray, holidays: bool) -> np.ndarray:
        """Return `ticks` together with the open ticks that are missing between them.

        With `holidays`, no ticks are added on a day that has none, or after an early close.
        """
        if not holidays:
            counts = self.skipped(ticks).clip(max=MAX_GAP)
            _require_dense(counts.sum() + len(ticks), len(ticks))
            firsts = self._count(ticks[:-1]) - (counts.cumsum() - counts)
            missing = self._nth(np.repeat(firsts, counts) + np.arange(counts.sum()))
            return np.insert(ticks, np.repeat(np.arange(1, len(ticks)), counts), missing)
        days, per_day = np.unique(self.day(ticks)), self.open.shape[1]
        lengths = self.open.sum(1)[days % 7]
        _require_dense(lengths.sum(), len(ticks))
        day, slot = np.nonzero(self.open[days % 7])
        grid = days[day] * per_day + slot + self.cut
        if len(ticks) > 0.9 * len(grid):  # Where rows are rarely missing, this is an early close.
            last = ticks[np.searchsorted(self.day(ticks), days, "right") - 1][day]
            late = grid > last
            grid = grid[~(late & (np.bincount(day, late) > lengths / 4)[day])]
        return np.union1d(grid[(grid > ticks[0]) & (grid < ticks[-1])], ticks)

    def spans(self) -> tuple[int, ...]:
        """A compact form: `cut`, and then the ticks of the week at which it opens and closes."""
        return (self.cut, *np.flatnonzero(np.diff(self.open.ravel(), prepend=False)).tolist())

    @classmethod
    def from_spans(cls, spans: tuple[int, ...], per_day: int) -> Week:
        turns = np.bincount(spans[1:], minlength=7 * per_day).cumsum()
        return cls(turns.reshape(7, per_day) % 2 == 1, spans[0])

    def _count(self, ticks: np.ndarray | int) -> np.ndarray:
        """The open ticks since 1970, up to and including each of these."""
        counts = self.open.cumsum()
        weeks, slot = np.divmod(ticks - self.cut, self.open.size)
        return weeks * counts[-1] + counts[slot]

    def _nth(self, index: np.ndarray) -> np.ndarray:
        slots = np.flatnonzero(self.open)
        return index // len(slots) * self.open.size + slots[index % len(slots)] + self.cut


ALWAYS_OPEN = Week(np.ones((7, 1), bool))


def find_week(ticks: np.ndarray, per_day: int) -> Week:
    """Infer the opening hours from the ticks that have a value. Short data may need a guess."""
    slots = np.bincount(ticks % per_day, minlength=per_day)
    usual = np.quantile(slots, 0.95)
    hours = slots >= CLOSED_SHARE * usual if usual >= 2 else np.ones(per_day, bool)
    # Among few rows a slot is empty by chance, so only a long stretch counts as closed.
    starts = np.flatnonzero(~hours & np.roll(hours, 1))
    ends = np.flatnonzero(hours & ~np.roll(hours, 1))
    ends = np.roll(ends, -1) if len(ends) and ends[0] < starts[0] else ends
    lengths = (ends - starts) % per_day
    is_significant = lengths * slots[hours].mean() >= MIN_EVIDENCE + np.log(per_day)
    for start, length in zip(starts[~is_significant], lengths[~is_significant], strict=True):
        hours[(start + np.arange(length)) % per_day] = True
    cut = int((starts + lengths // 2)[lengths.argmax()] % per_day) if is_significant.any() else 0
    hours = np.roll(hours, -cut)

    counts = np.bincount((ticks - cut) % (7 * per_day), minlength=7 * per_day).reshape(7, -1)
    days = pd.unique((ticks - cut) // per_day)
    seen = np.bincount(days % 7, minlength=7)
    weekdays = seen >= CLOSED_SHARE * seen.max()
    if seen.max() < MIN_EVIDENCE:
        noon = (np.arange(7) * per_day + cut + int(np.flatnonzero(hours).mean())) // per_day
        weekend = np.isin(noon % 7, (2, 3))  # 1970 began on a Thursday.
        skipped = not seen[weekend].any() and (is_significant.any() or len(days) > 5)
        weekdays = ~weekend if skipped else np.ones(7, bool)
    expected = seen[:, None] * counts.sum(0) / len(days)
    shorter = (counts == 0) & (expected >= MIN_EVIDENCE)  # Such as a Saturday afternoon.
    return Week(weekdays[:, None] & hours & ~shorter, cut)


def _require_dense(steps: int, rows: int) -> None:
    if steps > MAX_STEPS_PER_ROW * rows + 10 * MAX_GAP:
        raise ValueError(
            f"its {rows:,} rows spread over {steps:,} steps: resample it more coarsely"
        )
