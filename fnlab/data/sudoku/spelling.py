"""How a line spells Sudoku cells. A grid is known by its form, in whichever column it is."""

import re
from itertools import filterfalse

MARKS = "._-*xXo?·•□"  # Each of these may stand for a blank, as 0 does.
VALUES = bytes(byte - ord("0") if byte in b"123456789" else 0 for byte in range(256))
EXPECTED = "expected 81 cells, or nine lines of nine, with 0 or . for a blank"

# A grid has one kind of mark, so that a stray letter is no blank. Marks alone draw a rule.
GRID = re.compile(
    "|".join(["[0-9.]{81}", *(f"(?!{m}{{81}})[1-9{m}]{{81}}" for m in map(re.escape, MARKS))])
)
ROW = re.compile(f"[0-9 {re.escape(MARKS)}]{{9}}")
BETWEEN_CELLS = re.compile(r"[\s,;:|!│┃║\"'\[\]\ufeff]")
SEPARATORS = bytes.maketrans(b",;:|=\"'", b"       ")
COMMENT = re.compile(r'[\s"\ufeff]*(//|#(?!\d{1,9}[\s",;:]))')  # But `#12` numbers a puzzle.
# A spreadsheet rounds a grid to 8.302E+79, groups its digits, or gives it decimals.
AS_NUMBER = re.compile(r"\d[eE]\+[4-8]\d\b|(\d{3}[,.\s']){20}|\d{81}\.0")


def parse_grids(line: str) -> list[bytes]:
    """A line's puzzle and then its solution, as far as it has them."""
    # Most lines have only plain grids and short fields, and searching them for more is slow.
    fields = line.encode().translate(SEPARATORS).split()
    grids = [x.translate(VALUES) for x in fields if len(x) == 81 and not x.strip(b"0123456789.")]
    if len(line) > 81 * len(grids) + 40 or "+" in line:
        grids = _search_grids(line)
    if len(grids) > 2:
        raise ValueError(f"{len(grids)} grids; expected one puzzle, and perhaps its solution")
    if len(grids) == 2 and 0 in grids[1]:
        grids.reverse()
        if 0 in grids[1]:
            raise ValueError("both grids have blanks; expected a puzzle and its full solution")
    return grids


def parse_row(line: str) -> str:
    """A line's nine cells without its box rules, if it has nine. An empty column is a space."""
    if len(columns := re.split("[,;\t]", line)) == 9:
        cells = "".join(BETWEEN_CELLS.sub("", column) or " " for column in columns)
    else:
        cells = BETWEEN_CELLS.sub("", line)
    return cells if ROW.fullmatch(cells) else ""


def to_values(cells: str) -> bytes:
    return cells.encode("ascii", "replace").translate(VALUES)


def _search_grids(line: str) -> list[bytes]:
    """A line's grids in any spelling. A long field that was meant as one raises a `ValueError`."""
    if AS_NUMBER.search(line):
        raise ValueError("a spreadsheet formatted a grid as a number; import the original as text")
    cells = BETWEEN_CELLS.sub("", line)
    if len(cells) in (81, 162) and len(line) > 2 * len(cells) - 2 and not re.search(r"\d\d", line):
        fields = re.findall(".{81}", cells)  # Each cell has a column of its own.
    else:
        fields = [field for field in re.split(r"[\s,;:|=\"'\ufeff]", line) if len(field) > 40]
    for field in filterfalse(GRID.fullmatch, fields):
        # A hash or an address has many other letters.
        foreign = set(field).difference("0123456789.")
        if not foreign:
            lost_zeros = len(field) < 81 and field.isdigit() and field[0] != "0"
            hint = " (a spreadsheet may have dropped leading zeros)" if lost_zeros else ""
            raise ValueError(f"a grid has {len(field)} cells{hint}; {EXPECTED}")
        if len(field) > 70 and len(foreign) <= 3 and sum(map(str.isdigit, field)) >= 9:
            cell = min(map(field.index, foreign))
            raise ValueError(f"a grid has {field[cell]!r} in cell {cell + 1}; {EXPECTED}")
    return [to_values(field) for field in fields if GRID.fullmatch(field)]
