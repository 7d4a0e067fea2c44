"""What the name of a column, or the look of its cells, says about it."""

import re
from collections.abc import Iterable

import pandas as pd

TIME_NAMES = {
    "date", "time", "datetime", "timestamp", "ds", "dt", "ts", "t", "period", "step", "epoch",
    "day", "week", "month", "quarter", "year", "datum", "zeit", "fecha", "opentime", "index",
    "monat", "woche", "yearweek", "yearmonth", "timeperiod", "jahr",
}  # fmt: skip
# The parts of a time, each with its largest value and its other names.
PARTS = {
    "year": (2200, "yr yyyy fiscalyear jahr año ano année"),
    "quarter": (4, "qtr quartal trimestre"),
    "month": (12, "mo mnth monat mes mês mois"),
    "week": (53, "wk weekofyear woche"),
    "day": (31, "dy dayofmonth tag dia jour"),
    "dayofyear": (366, "doy"),
    "weekday": (7, "dayofweek dow"),
    "season": (4, ""),
    "hour": (24, "hr hourofday hourending stunde heure hora"),
    "minute": (59, ""),
}
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]*\.?"
DATE = re.compile(
    rf"\d{{4}}[-/]\d|\d{{1,4}}[-/.]\d\d?[-/.]\d\d?(?:\d\d)?(?!\d)|\d\d?/\d{{4}}|\d{{4}}[- ]?q[1-4]"
    r"|\d{4}[- ]?w\d"
    rf"|(?:[a-z]+,? )?(?:\d{{1,4}}[-. ]*{MONTH}|{MONTH}[-/ ]*\d)|\d{{8}}[t ]\d\d",
    re.IGNORECASE,
)
YEAR = r"(?:1[89]|20)\d\d"
PERIOD = re.compile(rf"(?:\d\d?[-.])?{YEAR}(?:\d\d){{0,2}}$")  # 2024, 202401 or 01.2024.
YEAR_IN_TEXT = re.compile(rf"[A-Za-z](?:.*\D)?{YEAR}(?:\D|$)|{YEAR}\W*[A-Za-z]")  # FY2024, 2024M01.
NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:e[-+]?\d+)?$", re.IGNORECASE)


def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).casefold()


def part_of(cells: pd.Series) -> str | None:
    """The part of a time that a column is named for. A `period` of M01 or Q1 says so itself."""
    name = plain(str(cells.name))
    if name == "period":
        return {"M": "month", "Q": "quarter", "W": "week"}.get(str(cells.iloc[0])[:1])
    if name == "date" and mostly_matches(cells, r"\d\d?$"):
        return "day"
    return next((part for part in PARTS if name in (part, *PARTS[part][1].split())), None)


def find(wanted: str, names: Iterable[str], kind: str = "column") -> str:
    """The name as written, or else the only one that differs in case or punctuation alone."""
    names = list(names)
    alike = [wanted] if wanted in names else [n for n in names if plain(n) == plain(wanted)]
    if len(alike) != 1:
        raise ValueError(f"there is no {kind} {wanted!r} among {some_of(names)}")
    return alike[0]


def some_of(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    names = list(names)
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")


def refuse_any(cells: pd.Series, wrong: pd.Series, problem: str) -> None:
    """Raise a `ValueError` that quotes the first wrong cell with its line, if there is one."""
    if wrong.any():
        line, cell = next(iter(cells[wrong.to_numpy(bool)].items()))
        raise ValueError(f"line {line}: {str(cell)!r} {problem}")


def date_headers(header: Iterable[str]) -> list[str]:
    """The names that are times, if there are several and they are at least half of the header."""
    names = [name for name in header if name]
    dates = [x for x in names if DATE.match(x) or PERIOD.match(x) or YEAR_IN_TEXT.match(x)]
    return dates if len(dates) >= max(3, len(names) / 2) else []


def mostly_matches(cells: pd.Series, pattern: str) -> bool:
    """Whether at least half of the first cells begin with the pattern."""
    matches = re.compile(pattern, re.IGNORECASE).match
    first = cells.array[: 200 if cells.dtype.kind == "O" else 20].to_numpy(object)
    return 2 * sum(bool(matches(str(cell))) for cell in first) >= max(1, len(first))
