"""Cells as numbers, with a decimal point or a decimal comma."""

import numpy as np
import pandas as pd

MISSING = [
    *("", "na", "n/a", "n.a.", "n.a", "n.d.", "k.a.", "<na>", "nan", "null", "none", "missing"),
    *("#n/a", "#na", "#nv", "#value!", "#div/0!", "#ref!", "#num!"),
    *("-", "--", "---", "\u2013", "\u2014", ".", "..", "...", "\u2026", ":", "?"),
]
FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
UNIT = r"^([-+]?)[$€£¥]|[$€£¥%]$"
CODES = "(?:usd|eur|gbp|chf|jpy|cny|inr|cad|aud|nzd|sek|nok|dkk|pln|czk|brl|mxn|zar)"
CODE = rf"^{CODES}\s(?=[-+\d.,'\s]+$)|\s{CODES}$"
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
    cells = cells.str.lower()
    filled = cells[~cells.isin(MISSING)].str.replace(CODE, "", regex=True)
    return len(filled) > 0 and filled.str.match("[-+\u2212($€£¥ ]*[.,]?\\d").mean() >= 0.5


def read_numbers(table: pd.DataFrame, decimal: str | None) -> tuple[pd.DataFrame, str | None]:
    """Floats, NaN where missing, and the decimal mark: `decimal`, unless the cells show it."""
    texts = {name: _tidy(table[name]) for name in table if table[name].dtype.kind == "O"}
    fits: dict[str, list[str]] = {}
    for name, cells in texts.items():
        good = {mark: cells.str.fullmatch(spelling) for mark, spelling in SPELLINGS.items()}
        fits[str(name)] = [mark for mark in good if good[mark].all()]
        if not fits[str(name)]:
            line = max(good.values(), key=lambda matches: matches.sum()).idxmin()
            raise ValueError(f"line {line}: {table.at[line, name]!r} under {name} is not a number")
    shown = {marks[0] for marks in fits.values() if len(marks) == 1}
    decimal = min(shown) if len(shown) == 1 else decimal
    numbers = {}
    for name in table:
        column = table[name]
        if name in texts:
            cells, marks = texts[name], fits[str(name)]
            mark = marks[0] if len(marks) == 1 else decimal or _only_point(cells, table.attrs)
            column = cells.str.replace("." if mark == "," else ",", "").str.replace(",", ".")
        numbers[name] = column.astype("float64").reindex(table.index)
        if (endless := numbers[name].abs() == np.inf).any():
            raise ValueError(f"line {endless.idxmax()}: the value under {name} is infinite")
    return pd.DataFrame(numbers, index=table.index), decimal


def _tidy(cells: pd.Series) -> pd.Series:
    """The cells that are not missing, without currency signs or spaces between thousands."""
    cells = cells.str.lower()
    cells = cells[~cells.isin(MISSING)]
    if cells.str.fullmatch(r"[-+.,e\d]+").all():
        return cells
    cells = cells.replace(FLAGS).str.replace("\u2212", "-").str.replace(CODE, "", regex=True)
    cells = cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    cells = cells.str.replace(UNIT, r"\1", regex=True).str.strip()
    return cells.str.replace("[ '\u00a0\u202f](\\d{3})", r"\1", regex=True)


def _only_point(cells: pd.Series, attrs: dict) -> str:
    """The mark of cells that both marks fit.

    A point may part thousands in a file with semicolons, or where 934 stands beside 1.225.
    """
    grouped = attrs.get("separator") == ";" or cells.str.fullmatch(r"[-+]?\d+").any()
    doubtful = cells.str.contains("[.,]" if grouped else ",")
    if doubtful.any():
        line = doubtful.index[doubtful][0]
        raise ValueError(
            f"line {line}: {cells[line]!r} under {cells.name} may have decimals or thousands: "
            "give --decimal . or --decimal ,"
        )
    return "."
