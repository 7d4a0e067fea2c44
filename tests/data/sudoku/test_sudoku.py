"""The rules, the solver and loading, against plain backtracking."""

from itertools import islice

import numpy as np
import pytest
import torch

from fnlab.data import sudoku
from fnlab.data.sudoku import breaks_rules, loading, solver, to_lines
from fnlab.data.sudoku.symmetries import transform

# Sparse puzzles that are slow for backtracking, with their numbers of solutions.
ADVERSARIAL = {
    ".....5.8....6.1.43..........1.5........1.6...3.......553.....61........4.........": 0,
    "..............3.85..1.2.......5.7.....4...1...9.......5......73..2.1........4...9": 1,
    ".....6....59.....82....8....45........3........6..3.54...325..6..................": 2,
    "." * 81: 2,
}
HOMES = [{("row", i // 9), ("column", i % 9), ("box", i // 27, i % 9 // 3)} for i in range(81)]
PEERS = [[j for j in range(81) if j != i and HOMES[i] & HOMES[j]] for i in range(81)]


def clashes(grid):
    return any(grid[i] and grid[i] == grid[j] for i in range(81) for j in PEERS[i])


def completions(grid):
    free = {i: set(range(1, 10)) - {grid[j] for j in PEERS[i]} for i in range(81) if not grid[i]}
    if not free:
        yield grid
        return
    cell = min(free, key=lambda i: len(free[i]))
    for digit in free[cell]:
        yield from completions([*grid[:cell], digit, *grid[cell + 1 :]])


def oracle(grid):
    return [] if clashes(grid := grid.tolist()) else list(islice(completions(grid), 2))


def parse(*texts):
    return np.array([[int(c) for c in text.replace(".", "0")] for text in texts], np.uint8)


@pytest.fixture(scope="module")
def puzzles():
    return sudoku.load_puzzles(None)


def test_built_in_puzzles_are_varied_and_have_one_solution(puzzles):
    assert len(puzzles) == len(np.unique(puzzles.solutions, axis=0)) == 2000
    assert set((puzzles.grids > 0).sum(1)) == set(range(28, 46))
    for grid, solution in zip(puzzles.grids[:20], puzzles.solutions, strict=False):
        assert oracle(grid) == [solution.tolist()]


@pytest.mark.parametrize("width", [3, 1024])
def test_the_solver_agrees_with_backtracking(puzzles, monkeypatch, width):
    monkeypatch.setattr(solver, "WIDTH", width)
    rng = np.random.default_rng(width)
    grids = puzzles.grids[:60] * (rng.random((60, 81)) > 0.05)
    grids[np.arange(30), rng.integers(81, size=30)] = rng.integers(1, 10, 30)
    solutions, counts = solver.solve(grids)
    assert counts.tolist() == [len(oracle(grid)) for grid in grids]
    assert set(counts) == {0, 1, 2}
    assert (breaks_rules(grids, solutions) == (counts == 0)).all()


def test_adversarial_puzzles_are_settled_in_any_orientation():
    (grids,) = transform(np.random.default_rng(0), parse(*ADVERSARIAL).repeat(5, 0))
    assert (solver.solve(grids)[1] == np.repeat([*ADVERSARIAL.values()], 5)).all()


def test_the_solver_gives_up_at_its_limit(monkeypatch):
    monkeypatch.setattr(solver, "MAX_GUESSES", 5)
    assert solver.solve(parse("." * 81))[1] == [solver.UNSETTLED]


def test_breaks_rules(puzzles):
    rng = np.random.default_rng(0)
    grids, answers = puzzles.grids[:100], puzzles.solutions[:100].copy()
    answers[np.arange(60), rng.integers(81, size=60)] = rng.integers(0, 10, 60)
    answers[60:70] = answers[60:70] % 9 + 1  # Valid grids, but for other clues.
    expected = [
        0 in answer or clashes(answer) or any(0 != grid[i] != answer[i] for i in range(81))
        for grid, answer in zip(grids.tolist(), answers.tolist(), strict=True)
    ]
    assert breaks_rules(grids, torch.tensor(answers).long()).tolist() == expected
    only_boxes_repeat = (np.add.outer(range(9), range(9)) % 9 + 1).reshape(1, 81)
    assert breaks_rules(parse("." * 81), only_boxes_repeat).all()
    assert to_lines(grids[:0]) == ""


def test_loading_fills_in_solutions_and_caches_them(puzzles, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "CHUNK", 2)
    grids, solutions = to_lines(puzzles.grids[:5]).split(), to_lines(puzzles.solutions[:5]).split()
    path = tmp_path / "a.csv"
    path.write_text("\n".join(["q,a", *grids[:4], f"{grids[4]},{solutions[4]}"]))
    loaded = sudoku.load_puzzles(path)
    assert to_lines(loaded.solutions).split() == solutions
    assert loaded.lines.tolist() == [2, 3, 4, 5, 6]
    with monkeypatch.context() as patch:
        patch.delattr(loading, "solve")
        assert sudoku.load_puzzles(path).digest == loaded.digest == puzzles[:5].digest
    path.write_text(grids[0])
    assert sudoku.load_puzzles(path).digest == puzzles[:1].digest != loaded.digest


def test_loading_names_the_line_of_a_bad_puzzle(puzzles, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "CHUNK", 2)
    grid, solution = puzzles.grids[:1], puzzles.solutions[:1]
    impossible, _, ambiguous, _ = ADVERSARIAL
    pair = f"{to_lines(grid).strip()},"
    for line, cause in {
        impossible: "the puzzle has no solution",
        ambiguous: "the puzzle has more than one solution",
        f"{'.' * 81},{to_lines(solution)}": "the puzzle has more than one solution",
        pair + to_lines(solution % 9 + 1): r"the solution has \d at row 1, .* the clue is",
        pair + to_lines(np.where(grid, grid, 7)): "the solution repeats 7 in row 1",
    }.items():
        (path := tmp_path / "a.txt").write_text(to_lines(puzzles.grids[:3]) + "\n" + line)
        with pytest.raises(ValueError, match=f"a.txt, line 5: {cause}"):
            sudoku.load_puzzles(path)


def test_symmetries_reach_every_cell_and_digit_and_transpose():
    pair = parse("11" + "." * 79).repeat(3000, 0)
    (moved,) = transform(np.random.default_rng(0), pair)
    assert moved.any(0).all() and set(moved.max(1)) == set(range(1, 10))
    first, second = np.nonzero(moved)[1].reshape(-1, 2).T
    assert all(len(HOMES[i] & HOMES[j]) == 2 for i, j in zip(first, second, strict=True))
    assert 0.45 < (first // 9 == second // 9).mean() < 0.55
