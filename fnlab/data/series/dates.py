"""Rewriting ambiguous dates, such as 01/02/24, so that a parser need not guess."""

import numpy as np
import pandas as pd

from fnlab.data.series.names import MONTH, plain, refuse_any

THREE_PARTS = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(\D.*|)$"
MONTH_YEAR = r"^(\d\d?)[-/.]((?:1[7-9]|2[01])\d\d)$"
YEAR_WEEK = r"^((?:1[7-9]|2[01])\d\d)(?:[-/ ]?[wW]|[-/]|(?=\d\d$))([0-4]?\d|5[0-3])$"
DAY_AND_MONTH = rf"(?:[a-z]+,? )?(?:\d\d?[-./ ]*{MONTH}|{MONTH}[-/ ]*\d\d?(?=[-,/ ]))"
SHORT_YEAR = rf"(?i)^({DAY_AND_MONTH})[-,/ ]*(\d\d)([ ,].*|)$"
NAMED_MONTH = rf"(?i)^({MONTH})[-/ ']*(\d\d)$"
LAST_YEAR = 2049  # The latest year that two digits can stand for.


def spell_out(text: pd.Series, order: str | None) -> tuple[pd.Series, str | None]:
    """Rewrite distinct dates with full years, and return the order of day, month and year too.

    That order is the one that the cells show, or else the given `order`.
    """
    if text.str.match(MONTH_YEAR).all():
        text = text.str.replace(MONTH_YEAR, r"\2-\1", regex=True)
    if text.str.match(YEAR_WEEK).all():
        return _weeks(text), order
    if text.str.match(NAMED_MONTH).all():
        return _named_months(text), order
    if (short := text.str.match(SHORT_YEAR)).any():
        date, year, rest = _parts(text[short], SHORT_YEAR)
        date = date.str.replace(r"[-./]", " ", regex=True)
        text = text.mask(short, date + " " + four_digit_years(year) + rest)
    if (chosen := text.str.match(THREE_PARTS)).any():
        rewritten, order = _three_parts(text[chosen], order)
        text = text.mask(chosen, rewritten)
    return text, order


def _weeks(text: pd.Series) -> pd.Series:
    """ISO weeks as their Mondays. 202002 is a month, unless its column shows otherwise."""
    year, number = _parts(text, YEAR_WEEK)
    past_december = number.astype(int) > 12
    named = any(word in plain(str(text.name)) for word in ("week", "wk", "woche"))
    if not (named or past_december.mean() > 0.25 or text.str.contains("[wW]").any()):
        return (year + "-" + number.str.zfill(2)).mask(past_december, "")
    weeks = year + " " + number.str.zfill(2)
    mondays = pd.to_datetime(weeks + " 1", format="%G %V %u", errors="coerce")
    wrong = mondays.dt.strftime("%G %V").fillna("") != weeks
    refuse_any(text, wrong, "is not an ISO week: give its date instead")
    return mondays.dt.strftime("%Y-%m-%d").astype("string")


def _named_months(text: pd.Series) -> pd.Series:
    """Jan-10 is in 2010, unless the rows then lie years apart, as days with no year would."""
    month, year = _parts(text, NAMED_MONTH)
    spelled = month.str[:3] + " " + four_digit_years(year)
    gaps = pd.to_datetime(spelled, format="%b %Y").diff().abs().dt.days
    if gaps.median() > 200 and (are_days := year.astype(int).between(1, 31)).all():
        advice = "give --time_format %b-%y if it is a year"
        refuse_any(text, are_days, f"may end in a day or a year: {advice}")
    return spelled


def _three_parts(text: pd.Series, order: str | None) -> tuple[pd.Series, str]:
    """Dates such as 31/01/2024 or 24-01-31, in ISO 8601."""
    *parts, rest = _parts(text, THREE_PARTS)
    first, second, third = parts
    short = (first.str.len() == 2).all() and (third.str.len() == 2).all()
    days_first, days_second = ((part.astype(int) > 12).sum() for part in (first, second))
    if short and (order == "ymd" or (order is None and _year_leads(text, parts))):
        order = "ymd"
    elif days_first or days_second:
        order = "dmy" if days_first >= days_second else "mdy"
    elif order in (None, "ymd") and text.str.match(r"\d+\.").all():
        order = "dmy"  # No country writes the month first with dots.
    elif order is None or order == "ymd":
        line = int((first != second).idxmax())  # type: ignore[call-overload]
        raise ValueError(
            f"line {line}: {text.loc[line]!r} may have the day or the month first: "
            "give --date_order dmy or --date_order mdy"
        )
    date = _iso(parts, order)
    # A month of 13 must fail, where the slow parser would swap it with the day.
    return (date + rest.str.lstrip(",")).where(date.str[5:7] <= "12", ""), order


def _year_leads(text: pd.Series, parts: list[pd.Series]) -> bool:
    """Whether 23-01-31 is in 2023: that reading must sort the rows, and leave smaller gaps."""
    year_first, *others = (
        pd.to_datetime(_iso(parts, order).drop_duplicates(), format="%Y-%m-%d", errors="coerce")
        for order in ("ymd", "dmy", "mdy")
    )
    if year_first.isna().mean() > 0.01:
        return False
    others = [dates.dropna() for dates in others if dates.notna().mean() > 0.9]
    if not others:
        return True
    year_first = year_first.dropna()
    year_first_sorted, others_sorted = _in_order(year_first), any(map(_in_order, others))
    gap_ratio = _widest_gap(year_first) / min(map(_widest_gap, others))
    if year_first_sorted and not others_sorted and gap_ratio < 2 / 3:
        return True
    if not year_first_sorted and (others_sorted or gap_ratio > 3 / 2):
        return False
    raise ValueError(
        f"line {text.index[0]}: {text.iloc[0]!r} may have the year first or last: "
        "give --date_order ymd, dmy or mdy"
    )


def _in_order(dates: pd.Series) -> bool:
    return dates.is_monotonic_increasing or dates.is_monotonic_decreasing


def _widest_gap(dates: pd.Series) -> float:
    """The widest gap between the dates, as a multiple of the median gap."""
    gaps = dates.sort_values().diff().dt.days
    return float(gaps.max() / gaps.median())


def _iso(parts: list[pd.Series], order: str) -> pd.Series:
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    return four_digit_years(year) + "-" + month.str.zfill(2) + "-" + day.str.zfill(2)


def four_digit_years(years: pd.Series) -> pd.Series:
    """Give two-digit years the centuries that keep them closest together."""
    numbers = years.astype(int)
    seen = np.unique(numbers % 100)
    last = seen[np.diff(seen, append=seen[0] + 100).argmax()]
    last = LAST_YEAR - (LAST_YEAR - last) % 100
    return numbers.where(numbers >= 100, last - (last - numbers) % 100).astype("string")


def _parts(text: pd.Series, pattern: str) -> list[pd.Series]:
    return [part for _, part in text.str.extract(pattern).items()]
