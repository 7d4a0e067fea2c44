"""Splitting, revealing and batching."""

import numpy as np
import pytest
import torch

from fnlab.data import sudoku
from fnlab.data.sudoku import Puzzles, breaks_rules, solver, to_lines
from fnlab.data.sudoku.symmetries import invariant, transform


def clues(grids):
    return np.count_nonzero(grids, axis=1)


def join(*parts):
    grids = np.concatenate([part.grids for part in parts])
    solutions = np.concatenate([part.solutions for part in parts])
    return Puzzles(grids, solutions, np.arange(1, len(grids) + 1))


@pytest.fixture(scope="module")
def puzzles():
    return sudoku.load_puzzles(None)


@pytest.mark.parametrize(("count", "held"), [(2, 1), (19, 1), (2000, 200), (12_000, 1000)])
def test_split_sizes(count, held):
    # The split reads any digits, and generating this many unrelated puzzles would be slow.
    digits = np.random.default_rng(0).integers(1, 10, (count, 81), np.uint8)
    many = Puzzles(digits, digits, np.arange(count))
    train, val = sudoku.split(many)
    assert len(val) == held
    assert sorted([*train.lines, *val.lines]) == many.lines.tolist()


def test_split_ignores_the_order_of_the_file(puzzles):
    val = sudoku.split(puzzles)[1]
    assert sudoku.split(puzzles[::-1])[1].digest == val.digest
    assert 800 < val.lines[:50].mean() < 1200


def test_copies_stay_on_one_side(puzzles):
    some, names = puzzles[:200], np.array([0, 4, 9, 1, 7, 2, 8, 3, 6, 5], np.uint8)
    renamed = Puzzles(names[some.grids], names[some.solutions], some.lines)
    easier = Puzzles(sudoku.reveal(some.grids, some.solutions, 60), some.solutions, some.lines)
    train, val = sudoku.split(join(some, some, renamed, easier))
    assert len(val) == 80
    assert not set(train.lines % 200) & set(val.lines % 200)
    with pytest.raises(ValueError, match="at least 2"):
        sudoku.split(join(some[:1], renamed[:1], easier[:1]))


def shuffled_copy(puzzles, seed):
    return Puzzles(
        *transform(np.random.default_rng(seed), puzzles.grids, puzzles.solutions), puzzles.lines
    )


def test_the_invariant_ignores_every_symmetry_and_tells_puzzles_apart(puzzles):
    copies = shuffled_copy(puzzles, 0)
    for ours, theirs in [(puzzles.grids, copies.grids), (puzzles.solutions, copies.solutions)]:
        assert np.array_equal(invariant(ours), invariant(theirs))
        assert len(set(invariant(ours))) == len(puzzles)


def test_symmetric_copies_stay_on_one_side(puzzles):
    train, val = sudoku.split(join(*(shuffled_copy(puzzles[:200], seed) for seed in range(5))))
    assert (len(train), len(val)) == (900, 100)
    assert not set(train.lines % 200) & set(val.lines % 200)


def test_puzzles_made_from_one_full_grid_are_split_by_their_clues(puzzles):
    solutions = np.repeat(puzzles.solutions[:1], 100, 0)
    some = Puzzles(sudoku.reveal(solutions * 0, solutions, 40), solutions, np.arange(100))
    train, val = sudoku.split(join(shuffled_copy(some, 0), shuffled_copy(some, 1)))
    assert (len(train), len(val)) == (180, 20)
    assert not set(train.lines % 100) & set(val.lines % 100)


def test_copies_of_the_validation_data_are_not_trained_on(puzzles):
    given = shuffled_copy(puzzles[90:120], 0)
    train, val = sudoku.split(puzzles[:100], given)
    assert train.digest == puzzles[:90].digest and val is given
    assert len(sudoku.split(puzzles[:100], given, by_content=False)[0]) == 100
    with pytest.raises(ValueError, match="every training puzzle is in the validation data"):
        sudoku.split(puzzles[90:120], given)


def test_reveal(puzzles):
    grids, solutions = puzzles.grids, puzzles.solutions
    wanted = np.arange(len(grids)) % 82
    shown = sudoku.reveal(grids, solutions, wanted, 1)
    assert (clues(shown) == np.maximum(wanted, clues(grids))).all()
    assert (shown == solutions * ((shown > 0) | (grids > 0))).all()
    assert (sudoku.reveal(grids, solutions, 81, 1) == solutions).all()
    assert (clues(sudoku.reveal(grids * 0, solutions, wanted)) == wanted).all()
    few, more, other = (
        sudoku.reveal(grids * 0, solutions, *x) for x in [(27, 1), (40, 1), (27, 2)]
    )
    assert (few <= more).all() and (few != other).any()
    np.testing.assert_allclose((few > 0).mean(0), 1 / 3, atol=0.05)


def test_batches_are_valid_and_a_pure_function_of_the_step(puzzles):
    def make(seed):
        return sudoku.puzzle_batches(puzzles, 16, seed, most_clues=60, given_share=0.5)

    batch, steps = make(0), [0, 1, 31, 32, 500, 10**9]
    first = [batch(step) for step in steps]
    batch(10**9)["inputs"].zero_()
    for step, expected in reversed([*zip(steps, first, strict=True)]):
        torch.testing.assert_close(batch(step), expected)
        torch.testing.assert_close(make(0)(step), expected)
        assert not torch.equal(make(-1)(step)["targets"], expected["targets"])
        inputs, targets = expected["inputs"], expected["targets"]
        assert inputs.dtype == targets.dtype == torch.int64 and inputs.shape == (16, 81)
        assert (solver.solve(inputs.byte().numpy())[1] == 1).all()
        assert not breaks_rules(inputs, targets).any()


def test_batches_spread_the_clue_counts(puzzles):
    one = puzzles[clues(puzzles.grids) == 30][:1]
    batch = sudoku.puzzle_batches(one[np.zeros(4000, int)], 4000, most_clues=33, given_share=0.6)(0)
    shares = np.bincount(clues(batch["inputs"].numpy()))[30:] / 4000
    np.testing.assert_allclose(shares, [0.7, 0.1, 0.1, 0.1], atol=0.03)
    assert len(batch["targets"].unique(dim=0)) == 4000


def test_an_epoch_without_augmentation_is_the_puzzles(puzzles):
    batch = sudoku.puzzle_batches(puzzles, 100, most_clues=0, given_share=0, augment=False)
    drawn = torch.cat([batch(step)["inputs"] for step in range(20)])
    assert sorted(drawn.tolist()) == sorted(puzzles.grids.tolist())


def test_bad_arguments(puzzles):
    def batches(data=puzzles, size=4, most_clues=50, given_share=0.5):
        return sudoku.puzzle_batches(data, size, most_clues=most_clues, given_share=given_share)

    grids, solutions = puzzles.grids, puzzles.solutions
    for cause, call in {
        "batch_size must be": lambda: batches(size=0),
        "most_clues must be": lambda: batches(most_clues=82),
        "given_share must be": lambda: batches(given_share=float("nan")),
        "no puzzles": lambda: batches(puzzles[:0]),
        "load_puzzles": lambda: batches(Puzzles(grids, None, puzzles.lines)),
        "0 to 81, got 82": lambda: sudoku.reveal(grids, solutions, 82),
        "an integer": lambda: sudoku.reveal(grids, solutions, 36.5),
        "full solution": lambda: sudoku.reveal(grids, grids, 36),
        "but 1 answers": lambda: breaks_rules(grids, solutions[:1]),
        "shape": lambda: to_lines(grids[0]),
        "0 to 9": lambda: to_lines(solutions + 1),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
