"""A panel: many series on regular steps, stored end to end, with NaN where a value is missing."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fnlab.data.cache import digest
from fnlab.data.series.clock import Clock, find_step
from fnlab.data.series.grids import Future, OutOfHorizonError, to_grid
from fnlab.data.series.layout import Layout, are_closes
from fnlab.data.series.names import find
from fnlab.data.series.records import Records, data_files, read_records
from fnlab.data.series.sessions import MIN_EVIDENCE
from fnlab.data.series.stored import restored, stored
from fnlab.data.series.timeline import Timeline, find_clock, order_records


@dataclass(frozen=True, kw_only=True)
class Panel:
    """Many series on regular steps, stored end to end. Each row is one step of one series.

    Attributes:
        names: The name of each series.
        starts: Series `i` has the rows from `starts[i]` up to `starts[i + 1]`.
        values: float64 `[rows, 1 + covariates]`: the target, the past covariates and the future
            covariates. A missing value is NaN.
        utc: Each row's time, in microseconds since 1970 or as a step number.
        wall: Each row's local time, in the same unit.
        opens: Whether each row is the first of a session.
        listed: Whether the file has each row, or implies a 0 by leaving it out.
        coming: Whether each row lies after the end of the data, and is to be predicted.
        moments: The distinct times of the listed rows, in order.
        targets: The columns that the series come from.
        clock: The step and the time zone.
        layout: The layout that was given, with what was inferred filled in.
        tz: The zone of the file's times, or None if they have no offset.
        digest: A hash of the content.
        ignored: The columns that were not read.
        skipped: The name and the reason for each series that has no future time to predict.
    """

    names: tuple[str, ...]
    starts: np.ndarray
    values: np.ndarray
    utc: np.ndarray
    wall: np.ndarray
    opens: np.ndarray
    listed: np.ndarray
    coming: np.ndarray
    moments: np.ndarray
    targets: tuple[str, ...]
    clock: Clock
    layout: Layout
    tz: str | None
    digest: str
    ignored: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()

    def rows(self, series: int) -> slice:
        """The rows of the series with this index."""
        return slice(int(self.starts[series]), int(self.starts[series + 1]))

    def times(self, rows: slice | np.ndarray) -> pd.Index:
        """The times of some rows, as the data writes them."""
        return self.clock.write(self.utc[rows], self.tz)


def load_series(
    path: str | os.PathLike[str] | None = None,
    layout: Layout | None = None,
    clock: Clock | None = None,
) -> Panel:
    """Read time series and align them to regular steps, or load the result from the cache.

    Args:
        path: A CSV or Parquet file, or a folder with one for each series. None gives the built-in
            data.
        layout: Which columns to read. By default they are inferred.
        clock: The clock of an earlier run, which the data must then fit.

    Returns:
        The series, with their arrays memory-mapped.

    Raises:
        ValueError: If the table is malformed or ambiguous. The message names the line or the time,
            and any option that settles it.

    Example:
        >>> panel = load_series()
        >>> panel.names[:2], str(panel.clock)
        (('airport', 'bakery'), '1 hour')
    """
    layout, source = layout or Layout(), None if path is None else Path(path)

    def build() -> dict[str, Any]:
        panel = to_panel(read_records(source, layout), clock)
        return vars(panel) | {"clock": asdict(panel.clock), "layout": asdict(panel.layout)}

    found = stored(repr((layout, clock)), build, data_files(source) if source else [])
    parts = {"clock": restored(Clock, found["clock"]), "layout": restored(Layout, found["layout"])}
    return restored(Panel, found | parts)


def to_panel(
    records: Records, clock: Clock | None = None, ahead: int = 0, future: Path | None = None
) -> Panel:
    """Align records to regular steps, and optionally add future steps to predict.

    Args:
        records: The result of `read_records`.
        clock: The clock of an earlier run. By default it is inferred.
        ahead: The number of steps to add after the end of each series.
        future: A table of future times and covariates. Without it, the calendar is continued. A
            series for which it has no time within `ahead` steps is left out.

    Returns:
        The series, in memory.

    Raises:
        ValueError: If the times do not fit regular steps, or those of `clock`.

    Example:
        >>> panel = to_panel(read_records(None, Layout(targets=("depot",))), ahead=3)
        >>> int(panel.coming.sum())
        3
    """
    timeline = order_records(records, clock or find_clock(records))
    if clock and len(gaps := timeline.gaps()) >= MIN_EVIDENCE:
        own = Clock(dated=clock.dated, step=find_step(gaps, clock.dated))
        if own.step != clock.step:
            raise ValueError(f"the data has a row every {own}, and the run every {clock}")
    clock, count, tz = timeline.clock, len(records.targets), getattr(records.times, "tz", None)
    coming = Future(future, records, clock)
    wanted = _selected_names(records, timeline)
    layout = records.layout
    if layout.missing not in ("mask", "zero"):
        raise ValueError(f"--missing is mask or zero, got {layout.missing}")
    if layout.prices is None:
        layout = replace(layout, prices=are_closes(records.targets))
    has_value = np.isfinite(records.values[:, :count]).any(1)
    last = np.where(has_value, timeline.utc, timeline.utc.min()).argmax()
    names, grids, skipped = [], [], []
    for group, rows in timeline.rows.items():
        filled = np.isfinite(records.values[rows, :count])
        rows = rows[: np.flatnonzero(filled.any(1)).max(initial=-1) + 1]
        for i, target in enumerate(records.targets):
            if (name := records.name(group, target)) in wanted and filled[:, i].any():
                own_rows = rows[filled[:, i].argmax() :]
                values = records.values[own_rows][:, [i, *range(count, records.values.shape[1])]]
                if (
                    layout.missing == "zero"
                    and timeline.utc[last] - timeline.utc[rows[-1]] > clock.step / 2
                ):
                    own_rows = np.append(own_rows, last)
                    values = np.pad(values, ((0, 1), (0, 0)), constant_values=np.nan)
                history = timeline.utc[own_rows], timeline.wall[own_rows], values
                try:
                    after = coming.after(name, group, history)
                    grids.append(to_grid(clock, tz, layout, history, after, ahead))
                    names.append(name)
                except OutOfHorizonError as error:
                    skipped.append(f"{name}: {error}")
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
    if not names:
        raise ValueError(skipped[0] if skipped else "the data has no values")
    joined = {key: np.concatenate([grid[key] for grid in grids]) for key in grids[0]}
    unlisted, on_wall = ~joined["listed"], joined.pop("on_wall")
    if clock.dated:
        joined["utc"][unlisted & on_wall] = clock.from_wall(joined["wall"][unlisted & on_wall], tz)
        instants = clock.write(joined["utc"][unlisted & ~on_wall], tz or clock.written)
        joined["wall"][unlisted & ~on_wall] = clock.read(instants)[1]
    if layout.missing == "zero":
        _fill_zeros(joined, layout)
    starts = np.cumsum([0, *(len(grid["utc"]) for grid in grids)])
    return Panel(
        names=tuple(names),
        starts=starts,
        moments=np.sort(pd.unique(joined["utc"][joined["listed"]])),
        targets=records.targets,
        clock=clock,
        layout=layout,
        ignored=records.ignored,
        skipped=tuple(skipped),
        tz=str(tz) if tz else None,
        digest=digest(*names, starts, *joined.values()),
        **joined,
    )


def _fill_zeros(arrays: dict[str, np.ndarray], layout: Layout) -> None:
    values = arrays["values"]
    empty = np.isnan(values[:, 0]) & ~arrays["coming"]
    # A known covariate that is missing just where the target is 0 would give the target away.
    if np.isnan(values[empty, 1 + len(layout.past_covariates) :]).any():
        names = ", ".join(layout.future_covariates)
        raise ValueError(f"--missing zero leaves steps with no {names}: add their rows to the data")
    values[empty, 0] = 0
    arrays["listed"] |= empty


def _selected_names(records: Records, timeline: Timeline) -> set[str]:
    """The names of the series that the layout's symbols pick, by their group or their own name."""
    groups = {records.name(g, target): g for g in timeline.rows for target in records.targets}
    known = [name for name in dict.fromkeys([*timeline.rows, *groups]) if name]
    try:
        picked = {find(symbol, known, "series") for symbol in records.layout.symbols}
    except ValueError as error:
        raise ValueError(f"{error}: choose with --symbols, which with no name keeps all") from None
    return {name for name, group in groups.items() if not picked or {name, group} & picked}
