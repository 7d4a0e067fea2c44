import json
import random

import numpy as np
import pandas as pd
import pytest

from fnlab.data.sudoku import holds_puzzles, load_puzzles, read_puzzles, to_lines

A = "003020600900305001001806400008102900700000008006708200002609500800203009005010300"
B = "530070000600195000098000060800060003400803001700020006060000280000419005000080079"
SOLVED_A = "483921657967345821251876493548132976729564138136798245372689514814253769695417382"
SOLVED_B = "534678912672195348198342567859761423426853791713924856961537284287419635345286179"
SHA256 = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"
URL = "https://example.org/forum/the-hardest-sudokus/2019/0412/thread-6539/page-1200.html"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "puzzles.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_puzzles(path)

    return read


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{grid}"),
        ("", "123456789e75 {dots}  7.2"),
        ("", "#12 {grid} # a note"),
        ("", f"{SHA256}|{{grid}}|{URL}"),
        ("quizzes,solutions", "{grid},{solution}"),
        ("id,puzzle,solution,clues,difficulty", "1,{dots},{solution},27,2.2"),
        ("source,question,answer,rating", "puzzles4_forum_hardest_1905,{dots},{solution},18"),
        ("Export of 2024-05-01;;", '"{solution}";"{grid}";2,5'),
        ("answer\tquestion", '\'{solution}\t="{grid}"'),
    ],
)
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_layouts(read, header, row, start, end):
    a, b = (
        row.format(grid=grid, dots=grid.replace("0", "."), solution=solution)
        for grid, solution in [(A, SOLVED_A), (B, SOLVED_B)]
    )
    puzzles = read(start + end.join([header, a, ",,", f"# {A}", start + b, "", a]))
    assert to_lines(puzzles.grids) == f"{A}\n{B}\n{A}\n"
    assert puzzles.lines.tolist() == [2, 5, 7]
    if "{solution}" in row:
        assert to_lines(puzzles.solutions).split() == [SOLVED_A, SOLVED_B, SOLVED_A]
    else:
        assert puzzles.solutions is None


def test_nothing_is_solved(read):
    puzzles = read(f"{'.' * 81},\nquizzes,solutions\n{A},{SOLVED_B}")
    assert to_lines(puzzles.solutions).split() == ["0" * 81, SOLVED_B]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (A[:80], "80 cells;"),
        (A + "0", "82 cells;"),
        (f"{A.lstrip('0')},{SOLVED_A}", "79 cells .* leading zeros"),
        (f"{A},{SOLVED_A[:80]}", "80 cells"),
        (f"{A[:4]}O{A[5:]},{SOLVED_A}", "'O' in cell 5"),
        (A.replace("0", "-", 1), "'-' in cell 1"),
        (f"7,8.302E+79,{SOLVED_A}", "formatted a grid as a number"),
        ("7;8,302E+79", "formatted a grid as a number"),
        (f'{A},"{int(SOLVED_A):,}"', "formatted a grid as a number"),
        (f"{A};{int(SOLVED_A):,}".replace(",", "."), "formatted a grid as a number"),
        (f"{A},{SOLVED_A}.0", "formatted a grid as a number"),
        (" ".join(A[:80]), "no puzzle in"),
        (f"{A},{B}", "both grids have blanks"),
        (f"{A},{A},{A}", "3 grids"),
        (f"7,,{SOLVED_A}", "its puzzle is missing"),
        ("3" + A[1:], "repeats 3 in row 1"),
        ("5" + "." * 71 + "5" + "." * 8, "repeats 5 in column 1"),
        ("." * 70 + "4" + "." * 9 + "4", "repeats 4 in box 9"),
        ("x" * 10_001, "limit of 10,000 characters"),
        ("\x89PNG\0", "not UTF-8 text"),
    ],
    ids=lambda text: ascii(text[:20]),
)
@pytest.mark.parametrize("above", ["header", f"{B},{SOLVED_B}"], ids=["first", "later"])
def test_damage_is_named_by_line(read, above, line, cause):
    with pytest.raises(ValueError, match=f"puzzles.csv, line 2: .*{cause}"):
        read(f"{above}\n{line}\n{B},{SOLVED_B}\n")


def test_a_file_cut_short_is_refused(read):
    with pytest.raises(ValueError, match="line 2: no puzzle in '2,5300'"):
        read(f"1,{A}\n2,{B[:4]}")


def test_files_that_cannot_be_used(read, tmp_path):
    for path, cause in [(tmp_path, "has no files"), (tmp_path / "absent", "does not exist")]:
        with pytest.raises(ValueError, match=cause):
            read_puzzles(path)
    for content in ("", b"\xff\xd8\xfe junk"):
        with pytest.raises(ValueError, match="has no puzzles"):
            read(content)


