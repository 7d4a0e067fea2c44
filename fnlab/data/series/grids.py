"""One series on its grid of steps, with the steps to come."""

from pathlib import Path
from typing import Any

import numpy as np

from fnlab.data.series.clock import DAY, SLACK, Clock
from fnlab.data.series.layout import Layout
from fnlab.data.series.records import Records, read_records
from fnlab.data.series.sessions import ALWAYS, ENOUGH, MAX_GAP, Week, find_week
from fnlab.data.series.timeline import order_records

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # Times in UTC, on the wall's clock, and values.
MAX_HOLIDAYS = 3  # Open days in a row that the times to come may skip, where those are no steps.


class UnreachedError(ValueError):
    """The times to come hold none that a series' forecast reaches."""


class Future:
    """A file of times to come. Rows that name no series serve them all."""

    def __init__(self, path: Path | None, records: Records, clock: Clock) -> None:
        self.path, self.alone = path, len(set(records.groups)) == 1
        if path:
            found = read_records(path, records.layout, ahead=True)
            self.values, self.line = found.values, order_records(found, clock)

    def after(self, name: str, group: str, history: Rows) -> Rows:
        if not self.path:
            return history[0][:0], history[1][:0], history[2][:0]
        groups = self.line.rows
        shared = len(groups) == 1 and ("" in groups or (self.alone and not group))
        key = next(iter(groups)) if shared else name if name in groups else group
        rows = groups.get(key, np.zeros(0, int))
        rows = rows[self.line.utc[rows] > history[0][-1]]
        if not len(rows):
            raise UnreachedError(f"{self.path} has no time for it after the data's end")
        values = np.full((len(rows), history[2].shape[1]), np.nan)
        values[:, values.shape[1] - self.values.shape[1] :] = self.values[rows]
        return self.line.utc[rows], self.line.wall[rows], values


def to_grid(
    clock: Clock, tz: Any, layout: Layout, history: Rows, future: Rows, ahead: int
) -> dict[str, Any]:
    """A series' part of each array of a panel.

    A step that no row lists has its time on one clock only: the wall's where `on_wall`, else UTC.
    """
    utc, wall, values = (np.concatenate(pair) for pair in zip(history, future, strict=True))
    past, seen = len(history[0]), np.isfinite(values[:, 0])
    zeros = layout.missing == "zero"  # Its rows then show when a series sold, not when it was open.
    week = _week(clock, wall[seen], shared=zeros)
    # A daily series keeps a step for a holiday, so that a lag of a week stays on its weekday.
    holidays = not (week.open.all() or zeros) and (clock.step < DAY or bool(layout.prices))
    # Round the clock, an hour that comes twice is two steps. A day is a day however long it is.
    steady = clock.step < DAY and week.open.all() and _misfit(clock, utc) <= _misfit(clock, wall)
    times = utc if steady else wall
    ticks, phase = clock.ticks(times)
    astray = abs(times - clock.times(ticks, phase)) > SLACK * clock.step
    astray[1:] |= np.diff(ticks) < 1
    if astray.any():
        time = clock.write(utc[astray][:1], tz)[0]
        raise ValueError(f"{time} does not fit steps of {clock}: mend it, or resample the data")

    kept = seen | week.is_open(ticks) | (np.arange(len(ticks)) >= past)
    end, grid = ticks[past - 1], week.grid(ticks[kept], holidays)
    grid = np.concatenate([grid, week.after(int(grid[-1]), ahead)])
    grid = grid[: np.searchsorted(grid, end, "right") + ahead]
    kept &= ticks <= grid[-1]
    if len(ticks) > past and not kept[past]:
        time = clock.write(utc[past:][:1], tz)[0]
        raise UnreachedError(f"{time} is more than the horizon, {ahead:,} steps, after its end")
    asked = ticks[past - 1 : past + kept[past:].sum()]
    skipped = week.skipped_days(asked) if holidays else week.skipped(asked)
    if (far := np.flatnonzero(skipped > (MAX_HOLIDAYS if holidays else MAX_GAP))).size:
        time = clock.write(utc[past + far[:1]], tz)[0]
        raise (ValueError if far[0] else UnreachedError)(
            f"--future skips {skipped[far[0]]:,} {'open days' if holidays else 'steps'} before "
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
        "on_wall": np.full(len(grid), not steady),
    }


def _week(clock: Clock, wall: np.ndarray, shared: bool) -> Week:
    """The series' own pattern if it has the rows to show one, and else that of all series."""
    if not clock.per_day:
        return ALWAYS
    ticks = clock.ticks(wall)[0]
    few = len(ticks) < 5 * ENOUGH * max(1, clock.per_day // 24) or np.ptp(wall) < 7 * ENOUGH * DAY
    if few or shared:
        return Week.from_spans(clock.week, clock.per_day)
    return find_week(ticks, clock.per_day)


def _misfit(clock: Clock, times: np.ndarray) -> int:
    return int(
        np.count_nonzero(((np.diff(times) + clock.step // 8) % clock.step) > clock.step // 4)
    )
