import json

import numpy as np
import pandas as pd
import pytest

from fnlab.data.pairs import (
    Example,
    Layout,
    Pairs,
    Symmetries,
    holds_pairs,
    pair_batches,
    read_examples,
    split,
)
from fnlab.data.pairs.examples import trimmed
from fnlab.data.sudoku import load_puzzles, to_lines

DIGITS = np.random.default_rng(0).integers(10, size=(200, 16))
SORTING = [("".join(map(str, x)), "".join(map(str, sorted(x)))) for x in DIGITS]
ARC_TASK = {
    "train": [{"input": [[1, 0]], "output": [[0], [1]]}, {"input": [[2]], "output": [[2]]}],
    "test": [{"input": [[3, 1]], "output": [[1], [3]]}],
}


def lines(template, header=""):
    return header + "".join(template.format(*pair) + "\n" for pair in SORTING)


def read(path):
    assert holds_pairs(path)
    return [tuple(example[:2]) for example in read_examples(path)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hrm.csv", lines("web,{},{},7", "source,question,answer,rating\n")),
        ("swapped.CSV", lines("{1};{0}", "Sorted digits\n\nOutputs;Inputs\n")),
        ("spaced.csv", lines("{}, {}\n,", "puzzle, solution\n")),
        ("bare.csv", lines("{},{}")),
        ("other names.tsv", lines("{}\t{}", "before\tafter\n")),
        ("short names.csv", lines("{},{}", "q,a\n")),
        ("joined.csv", lines("question,answer\n{},{}")),
        ("swapped.txt", lines("{1} {0}", "answer question\n")),
        ("bare.txt", lines("{} {}")),
        ("rows.jsonl", lines('{{"input": "{}", "output": "{}"}}')),
    ],
    ids=lambda x: x[:16],
)
def test_every_way_to_save_pairs_reads_alike(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read(tmp_path / name) == SORTING


def test_arrays_and_parquet_hold_lists(tmp_path):
    x, y = DIGITS, np.sort(DIGITS)
    np.savez(tmp_path / "a.npz", X=x, y=y)
    pd.DataFrame({"input": list(x), "output": list(y)}).to_parquet(tmp_path / "b.parquet")
    (tmp_path / "hrm").mkdir()
    for name, array in {"inputs": x, "labels": y, "group_indices": x[0]}.items():
        np.save(tmp_path / "hrm" / f"all__{name}.npy", array)
    np.save(tmp_path / "X_train.npy", x)
    np.save(tmp_path / "Y_train.npy", y)
    for name in ("a.npz", "b.parquet", "hrm", "X_train.npy"):
        assert read(tmp_path / name) == list(zip(x.tolist(), y.tolist(), strict=True))
    np.savez(tmp_path / "unnamed.npz", x, y)
    with pytest.raises(ValueError, match="expected arrays named inputs and outputs"):
        read(tmp_path / "unnamed.npz")


def test_spaces_at_the_ends_are_kept_where_a_space_is_a_symbol(tmp_path):
    pairs = [(" S#  #G  ", " S#oo#G  "), ("#  S G#  ", "#  SoG#  ")]
    (path := tmp_path / "m.csv").write_text("question,answer\n" + "\n".join(map(",".join, pairs)))
    assert read(path) == pairs


def test_words_that_could_name_a_column_are_pairs_like_any_other(tmp_path):
    pairs = [(x, x[::-1]) for x in ("x", "cat", "source", "question", "fox", "inputs", "bird")]
    (path := tmp_path / "words.csv").write_text("\n".join(map(",".join, pairs)))
    assert read(path) == pairs


@pytest.mark.parametrize("name", ["new.txt", "new.csv"])
@pytest.mark.parametrize("header", ["", "question\n"])
@pytest.mark.parametrize(
    "questions",
    [["source", "cat", "question", "bird"], ["3 1"], ["3,1"], ["3,1", "1,2,3"], ["[3, 1]"]],
    ids=str,
)
def test_every_question_is_read_whole(tmp_path, name, header, questions):
    examples = [Example(x, x) for x in questions]
    layout = Layout.of(examples)
    (tmp_path / name).write_text(header + "\n".join(questions))
    found = read_examples(tmp_path / name, layout.characters)
    assert layout.encode(found).inputs.tolist() == layout.encode(examples).inputs.tolist()


def test_lists_share_their_symbols_however_they_were_saved():
    assert Layout.of([Example([2.0, 1.0], [1, 2])]).symbols == (1, 2)
    assert Layout.of([Example("['b', 'a']", '["a", "b"]')]).symbols == ("a", "b")


def test_a_question_need_not_name_the_only_task():
    layout = Layout.of([Example([[1]], [[2]], task="a")])
    assert layout.encode([Example([[1]])]).tasks.tolist() == [0]


def test_arc_tasks_read_alike_alone_merged_and_from_kaggle(tmp_path):
    challenge = ARC_TASK | {"test": [{"input": [[3, 1]]}]}
    files = {
        "one/a.json": ARC_TASK,
        "merged/all.json": {"train": {"a": ARC_TASK}},
        "kaggle/x_challenges.json": {"a": challenge},
        "kaggle/x_solutions.json": {"a": [[[1], [3]]]},
    }
    for name, document in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(document))
    found = []
    for folder in tmp_path.iterdir():
        assert holds_pairs(folder)
        found.append([x._replace(where="") for x in read_examples(folder)])
    assert found[0] == found[1] == found[2]
    assert [(x.answer, x.is_test) for x in found[0]][1:] == [([[2]], False), ([[1], [3]], True)]


