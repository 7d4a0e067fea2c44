"""When in the week a series is open, and which steps it therefore has.

A tick is a count of steps since 1970 on the local clock, and `per_day` of them make a day.
"""

from dataclasses import dataclass

import numpy as np

RARE = 0.1  # A weekday or time of day is closed with fewer rows than this share of the usual.
ENOUGH = 8  # The rows that the usual weekday must have before an empty one means anything.
MAX_GAP = 1024  # Missing steps that are kept of a longer gap.
MAX_FILL = 100  # Steps of a grid for each row of data.


@dataclass(frozen=True)
class Week:
    open: np.ndarray
    """`[7, per_day]`, by days since 1970 modulo 7."""
    cut: int = 0
    """The tick of the day at which `open`'s days begin, so that none divides a session."""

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
        """`ticks`, and the steps between them that are missing.

        With `holidays`, a day with no tick has no steps, nor has the rest of one that closes early.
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
        """The cut, and then the slots of the week at which it opens and closes in turn."""
        return (self.cut, *np.flatnonzero(np.diff(self.open.ravel(), prepend=False)).tolist())

    @classmethod
    def from_spans(cls, spans: tuple[int, ...], per_day: int) -> Week:
        turns = np.bincount(spans[1:], minlength=7 * per_day).cumsum()
        return cls(turns.reshape(7, per_day) % 2 == 1, spans[0])

    def _count(self, ticks: np.ndarray | int) -> np.ndarray:
        """The open ticks since 1970, up to and including each of these."""
        slots = np.flatnonzero(self.open)
        weeks, slot = np.divmod(ticks - self.cut, self.open.size)
        return weeks * len(slots) + np.searchsorted(slots, slot, "right")

    def _nth(self, index: np.ndarray) -> np.ndarray:
        slots = np.flatnonzero(self.open)
        return index // len(slots) * self.open.size + slots[index % len(slots)] + self.cut


ALWAYS = Week(np.ones((7, 1), bool))


def find_week(ticks: np.ndarray, per_day: int) -> Week:
    """The pattern of the ticks that have a value. A weekday that they do not span is a guess."""
    slots = np.bincount(ticks % per_day, minlength=per_day)
    usual = np.quantile(slots, 0.95)
    hours = slots >= RARE * usual if usual >= 2 else np.ones(per_day, bool)
    # Among few rows a slot is empty by chance, so only a long stretch counts as closed.
    starts = np.flatnonzero(~hours & np.roll(hours, 1))
    ends = np.flatnonzero(hours & ~np.roll(hours, 1))
    ends = np.roll(ends, -1) if len(ends) and ends[0] < starts[0] else ends
    lengths = (ends - starts) % per_day
    sure = lengths * slots[hours].mean() >= ENOUGH + np.log(per_day)
    for start, length in zip(starts[~sure], lengths[~sure], strict=True):
        hours[(start + np.arange(length)) % per_day] = True
    cut = int((starts + lengths // 2)[lengths.argmax()] % per_day) if sure.any() else 0
    hours = np.roll(hours, -cut)

    counts = np.bincount((ticks - cut) % (7 * per_day), minlength=7 * per_day).reshape(7, -1)
    days = np.unique((ticks - cut) // per_day)
    seen = np.bincount(days % 7, minlength=7)
    weekdays = seen >= RARE * seen.max()
    if seen.max() < ENOUGH:
        noon = (np.arange(7) * per_day + cut + int(np.flatnonzero(hours).mean())) // per_day
        weekend = np.isin(noon % 7, (2, 3))  # 1970 began on a Thursday.
        skipped = not seen[weekend].any() and (sure.any() or len(days) > 5)
        weekdays = ~weekend if skipped else np.ones(7, bool)
    expected = seen[:, None] * counts.sum(0) / len(days)
    shorter = (counts == 0) & (expected >= ENOUGH)  # Such as a Saturday afternoon.
    return Week(weekdays[:, None] & hours & ~shorter, cut)


def _require_dense(steps: int, rows: int) -> None:
    if steps > MAX_FILL * rows + 10 * MAX_GAP:
        raise ValueError(
            f"its {rows:,} rows spread over {steps:,} steps: resample it more coarsely"
        )
