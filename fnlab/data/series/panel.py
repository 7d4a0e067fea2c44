"""Many series on their grids of steps, end to end, with NaN where a value is missing."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fnlab.data.cache import digest, fingerprint
from fnlab.data.series.clock import Clock, find_step
from fnlab.data.series.grids import Future, UnreachedError, to_grid
from fnlab.data.series.layout import Layout, are_closes, find
from fnlab.data.series.records import Records, data_files, read_records
from fnlab.data.series.sessions import ENOUGH
from fnlab.data.series.stored import restored, stored
from fnlab.data.series.timeline import Timeline, find_clock, order_records


@dataclass(frozen=True, kw_only=True)
class Panel:
    names: tuple[str, ...]
    starts: np.ndarray
    """Series `i` has the rows from `starts[i]` to `starts[i + 1]`."""
    values: np.ndarray
    """float64 `[rows, 1 + covariates]`: the target, past covariates, and known-future ones."""
    utc: np.ndarray
    wall: np.ndarray
    opens: np.ndarray
    """Whether a row is the first of a session."""
    listed: np.ndarray
    """Whether a file has the row, or stands for a 0 by leaving it out."""
    coming: np.ndarray
    """Whether a row lies after the data's end, and is there to be predicted."""
    moments: np.ndarray
    """The distinct times of the data's rows, in order."""
    targets: tuple[str, ...]
    clock: Clock
    layout: Layout
    tz: str | None
    digest: str
    ignored: tuple[str, ...] = ()
    """The columns that were not read."""
    skipped: tuple[str, ...] = ()
    """Each series that was left out for want of times to come, as its name and the reason."""

    def rows(self, series: int) -> slice:
        return slice(int(self.starts[series]), int(self.starts[series + 1]))

    def times(self, rows: Any) -> pd.Index:
        """As the data spells them."""
        return self.clock.write(self.utc[rows], self.tz)


def load_series(
    path: str | os.PathLike[str] | None = None,
    layout: Layout | None = None,
    clock: Clock | None = None,
) -> Panel:
    """A CSV or Parquet file, or a folder of them, as a cached and memory-mapped panel.

    With no path, the built-in data. `clock` is that of a run which the data must fit.
    """
    layout, source = layout or Layout(), None if path is None else Path(path)

    def build() -> dict[str, Any]:
        panel = to_panel(read_records(source, layout), clock)
        return vars(panel) | {"clock": asdict(panel.clock), "layout": asdict(panel.layout)}

    found = stored(
        fingerprint(data_files(source) if source else [], layout=layout, clock=clock), build
    )
    parts = {"clock": restored(Clock, found["clock"]), "layout": restored(Layout, found["layout"])}
    return restored(Panel, found | parts)


def to_panel(
    records: Records, clock: Clock | None = None, ahead: int = 0, future: Path | None = None
) -> Panel:
    """Each series on its grid, and then `ahead` more steps: those in `future`, or the usual ones.

    With a run's `clock`, data of another step is refused. A series for which `future` has no time
    within reach is left out.
    """
    line = order_records(records, clock or find_clock(records))
    if clock and len(gaps := line.gaps()) >= ENOUGH:
        own = Clock(dated=clock.dated, step=find_step(gaps, clock.dated))
        if own.step != clock.step:
            raise ValueError(f"the data has a row every {own}, and the run every {clock}")
    clock, count, tz = line.clock, len(records.targets), getattr(records.times, "tz", None)
    coming = Future(future, records, clock)
    wanted = _chosen(records, line)
    layout = records.layout
    if layout.missing not in ("mask", "zero"):
        raise ValueError(f"--missing is mask or zero, got {layout.missing}")
    if layout.prices is None:
        layout = replace(layout, prices=are_closes(records.targets))
    valued = np.isfinite(records.values[:, :count]).any(1)
    last = np.where(valued, line.utc, line.utc.min()).argmax()
    names, grids, skipped = [], [], []
    for group, rows in line.rows.items():
        filled = np.isfinite(records.values[rows, :count])
        rows = rows[: np.flatnonzero(filled.any(1)).max(initial=-1) + 1]
        for i, target in enumerate(records.targets):
            if (name := records.name(group, target)) in wanted and filled[:, i].any():
                own_rows = rows[filled[:, i].argmax() :]
                values = records.values[own_rows][:, [i, *range(count, records.values.shape[1])]]
                if (
                    layout.missing == "zero"
                    and line.utc[last] - line.utc[rows[-1]] > clock.step / 2
                ):
                    own_rows = np.append(own_rows, last)
                    values = np.pad(values, ((0, 1), (0, 0)), constant_values=np.nan)
                history = line.utc[own_rows], line.wall[own_rows], values
                try:
                    after = coming.after(name, group, history)
                    grids.append(to_grid(clock, tz, layout, history, after, ahead))
                    names.append(name)
                except UnreachedError as error:
                    skipped.append(f"{name}: {error}")
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
    if not names:
        raise ValueError(skipped[0] if skipped else "the data has no values")
    joined = {key: np.concatenate([grid[key] for grid in grids]) for key in grids[0]}
    made, on_wall = ~joined["listed"], joined.pop("on_wall")
    if clock.dated:
        joined["utc"][made & on_wall] = clock.from_wall(joined["wall"][made & on_wall], tz)
        instants = clock.write(joined["utc"][made & ~on_wall], tz or clock.written)
        joined["wall"][made & ~on_wall] = clock.read(instants)[1]
    if layout.missing == "zero":
        _fill_zeros(joined, layout)
    starts = np.cumsum([0, *(len(grid["utc"]) for grid in grids)])
    return Panel(
        names=tuple(names),
        starts=starts,
        moments=np.unique(joined["utc"][joined["listed"]]),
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


def _chosen(records: Records, line: Timeline) -> set[str]:
    """The names of the series that the layout's symbols pick, by their group or their own name."""
    groups = {records.name(g, target): g for g in line.rows for target in records.targets}
    known = [name for name in dict.fromkeys([*line.rows, *groups]) if name]
    try:
        picked = {find(symbol, known, "series") for symbol in records.layout.symbols}
    except ValueError as error:
        raise ValueError(f"{error}: choose with --symbols, which with no name keeps all") from None
    return {name for name, group in groups.items() if not picked or {name, group} & picked}
