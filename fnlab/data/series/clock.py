"""The step between a data set's rows, and the time zone in which its days are counted."""

from dataclasses import dataclass
from datetime import tzinfo

import numpy as np
import pandas as pd

from fnlab.data.series.times import ZONES

SECOND = 10**6
HOUR, DAY, MONTH = 3600 * SECOND, 86_400 * SECOND, 2_629_746 * SECOND
ONE_MONTH = np.timedelta64(1, "M")
ROUND_STEPS = SECOND * np.array(
    [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 86_400, 604_800]
)
STEP_TOLERANCE = 0.3  # A time may be this fraction of a step early or late.

type Zone = tzinfo | str | None  # The zone of a table's times, or None if they have no offset.


@dataclass(frozen=True, kw_only=True)
class Clock:
    """The step and the time zone of a data set. A run saves its clock, to read later data alike.

    A time is an int64. For dated data it counts microseconds since 1970, either in UTC or in local
    ("wall") time. Otherwise it is a step number.

    Attributes:
        dated: Whether the times are dates, and not step numbers.
        step: The time between rows. A multiple of `MONTH` stands for calendar months.
        zone: The zone of local time. With None, local time is the time as it is written.
        written: The zone of times that are written with no offset.
        week: The opening hours of all series together, as `Week.spans`. A series that is too short
            to show its own uses these.

    Example:
        >>> str(Clock(step=2 * HOUR))
        '2 hours'
    """

    dated: bool = True
    step: int = 1
    zone: str | None = None
    written: str = "UTC"
    week: tuple[int, ...] = (0, 0)

    @property
    def per_day(self) -> int:
        """The number of steps in a day, or 0 if a day is not a whole number of steps."""
        return DAY // self.step if self.dated and self.step >= SECOND and not DAY % self.step else 0

    @property
    def months(self) -> int:
        """The number of calendar months in a step, or 0 if a step is not counted in months."""
        return self.step // MONTH if self.dated and not self.step % MONTH else 0

    def __str__(self) -> str:
        units = {"month": MONTH, "day": DAY, "hour": HOUR, "minute": 60 * SECOND, "second": SECOND}
        fitting = (pair for pair in units.items() if not self.step % pair[1])
        name, size = next(fitting, ("microsecond", 1)) if self.dated else ("step", 1)
        return f"{self.step // size} {name}{'s' if self.step > size else ''}"

    def read(
        self, times: pd.Index, is_dst: bool | np.ndarray = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Convert to UTC and to local time. `is_dst` resolves an hour that comes twice."""
        if isinstance(times, pd.DatetimeIndex) != self.dated:
            raise ValueError(f"expected {'dates' if self.dated else 'steps'}, got {times[0]}")
        if not isinstance(times, pd.DatetimeIndex):
            return times.to_numpy(), times.to_numpy()
        aware = times if times.tz else _localized(times, self.written, is_dst)
        wall = aware.tz_convert(self.zone) if self.zone else aware
        return _microseconds(aware.tz_convert(None)), _microseconds(wall.tz_localize(None))

    def from_wall(self, wall: np.ndarray, tz: Zone) -> np.ndarray:
        """Convert local times to UTC, for data whose times are in `tz`."""
        aware = _localized(pd.DatetimeIndex(wall.astype("M8[us]")), self.zone or tz or self.written)
        return _microseconds(aware.tz_convert(None))

    def write(self, utc: np.ndarray, tz: Zone) -> pd.Index:
        """Convert UTC to times as the data writes them: in `tz`, or with no offset."""
        if not self.dated:
            return pd.Index(utc)
        times = pd.DatetimeIndex(utc.astype("M8[us]"), tz="UTC").tz_convert(tz or self.written)
        return times if tz else times.tz_localize(None)

    def ticks(self, times: np.ndarray) -> tuple[np.ndarray, int]:
        """Round a series' times to step numbers. Also return its phase: its offset in a step."""
        if self.months:
            month = times.astype("M8[us]").astype("M8[M]")
            since, until = times - _microseconds(month), times - _microseconds(month + ONE_MONTH)
            at_end = bool((until >= -4 * DAY).all() and len(set(since // DAY)) > 1)
            at_end |= bool((until >= -DAY).all())
            within = -DAY + _mode(since % DAY) if at_end else _mode(since)
            counts = month.astype(np.int64)
            return counts // self.months, within + 64 * DAY * (_mode(counts % self.months))
        phase = _mode(times % self.step)
        return (times - phase + self.step // 2) // self.step, phase

    def times(self, ticks: np.ndarray, phase: int) -> np.ndarray:
        """Convert step numbers back to times. This is the inverse of `ticks`."""
        if not self.months:
            return ticks * self.step + phase
        shift = (phase + DAY) // (64 * DAY)
        within, month = phase - shift * 64 * DAY, (ticks * self.months + shift).astype("M8[M]")
        last_day = _microseconds(month + ONE_MONTH) - DAY + within % DAY
        return last_day if within < 0 else np.minimum(_microseconds(month) + within, last_day)


def find_step(gaps: np.ndarray, dated: bool) -> int:
    """The step, from the times between neighbouring rows of each series."""
    step = _mode(gaps)
    if dated and np.mean(gaps == step) < 0.2:  # A logger that is a little early or late.
        step = int(np.median(gaps))
    if dated and step >= 28 * DAY and np.mean(gaps % (28 * DAY) == 0) < 0.5:
        months = round(step / MONTH)
        if abs(step - months * MONTH) < 4 * DAY and np.mean(gaps == step) < 0.95:
            return months * MONTH
    if dated and (near := ROUND_STEPS[abs(ROUND_STEPS - step) < 0.03 * step]).size:
        step = int(near[0])
    common = int(np.gcd.reduce(gaps))  # Mondays, Wednesdays and Fridays have steps of a day.
    uneven = np.mean(abs(gaps / step - (gaps / step).round().clip(1)) > STEP_TOLERANCE) > 0.1
    return common if uneven and 8 * common >= step else step


def find_session_zone(utc: np.ndarray, wall: np.ndarray, step: int) -> str | None:
    """A zone whose clock changes explain why the sessions move by an hour, if they do."""
    chosen = np.random.default_rng(0).integers(len(utc), size=50_000)
    instants = pd.DatetimeIndex(utc[chosen].astype("M8[us]"), tz="UTC")

    def concentration(local: np.ndarray) -> float:
        return float(np.square(np.bincount(local % DAY // max(step, HOUR // 4))).sum())

    scores = {
        zone: concentration(_microseconds(instants.tz_convert(zone).tz_localize(None)))
        for zone in ZONES
    }
    best = next(zone for zone in ZONES if scores[zone] == max(scores.values()))
    return best if scores[best] > 1.005 * concentration(wall[chosen]) else None


def find_written_zone(times: pd.DatetimeIndex, repeated: np.ndarray) -> str | None:
    """A zone whose clock changes explain every repeated time, and skip none of the times."""
    for zone in ZONES:
        unsure = times.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna()
        skipped = times.tz_localize(zone, ambiguous=repeated, nonexistent="NaT").isna()
        if unsure[repeated].all() and not skipped.any():
            return zone
    return None


def _localized(
    times: pd.DatetimeIndex, zone: tzinfo | str, is_dst: bool | np.ndarray = True
) -> pd.DatetimeIndex:
    is_dst = np.broadcast_to(is_dst, len(times)).copy()
    return times.tz_localize(zone, ambiguous=is_dst, nonexistent="shift_forward")


def _microseconds(times: np.ndarray | pd.Index) -> np.ndarray:
    return np.asarray(times).astype("M8[us]").astype(np.int64)


def _mode(values: np.ndarray) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])
