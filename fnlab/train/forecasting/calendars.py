"""Public holidays and the closing days of exchanges, from the `holidays` library."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
lazy import holidays

from fnlab.data.series import Panel
from fnlab.data.series.clock import DAY

MAX_NAMES = 24  # The most frequent holidays get an effect of their own.
ROW_ARRAYS = ("values", "utc", "wall", "opens", "listed", "coming")


def holiday_table(panel: Panel, calendars: Sequence[str]) -> pd.DataFrame:
    """The `day`, counted from 1970, and the `name` of each holiday in the panel's years.

    A calendar is a country (`US`), a country and a region (`DE-BY`), or an exchange (`NYSE`).
    """
    if not panel.clock.dated:
        raise ValueError("--holidays needs dates, and this data has step numbers")
    first, last = pd.to_datetime([panel.wall.min(), panel.wall.max()], unit="us").year
    found = []
    for calendar in calendars:
        code, _, region = calendar.upper().partition("-")
        is_exchange = code in holidays.list_supported_financial()
        load = holidays.financial_holidays if is_exchange else holidays.country_holidays
        try:
            # Without a language, the names would follow the machine's locale.
            days = load(code, region or None, range(first - 1, last + 2), language="en_US")
        except NotImplementedError:
            raise ValueError(
                f"there are no holidays for {calendar}: give a country such as US, a region such "
                "as DE-BY, or an exchange such as NYSE"
            ) from None
        found += [(day, name) for day in sorted(days) for name in days.get_list(day)]
    numbers = np.array([day for day, _ in found], "M8[D]").astype(np.int64)
    return pd.DataFrame({"day": numbers, "name": [name for _, name in found]}).drop_duplicates()


def holiday_names(panel: Panel, calendars: Sequence[str]) -> tuple[str, ...]:
    counts = holiday_table(panel, calendars)["name"].value_counts()
    return tuple(sorted(counts.index[:MAX_NAMES]))


def holiday_covariates(panel: Panel, calendars: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Count the holidays in each row's step, `[rows, covariates]`.

    The first three columns count any holiday in the step, in the one before and in the one after.
    The others count each of `names`. A step within a day stands for its whole day.
    """
    table, clock = holiday_table(panel, calendars), panel.clock
    days, length = panel.wall // DAY, max(1, clock.step // DAY)

    def start(shift: int) -> np.ndarray:
        if not clock.months:
            return days + shift * length
        months = days.astype("M8[D]").astype("M8[M]") + np.timedelta64(shift * clock.months, "M")
        return months.astype("M8[D]").astype(np.int64)

    def count(holiday_days: pd.Series, shift: int) -> np.ndarray:
        ends = np.searchsorted(np.unique(holiday_days), [start(shift), start(shift + 1)])
        return (ends[1] - ends[0]).astype(np.float32)

    # A week may be dated by its last day, and its holidays then lie before that date.
    shifts = (0, -1) if length > 1 and not clock.months else (0,)
    columns = [count(table["day"], shift) for shift in (0, -1, 1)]
    columns += [count(table["day"][table["name"] == n], shift) for n in names for shift in shifts]
    return np.stack(columns, 1)


def without_closed_days(
    panel: Panel, calendars: Sequence[str], horizon: int, are_steps: bool
) -> Panel:
    """Keep `horizon` future steps, and predict no holiday for a series that closes on holidays.

    Args:
        panel: Series with more future steps than `horizon`.
        calendars: As for `holiday_table`.
        horizon: The number of future steps to keep.
        are_steps: Whether a closed day still counts towards the horizon.
    """
    days, holiday_days = panel.wall // DAY, holiday_table(panel, calendars)["day"].unique()
    on_holiday = np.isin(days, holiday_days)
    kept, listed = np.ones(len(days), bool), panel.listed.copy()
    for rows in map(panel.rows, range(len(panel.names))):
        seen = days[rows][np.isfinite(panel.values[rows, 0])]
        passed = holiday_days[(holiday_days >= seen[0]) & (holiday_days <= seen[-1])]
        closes = np.isin(passed, seen).mean() < 0.2 if len(passed) else not are_steps
        coming, closed = panel.coming[rows], on_holiday[rows] & closes
        counted = coming if are_steps else coming & ~closed
        kept[rows] = ~coming | (counted & (counted.cumsum() <= horizon))
        listed[rows] |= coming & ~closed
    arrays = {name: getattr(panel, name)[kept] for name in ROW_ARRAYS}
    arrays["listed"] = listed[kept]
    return replace(panel, starts=np.append(0, kept.cumsum())[panel.starts], **arrays)