def nine_lines(grid, row="{}{}{}{}{}{}{}{}{}", rule=None):
    rows = [row.format(*grid[start : start + 9]) for start in range(0, 81, 9)]
    return "\n".join([*rows[:3], rule, *rows[3:6], rule, *rows[6:]] if rule else rows)


SPELLINGS = {
    "one line": lambda grid: grid,
    "columns": ",".join,
    "titled": lambda grid: f"Grid 01\n{nine_lines(grid)}",
    "spaced": lambda grid: nine_lines(grid, "{} " * 9) + "\n",
    "boxes": lambda grid: nine_lines(grid, "| {} {} {} " * 3 + "|", "+-------" * 3 + "+"),
    "bars": lambda grid: nine_lines(grid, "{}{}{}|{}{}{}|{}{}{}", "-----------"),
}


@pytest.mark.parametrize("blank", "0._-*x?")
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_and_blanks(read, tmp_path, name, blank):
    grids = [A, B[:72] + "0" * 9]
    puzzles = read("\n".join(SPELLINGS[name](grid.replace("0", blank)) for grid in grids))
    assert to_lines(puzzles.grids).split() == grids
    assert holds_puzzles(tmp_path / "puzzles.csv")


def test_nine_lines_with_empty_columns_and_a_solution(read):
    cells = [cell.strip("0") for cell in A]
    puzzles = read("\n\n".join(nine_lines(x, ",".join(["{}"] * 9)) for x in (cells, SOLVED_A, B)))
    assert to_lines(puzzles.solutions).split() == [SOLVED_A, "0" * 81]
    assert puzzles.lines.tolist() == [1, 21]


def test_a_missing_row_is_refused(read):
    with pytest.raises(ValueError, match="line 10: expected row 9 of the grid on line 2"):
        read(f"Grid 1\n{nine_lines(A)[10:]}\nGrid 2\n{nine_lines(B)}")
    with pytest.raises(ValueError, match="line 1: the last grid has 8 of its 9 rows"):
        read(nine_lines(A)[10:])


def test_a_folder_of_tables(tmp_path):
    grid = np.array(list(map(int, A))).reshape(9, 9)
    pd.DataFrame({"answer": [SOLVED_B], "question": [B]}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"puzzle": [B]}).to_csv(tmp_path / "2.csv.gz")
    (tmp_path / "3.json").write_text(json.dumps([{"board": grid.tolist()}], indent=1))
    np.save(tmp_path / "10.npy", grid[None])
    (tmp_path / "README.md").write_text("Version 2")
    assert holds_puzzles(tmp_path)
    assert to_lines(load_puzzles(tmp_path).solutions).split() == [SOLVED_B] * 2 + [SOLVED_A] * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "puzzle,solution\n3214003020014123,3214143223414123"),
        ("a.txt", "1 . 3 .\n. 4 . 2\n2 . 4 .\n. 3 . 1"),
        ("a.txt", "#######\n#S  # #\n# #  G#\n#######"),
        ("a.json", json.dumps({"train": [{"input": [[0] * 5] * 5, "output": [[1] * 5] * 5}]})),
    ],
)
def test_other_puzzles_are_recognised_and_refused(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert holds_puzzles(path)
    with pytest.raises(ValueError, match="other than 9x9 Sudoku need their answers"):
        read_puzzles(path)


@pytest.mark.parametrize(
    "line", ["1467810369123456789,A tweet that is about nothing much", "12+34=46", "# Title"]
)
def test_text_is_not_taken_for_puzzles(tmp_path, line):
    (path := tmp_path / "a.txt").write_text(f"{line}\n" * 20)
    assert not holds_puzzles(path)


def test_edits_never_lose_a_puzzle_silently(read):
    rng, refused = random.Random(0), 0
    for _ in range(500):
        rows = [f"7,{A},{SOLVED_A}", f"8,{B.replace('0', '.')},{SOLVED_B}"]
        row = rng.randrange(2)
        for _ in range(rng.randint(1, 3)):
            at, text = rng.randrange(1, len(rows[row])), rng.choice(["", *'05.,; "xE+-é\0'])
            rows[row] = rows[row][:at] + text + rows[row][at + rng.choice([0, 1, 1, 30]) :]
        try:
            puzzles = read("\n".join(rows))
        except ValueError as error:
            assert f"line {row + 1}: " in str(error) and "\n" not in str(error)
            refused += 1
        else:
            assert puzzles.lines.tolist() == [1, 2] and not puzzles.grids.all(1).any()
    assert 250 < refused < 500
