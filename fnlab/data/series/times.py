"""Cells as times: dates in any common spelling, counts since an epoch, or plain step numbers."""

import re
import warnings
import zoneinfo
from datetime import timedelta, timezone, tzinfo
from typing import Any

import pandas as pd

from fnlab.data.series.dates import MONTH_YEAR, YEAR_WEEK, spell_out
from fnlab.data.series.names import MONTH, plain, refuse_any

# These zones are tried first. Together they cover the common rules for daylight saving time.
ZONES = (
    "America/New_York", "Europe/Berlin", "Europe/London", "Europe/Athens", "Australia/Sydney",
    "America/Chicago", "America/Denver", "America/Los_Angeles", "Pacific/Auckland",
)  # fmt: skip
TIME = r"\d:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?"
OFFSET = rf"{TIME} ?(?:Z|[-+]\d\d(?::?\d\d)?)$"
ZONED = (
    rf"(?i)^(?P<date>.*?)[T ]?(?P<time>\d?{TIME}) ?\(?"
    r"(?:(?:UTC|GMT)? ?(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?\)? ?)?"
    r"(?:\(?(?![ap]m\b)(?P<name>[a-z]{2,5})\)?|\(.*\))?(?P<year> ?\b\d{4})?$"
)
ABBREVIATIONS = {
    name: offset
    for offset, names in {
        "-10:00": "HST",
        "-09:00": "AKST",
        "-08:00": "PST AKDT",
        "-07:00": "MST PDT",
        "-06:00": "MDT",
        "-05:00": "EST CDT",
        "-04:00": "EDT",
        "+00:00": "UTC GMT WET",
        "+01:00": "CET MEZ BST WEST",
        "+02:00": "CEST MESZ EET SAST",
        "+03:00": "EEST MSK",
        "+08:00": "HKT SGT AWST",
        "+09:00": "JST KST",
        "+09:30": "ACST",
        "+10:00": "AEST",
        "+10:30": "ACDT",
        "+11:00": "AEDT",
        "+12:00": "NZST",
        "+13:00": "NZDT",
    }.items()
    for name in names.split()
}
PLAIN_ISO = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:[\d:.]+Z?)?"
DAY_END = r"[ T]24:00(?::00)?(?![:.\d])"
HAS_YEAR = rf"(?i)\d{{4}}|\d\d?[-. ]*{MONTH}[-, ]*\d\d"
EPOCHS: dict[Any, float] = {"ns": 1e17, "us": 1e14, "ms": 1e11, "s": 1e8}


def read_times(
    cells: pd.Series, order: str | None, spelling: str | None = None
) -> tuple[pd.Series, str | None]:
    """Parse cells as datetimes or step numbers. Also return the order of day, month and year.

    That order is the one that the cells show, or else the given `order`. Times with offsets are
    returned in a zone that has those offsets. `spelling` is a format for `strptime`.
    """
    blank = cells.isna() | (cells == "" if cells.dtype.kind == "O" else False)
    if blank.any():
        raise ValueError(f"line {blank.idxmax()} has no time under {cells.name}")
    if cells.dtype.kind == "M":
        return cells.dt.as_unit("us"), order
    distinct = cells.drop_duplicates()
    text = distinct.astype("string")
    counts = cells.dtype.kind != "O" or text.str.fullmatch(r"-?\d+(?:\.\d+)?").all()
    if spelling:
        text = _in_iso(text, spelling)
    elif counts and not (text.str.match(MONTH_YEAR).all() or text.str.match(YEAR_WEEK).all()):
        return _from_numbers(pd.to_numeric(cells)), order
    zoned = text.str.endswith("Z")
    if not text.str.fullmatch(PLAIN_ISO).all():
        text, order = spell_out(_iso_offsets(text), order)
        zoned = text.str.contains(OFFSET)
        # The slow parser would shift by what only looks like an offset, as in 09:00 - 10:00.
        false_offset = text.str.contains(rf"{TIME} *[A-Za-z]* *[-+] *\d") & ~zoned
        false_offset |= text.str.contains(rf"{TIME} ?-(?:1[3-9]|2\d):00$")
        text = text.where(text.str.contains(HAS_YEAR) & ~false_offset)
    times = _parsed(text)
    advice = "give its spelling with --time_format, as in '%YM%m' for 2024M01 or 'Q%q %Y'"
    refuse_any(distinct, times.isna(), f"is not a date such as 2024-01-31: correct it, or {advice}")
    if zoned.all():
        local = _parsed(text.str.replace(r" ?(?:Z|[-+]\d\d(?::?\d\d)?)$", "", regex=True))
        times = times.dt.tz_convert(_zone_of(times, local - times))
    elif zoned.any():
        line = (zoned != zoned.iloc[0]).idxmax()
        raise ValueError(f"line {line}: some times have an offset from UTC and some have none")
    else:
        times = times.dt.tz_localize(None)
    return times.iloc[pd.factorize(cells)[0]].set_axis(cells.index), order