def test_prose_chats_and_sudoku_are_not_pairs(tmp_path):
    puzzles = load_puzzles()[:5]
    rows = zip(to_lines(puzzles.grids).split(), to_lines(puzzles.solutions).split(), strict=True)
    files = {
        "qa.csv": "question,answer\nWhat is the capital of Peru?,It is Lima.\n",
        "alpaca.jsonl": '{"instruction": "Add", "input": "1+1", "output": "2"}\n',
        "dna.csv": "id,text\n1,ACGT\n2,GGTA\n",
        "numbers.txt": "1+1=2\n2+2=4\n",
        "sudoku.csv": "question,answer\n" + "\n".join(map(",".join, rows)),
        "rated.csv": "".join(f"{x},2.5\n" for x in to_lines(puzzles.grids).split()),
        "numbered.txt": "".join(f"7 {x}\n" for x in to_lines(puzzles.grids).split()),
        "labelled.csv": "source,label,content\nweb,1,Some words\n",
        "code.jsonl": '{"id": "training-1", "content": "x=1"}\n',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert not holds_pairs(tmp_path / name), name


@pytest.mark.parametrize(
    ("pairs", "shape", "same_shape"),
    [
        (SORTING, (1, 16), True),
        ([("10 2 33", "2 10 33"), ("7 1", "1 7")], (1, 3), True),
        ([("b, a", "a, b")], (1, 2), True),
        ([("5+17", "22"), ("120+9", "129")], (1, 6), False),
        ([("ab\ncd", "dc\nba")], (2, 2), True),
        ([(["#S#", "# G"], ["#S#", "#oG"])], (2, 3), True),
        ([([1, "+", 2], [3])], (1, 3), False),
        ([([[1, 2, 3]], [[1], [2], [3]]), ([[4]], [[4]])], (3, 3), False),
        ([("[]()", ")(]["), ("[[]]", "]][[")], (1, 4), True),
        ([("ab" * 72, "ba" * 72)], (12, 12), True),
        ([("3214003020014123", "3214143223414123")] * 200, (4, 4), True),
    ],
)
def test_answers_come_back_as_they_were_spelled(pairs, shape, same_shape):
    examples = [Example(*pair) for pair in pairs]
    layout = Layout.from_config(Layout.of(examples).to_config())
    assert layout == Layout.of(examples)
    assert (layout.shape, layout.same_shape) == (shape, same_shape)
    assert list(map(layout.decode, layout.encode(examples).targets)) == [x.answer for x in examples]


def test_numbers_line_up_by_their_last_digit():
    examples = [Example("5+17", 22), Example("120+9", 129)]
    layout = Layout.of(examples)
    rows = layout.encode(examples).inputs[:, 0]
    assert ["".join(("_", *layout.symbols)[i] for i in row) for row in rows] == ["__5+17", "120+_9"]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ([[1, 2], [1]], "line 9: the question has rows of 1 and of 2 cells"),
        ([[1, 7]], "line 9: the model was not trained on the symbol '7'"),
        ([[1, 2, 1]], "line 9: it is 1x3, and this model takes at most 2x2"),
        ("12", "where the others are a list of rows"),
        ([[1, None]], "null"),
        ([[1, np.nan]], "line 9: the question has a cell that is nan"),
    ],
)
def test_a_question_that_does_not_fit_is_named(question, message):
    layout = Layout.of([Example([[1, 2], [2, 1]], [[1, 1], [2, 2]])])
    with pytest.raises(ValueError, match=message):
        layout.encode([Example(question, where="line 9")])


