"""Placing one series on a regular grid of steps, which extends over the steps to predict."""

from pathlib import Path

import numpy as np

from fnlab.data.series.clock import DAY, STEP_TOLERANCE, Clock, Zone
from fnlab.data.series.layout import Layout
from fnlab.data.series.records import Records, read_records
from fnlab.data.series.sessions import ALWAYS_OPEN, MAX_GAP, MIN_EVIDENCE, Week, find_week
from fnlab.data.series.timeline import order_records

type Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # Times in UTC, local times, and values.
MAX_HOLIDAYS = 3  # The most open days in a row that future times may skip as holidays.


class OutOfHorizonError(ValueError):
    """None of the future times lies within a series' horizon."""


class Future:
    """A file of future times and covariates. Rows that name no series apply to every series."""

    def __init__(self, path: Path | None, records: Records, clock: Clock) -> None:
        self.path, self.has_one_group = path, len(set(records.groups)) == 1
        if path:
            found = read_records(path, records.layout, ahead=True)
            self.values, self.timeline = found.values, order_records(found, clock)

    def after(self, name: str, group: str, history: Rows) -> Rows:
        """The future rows of one series that lie after the end of its `history`."""
        if not self.path:
            return history[0][:0], history[1][:0], history[2][:0]
        groups = self.timeline.rows
        shared = len(groups) == 1 and ("" in groups or (self.has_one_group and not group))
        key = next(iter(groups)) if shared else name if name in groups else group
        rows = groups.get(key, np.zeros(0, int))
        rows = rows[self.timeline.utc[rows] > history[0][-1]]
        if not len(rows):
            raise OutOfHorizonError(f"{self.path} has no time for it after the data's end")
        values = np.full((len(rows), history[2].shape[1]), np.nan)
        values[:, values.shape[1] - self.values.shape[1] :] = self.values[rows]
        return self.timeline.utc[rows], self.timeline.wall[rows], values


def to_grid(
    clock: Clock, tz: Zone, layout: Layout, history: Rows, future: Rows, ahead: int
) -> dict[str, np.ndarray]:
    """Build one series' part of each array of a `Panel`, with `ahead` steps after its end.

    A step that no row lists has a valid time on one clock only: local time where `on_wall` is true,
    and otherwise UTC. The caller converts it to the other.
    """
    utc, wall, values = (np.concatenate(pair) for pair in zip(history, future, strict=True))
    past, seen = len(history[0]), np.isfinite(values[:, 0])
    fills_zeros = layout.missing == "zero"
    # If zeros are left out, a series' rows show when it sold something, not when it was open.
    week = _week(clock, wall[seen], shared=fills_zeros)
    # A daily series keeps a step for a holiday, so that a lag of a week stays on its weekday.
    skips_holidays = not (week.open.all() or fills_zeros) and (
        clock.step < DAY or bool(layout.prices)
    )
    # Data that never closes steps in UTC, so a repeated hour is two steps. Days use local time.
    steps_in_utc = (
        clock.step < DAY
        and week.open.all()
        and _count_irregular_gaps(clock, utc) <= _count_irregular_gaps(clock, wall)
    )
    times = utc if steps_in_utc else wall
    ticks, phase = clock.ticks(times)
    off_grid = abs(times - clock.times(ticks, phase)) > STEP_TOLERANCE * clock.step
    off_grid[1:] |= np.diff(ticks) < 1
    if off_grid.any():
        time = clock.write(utc[off_grid][:1], tz)[0]
        raise ValueError(f"{time} does not fit steps of {clock}: correct it, or resample the data")

    kept = seen | week.is_open(ticks) | (np.arange(len(ticks)) >= past)
    end, grid = ticks[past - 1], week.grid(ticks[kept], skips_holidays)
    grid = np.concatenate([grid, week.after(int(grid[-1]), ahead)])
    grid = grid[: np.searchsorted(grid, end, "right") + ahead]
    kept &= ticks <= grid[-1]
    if len(ticks) > past and not kept[past]:
        time = clock.write(utc[past:][:1], tz)[0]
        raise OutOfHorizonError(f"{time} is more than the horizon, {ahead:,} steps, after its end")
    asked = ticks[past - 1 : past + kept[past:].sum()]
    skipped = week.skipped_days(asked) if skips_holidays else week.skipped(asked)
    if (far := np.flatnonzero(skipped > (MAX_HOLIDAYS if skips_holidays else MAX_GAP))).size:
        time = clock.write(utc[past + far[:1]], tz)[0]
        error = ValueError if far[0] else OutOfHorizonError
        unit = "open days" if skips_holidays else "steps"
        raise error(
            f"--future skips {skipped[far[0]]:,} {unit} before "
            f"{time}, too many for a holiday: list the times between"
        )
    at = np.searchsorted(grid, ticks[kept])
    arrays = {
        "utc": clock.times(grid, phase),
        "wall": clock.times(grid, phase),
        "values": np.full((len(grid), values.shape[1]), np.nan),
        "listed": np.zeros(len(grid), bool),
    }
    for array, rows in zip(arrays.values(), (utc, wall, values, kept), strict=True):
        array[at] = rows[kept]
    day = week.day(grid)
    opens = (np.diff(day, prepend=day[0] - 1) > 0) & week.has_sessions
    return arrays | {
        "opens": opens,
        "coming": grid > end,
        "on_wall": np.full(len(grid), not steps_in_utc),
    }


def _week(clock: Clock, wall: np.ndarray, shared: bool) -> Week:
    """The series' own pattern if it has the rows to show one, and else that of all series."""
    if not clock.per_day:
        return ALWAYS_OPEN
    ticks = clock.ticks(wall)[0]
    few = (
        len(ticks) < 5 * MIN_EVIDENCE * max(1, clock.per_day // 24)
        or np.ptp(wall) < 7 * MIN_EVIDENCE * DAY
    )
    if few or shared:
        return Week.from_spans(clock.week, clock.per_day)
    return find_week(ticks, clock.per_day)


def _count_irregular_gaps(clock: Clock, times: np.ndarray) -> int:
    return int(
        np.count_nonzero(((np.diff(times) + clock.step // 8) % clock.step) > clock.step // 4)
    )
