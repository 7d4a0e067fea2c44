"""Sorting each group's records by time, and inferring the clock that they follow."""

from dataclasses import dataclass, replace
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from fnlab.data.series.clock import DAY, Clock, find_session_zone, find_step, find_written_zone
from fnlab.data.series.records import Records
from fnlab.data.series.sessions import find_week


@dataclass(frozen=True)
class Timeline:
    """The times of a set of records in UTC and in local time, and their order in each group."""

    clock: Clock
    utc: np.ndarray
    wall: np.ndarray
    rows: dict[str, np.ndarray]
    """Each group's rows of the records, earliest first."""

    def gaps(self) -> np.ndarray:
        return np.concatenate([np.diff(self.utc[rows]) for rows in self.rows.values()])


def order_records(records: Records, clock: Clock) -> Timeline:
    """Sort by time, and refuse a time that comes twice, unless a clock change explains it."""
    times, codes = records.times, pd.factorize(records.groups, sort=True)
    pairs = pd.MultiIndex.from_arrays([codes[0], times])
    is_dst = ~pairs.duplicated("last" if times[0] > times[-1] else "first")
    local = isinstance(times, pd.DatetimeIndex) and times.tz is None
    if local and not is_dst.all() and clock.written == "UTC" and clock.zone is None:
        zone = find_written_zone(pd.DatetimeIndex(times), ~is_dst)
        clock = replace(clock, written=zone or "UTC")
    utc, wall = clock.read(times, is_dst)
    order = np.lexsort((utc, codes[0]))
    parts = np.split(order, np.flatnonzero(np.diff(codes[0][order])) + 1)
    for group, rows in zip(codes[1], parts, strict=True):
        # Only the file's order tells which of a repeated hour's rows came first.
        shuffled = not is_dst[rows].all() and len(set(np.sign(np.diff(rows)))) > 1
        twice = ~is_dst[rows[1:]] if shuffled else np.diff(utc[rows]) == 0
        if twice.any():
            where = f" in {group}" if group else ""
            raise ValueError(
                f"the time {times[rows[1:][twice][0]]} comes twice{where}: remove one, or give "
                "--series_columns if they are of two series, or --timezone if the clocks went "
                "back. If a time has several columns, give --time_column and --time_format"
            )
    return Timeline(clock, utc, wall, dict(zip(codes[1], parts, strict=True)))


def find_clock(records: Records) -> Clock:
    """The step, the zone and the weekly pattern of a data set."""
    zone, tz = records.layout.timezone, getattr(records.times, "tz", None)
    if zone and zone not in available_timezones():
        raise ValueError(f"there is no time zone {zone}: give one such as America/New_York")
    dated, zone = isinstance(records.times, pd.DatetimeIndex), zone or (str(tz) if tz else None)
    timeline = order_records(records, Clock(dated=dated, zone=zone, written=zone or "UTC"))
    if not len(gaps := timeline.gaps()):
        raise ValueError("no series has more than one row")
    clock, wall = replace(timeline.clock, step=find_step(gaps, dated)), timeline.wall
    if not clock.per_day:
        return clock
    seen = np.isfinite(records.values[:, : len(records.targets)]).any(1)
    seen |= not seen.any()
    week = find_week(clock.ticks(wall[seen])[0], clock.per_day)
    if clock.step < DAY and week.has_sessions and not records.layout.timezone:
        clock = replace(clock, zone=find_session_zone(timeline.utc, wall, clock.step) or clock.zone)
        week = find_week(clock.ticks(clock.read(records.times)[1][seen])[0], clock.per_day)
    return replace(clock, week=week.spans())