def _in_iso(text: pd.Series, spelling: str) -> pd.Series:
    """Rewrite times of a given spelling in ISO 8601. Text around the spelling is passed over."""
    pattern, cells = spelling.replace("%q", "%m"), text
    if re.search("%[VUW]", pattern) and not re.search("%[aAuw]", pattern):
        pattern, cells = f"%u {pattern}", "1 " + text  # A week is dated by its Monday.
    pattern = pattern.replace("%Y", "%G") if "%V" in pattern else pattern
    times = pd.to_datetime(cells, format=pattern, exact=False, utc=True, errors="coerce")
    if "%q" in spelling:
        months = (times.dt.year * 100 + 3 * times.dt.month - 2).astype("Int64").astype("string")
        times = pd.to_datetime(months, format="%Y%m", utc=True, errors="coerce")
    if times.isna().all() and text.str.fullmatch(PLAIN_ISO).all():
        return text  # A later file of a run may have plain dates.
    refuse_any(text, times.isna(), f"does not fit --time_format {spelling!r}")
    return (times if "%z" in spelling.lower() else times.dt.tz_localize(None)).astype("string")


def _parsed(text: pd.Series) -> pd.Series:
    """In UTC, and NaT where unreadable. Only what is not ISO 8601 takes the slow parser."""
    if (late := text.str.contains(DAY_END, na=False)).any():
        midnights = _parsed(text.str.replace(DAY_END, " 00:00", regex=True))
        return midnights.mask(late, midnights + timedelta(days=1))
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    if (rest := times.isna()).any():
        with warnings.catch_warnings(action="ignore"):
            others = pd.to_datetime(text[rest], format="mixed", utc=True, errors="coerce")
        times = times.fillna(others.dt.as_unit("us"))
    return times


def _iso_offsets(text: pd.Series) -> pd.Series:
    """Rewrite 09:30 CET and 09:30 GMT+1 as 09:30 +01:00. An offset takes precedence over a name.

    The slow parser would take GMT+1 for an hour behind, as POSIX does.
    """
    if text.str.contains(rf"{TIME}.*(?:[A-Za-z]{{2}}|[-+]\d(?::\d\d)?$)").any():
        parts = text.str.extract(ZONED).fillna({"minutes": "00", "year": ""})
        names = parts["name"].str.upper()
        # CST is also China's time, which has no CDT.
        known = ABBREVIATIONS | ({"CST": "-06:00"} if names.eq("CDT").any() else {})
        offsets = parts["sign"] + parts["hours"].str.zfill(2) + ":" + parts["minutes"]
        offsets = offsets.fillna(names.map(known).astype("string"))
        advice = "write an offset such as +05:30 in its place, or remove it and give --timezone"
        refuse_any(names, names.notna() & offsets.isna(), f"does not name one time zone: {advice}")
        date = (parts["date"] + " " + parts["year"].str.strip()).str.strip()
        text = (date + " " + parts["time"] + " " + offsets).fillna(text)
    return text.str.replace(r" ?(?:UTC|GMT)$", "Z", regex=True)


def _from_numbers(numbers: pd.Series) -> pd.Series:
    """Read numbers as dates like 20240131, epoch times, spreadsheet days, or else as steps."""
    name, whole = plain(str(numbers.name)), bool((numbers % 1 == 0).all())
    spelled = {"%Y%m%d%H%M%S": 1e10, "%Y%m%d%H%M": 1e8, "%Y%m%d": 1e4, "%Y": 1}
    are_years = "y" in name or name in ("timeperiod", "jahr")
    for spelling, unit in spelled.items():
        if whole and numbers.between(1700 * unit, 2200 * unit).all() and (unit > 1 or are_years):
            text = numbers.astype("int64").astype("string")
            times = pd.to_datetime(text, format=spelling, errors="coerce")
            if times.notna().all():
                return times.dt.as_unit("us")
    for epoch, least in EPOCHS.items():
        if numbers.median() >= least:
            return pd.to_datetime(numbers, unit=epoch, utc=True).dt.as_unit("us")
    if "date" in name and numbers.between(10_000, 80_000).all():  # A spreadsheet's count of days.
        days = pd.to_datetime(numbers, unit="D", origin="1899-12-30")
        return days.dt.round("s").dt.as_unit("us")
    refuse_any(numbers, numbers % 1 != 0, "is neither a date nor a whole step")
    return numbers.astype("int64")


def _zone_of(times: pd.Series, offsets: pd.Series) -> tzinfo:
    """A zone that has these offsets at these times, or UTC if there is none."""
    if offsets.nunique() == 1:
        return timezone(timedelta(seconds=offsets.iloc[0].total_seconds()))
    ordered = offsets.set_axis(pd.DatetimeIndex(times)).sort_index()
    changes = ordered[(ordered != ordered.shift(1)) | (ordered != ordered.shift(-1))].iloc[:200]
    instants = pd.DatetimeIndex(changes.index)
    local: pd.Index = instants.tz_localize(None) + changes.to_numpy()
    for name in (*ZONES, *sorted(zoneinfo.available_timezones())):
        if instants.tz_convert(name).tz_localize(None).equals(local):
            return zoneinfo.ZoneInfo(name)
    return timezone(timedelta(0))
