"""Cells as numbers, with a decimal point or a decimal comma."""

from zlib import crc32

import numpy as np
import pandas as pd

from fnlab.data.series.names import mostly_matches, refuse_any

MISSING = [
    "", "na", "n/a", "n.a.", "n.a", "n.d.", "k.a.", "<na>", "nan", "null", "none", "missing", "m",
    "#n/a", "#na", "#nv", "#value!", "#div/0!", "#ref!", "#num!",
    "-", "--", "---", "\u2013", "\u2014", ".", "..", "...", "\u2026", ":", "?",
    "***", "****", "*****",
]  # fmt: skip
FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
UNIT = r"^([-+]?)[$€£¥]|[$€£¥%]$"
CURRENCY_CODES = "(?:usd|eur|gbp|chf|jpy|cny|inr|cad|aud|nzd|sek|nok|dkk|pln|czk|brl|mxn|zar)"
CURRENCY_CODE = rf"^{CURRENCY_CODES}\s(?=[-+\d.,'\s]+$)|\s{CURRENCY_CODES}$"
SPELLINGS = {
    mark: rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:e[-+]?\d+)?"
    for mark, group in (".,", ",.")
}


def is_flag(cells: pd.Series) -> bool:
    if cells.dtype.kind != "O":
        return cells.dtype.kind == "b"
    return bool(cells.str.lower().isin([*FLAGS, *MISSING]).all())


def is_numeric(cells: pd.Series) -> bool:
    """Whether most cells are meant as numbers. The others are then mistakes, and not labels."""
    if cells.dtype.kind != "O":
        return cells.dtype.kind in "iuf" and bool(cells.notna().any())
    if mostly_matches(cells.iloc[:: len(cells) // 200 + 1], r"-?\d"):  # The usual case.
        return True
    cells = cells[cells != ""]
    cells = cells.iloc[:: len(cells) // 5000 + 1].str.lower()
    filled = cells[~cells.isin(MISSING)].str.replace(CURRENCY_CODE, "", regex=True)
    return len(filled) > 0 and filled.str.match("[-+\u2212($€£¥ ]*[.,]?\\d").mean() >= 0.5


def holds_labels(cells: pd.Series) -> bool:
    return cells.dtype.kind == "O" and not (is_numeric(cells) or is_flag(cells))


def label_codes(cells: pd.Series) -> pd.Series:
    """A number for each label, which depends on its text alone. An empty cell is a label too."""
    places, labels = pd.factorize(cells.astype("string").fillna("").str.removesuffix(".0"))
    return pd.Series(np.array([crc32(x.encode()) for x in labels], float)[places], cells.index)


def read_numbers(table: pd.DataFrame, decimal: str | None) -> tuple[pd.DataFrame, str | None]:
    """Parse a table as floats, with NaN for a missing value. Also return its decimal mark.

    That is the mark that the cells show, or else the given `decimal`.
    """
    texts = {name: cells for name, cells in table.items() if cells.dtype.kind == "O"}
    texts = {name: _strip_formatting(cells) for name, cells in texts.items()}
    marks = {name: _shown_mark(table, cells) for name, cells in texts.items()}
    shown = set(marks.values()) - {None}
    decimal = shown.pop() if len(shown) == 1 else decimal
    numbers = table.copy(deep=False)
    for name, cells in texts.items():
        mark = marks[name] or decimal or _default_mark(cells, table.attrs)
        digits = cells.str.replace("." if mark == "," else ",", "").str.replace(",", ".")
        numbers[name] = digits.astype("float64[pyarrow]")
    numbers = numbers.astype("float64")
    for name, cells in numbers.items():
        refuse_any(cells, cells.abs() == np.inf, f"under {name} is infinite")
    return numbers, decimal


def _strip_formatting(cells: pd.Series) -> pd.Series:
    """The cells without currency signs or spaces between thousands, and NA where missing."""
    cells = cells.str.lower()
    cells = cells.mask(cells.isin(MISSING))
    if cells.str.fullmatch(r"[-+.,e\d]+", na=True).all():
        return cells
    cells = cells.replace(FLAGS).str.replace("\u2212", "-")
    cells = cells.str.replace(CURRENCY_CODE, "", regex=True)
    cells = cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    cells = cells.str.replace(UNIT, r"\1", regex=True).str.strip()
    return cells.str.replace("[ '\u00a0\u202f](\\d{3})", r"\1", regex=True)


def _shown_mark(table: pd.DataFrame, stripped: pd.Series) -> str | None:
    """The decimal mark that fits every cell of a column, or None if both do."""
    wrong = {mark: ~stripped.str.fullmatch(x, na=True) for mark, x in SPELLINGS.items()}
    best, other = sorted(wrong, key=lambda mark: wrong[mark].sum())
    advice = ": correct it, or choose the columns with --targets" if table.shape[1] > 1 else ""
    name = str(stripped.name)
    refuse_any(table[name], wrong[best], f"under {name} is not a number{advice}")
    return best if wrong[other].any() else None


def _default_mark(cells: pd.Series, attrs: dict) -> str:
    """Choose the point for cells that fit both decimal marks, or refuse if that is a guess.

    A point may separate thousands in a file with semicolons, or where 934 stands beside 1.225.
    """
    grouped = attrs.get("separator") == ";" or cells.str.fullmatch(r"[-+]?\d+").any()
    is_workbook = attrs.get("separator", "") is None  # Its numbers arrive with a decimal point.
    ambiguous = cells.str.contains("[.,]" if grouped and not is_workbook else ",", na=False)
    advice = "give --decimal . or --decimal ,"
    refuse_any(cells, ambiguous, f"under {cells.name} may have decimals or thousands: {advice}")
    return "."