def test_limits_and_rounded_cells_are_refused(tmp_path):
    with pytest.raises(ValueError, match="at most 1,024 distinct symbols"):
        Layout.of([Example([i], [i]) for i in range(2000)])
    with pytest.raises(ValueError, match="at most 16,384 cells"):
        Layout.of([Example([[1] * 200], [[1]] * 200)])
    (path := tmp_path / "p.csv").write_text("question,answer\n1.23457E+15,1\n")
    with pytest.raises(ValueError, match="line 2: a spreadsheet has rounded"):
        read_examples(path)


def random_pairs(count):
    """Grids of several shapes. An answer is its question, with 4 in the place of the blank, 1."""
    rng, ids = np.random.default_rng(0), np.zeros((count, 3, 3), np.int16)
    for grid in ids:
        height, width = rng.integers(1, 4, 2)
        grid[:height, :width] = rng.integers(1, 4, (height, width))
    return Pairs(ids, np.where(ids == 1, 4, ids), np.zeros(count, int))


@pytest.mark.parametrize(
    ("names", "copies"), [(["flips"], 4), (["turns"], 4), (["flips", "turns", "relabel"], 16)]
)
def test_symmetries_keep_answers_right_and_reach_every_copy(names, copies):
    pairs = random_pairs(50)
    symmetries = Symmetries.of(names, pairs)
    moved = symmetries.apply(pairs, np.random.default_rng(0))
    assert (moved.targets == np.where(moved.inputs == 1, 4, moved.inputs)).all()
    canonical = [[symmetries.canonical(x) for x in side.inputs] for side in (pairs, moved)]
    assert canonical[0] == canonical[1]
    one = np.array([[[1, 2, 3], [2, 2, 2], [0, 0, 0]]] * 200)
    batch = pair_batches(Pairs(one, one, np.zeros(200, int)), 200, symmetries=symmetries)
    assert len({str(trimmed(x)) for x in batch(0)["inputs"].numpy()}) == copies
    assert (batch(3)["inputs"] == batch(3)["inputs"]).all()


def test_no_copy_of_a_held_out_question_is_trained_on():
    pairs = random_pairs(500)
    symmetries = Symmetries.of(["flips", "relabel"], pairs)
    train, val = split(pairs, symmetries=symmetries)
    seen, held = ({symmetries.canonical(x) for x in part.inputs} for part in (train, val))
    assert not seen & held and len(held) == len(val) == len(seen | held) // 10
    again = split(pairs[::-1], symmetries=symmetries)[1]
    assert {symmetries.canonical(x) for x in again.inputs} == held
    with pytest.raises(ValueError, match="no pair is left"):
        split(pairs, pairs)
