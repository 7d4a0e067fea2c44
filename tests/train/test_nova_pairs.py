import json

import numpy as np
import pandas as pd
import pytest
import torch

import fnlab
from fnlab.data.pairs import Example, Layout, read_examples
from fnlab.train.nova.in_memory import write_data
from fnlab.train.nova.mixer_choice import choose_mixer, recipe_for
from fnlab.train.nova.options import chosen_task
from fnlab.train.nova.pair_reasoner import likeliest

GRIDS = (np.random.default_rng(0).random((300, 6, 6)) < 0.1).astype(int)
QUICK = {"width": 16, "batch_size": 4, "max_segments": 2, "eval_segments": 2}


def shifted(grids):
    return np.pad(grids, ((0, 0), (0, 0), (1, 0)))[..., :-1]


@pytest.fixture(autouse=True)
def eager(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FNLAB_JIT", "off")


@pytest.mark.parametrize(
    ("answers", "mixer"),
    [
        (shifted(GRIDS), "local"),
        (GRIDS.max(1, keepdims=True) | GRIDS.max(2, keepdims=True), "axial"),
        (GRIDS.transpose(0, 2, 1), "attention"),
        (GRIDS[:, :2], "attention"),
    ],
)
def test_the_mixer_reaches_the_cells_that_decide_the_answer(answers, mixer):
    examples = [Example(q.tolist(), a.tolist()) for q, a in zip(GRIDS, answers, strict=True)]
    layout = Layout.of(examples)
    assert choose_mixer(layout, layout.encode(examples)) == mixer


@pytest.mark.parametrize(("side", "lr"), [(6, 0.01), (15, 0.01), (22, 0.005), (64, 0.003)])
def test_larger_grids_get_a_lower_rate(side, lr):
    grid = np.eye(side, dtype=int).tolist()
    assert recipe_for("local", Layout.of([Example(grid, grid)]))["lr"] == lr


def test_restarts_that_could_never_happen_are_refused():
    with pytest.raises(ValueError, match="none would restart"):
        fnlab.train_model("nova", {"inputs": GRIDS, "outputs": GRIDS}, restart_every=2, **QUICK)


def test_a_local_rule_is_learned_and_holds_on_larger_grids(tmp_path):
    data = {"inputs": GRIDS, "outputs": shifted(GRIDS)}
    model = fnlab.train_model("nova", data, num_steps=60, lr=0.02, output_dir="run", **QUICK)
    assert model.summary["solved"] == max(model.evaluate()["solved_by_segments"].values()) == 1
    larger = GRIDS.reshape(-1, 9, 12)[:5]
    assert (model.solve(larger) == shifted(larger)).mean() > 0.98
    assert all((tmp_path / "run" / name).exists() for name in ("filling.png", "accuracy.png"))


def test_solve_writes_the_answers_that_evaluate_scores(command, tmp_path):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abc"), rng.integers(2, 6))) for _ in range(200)]
    pd.DataFrame({"question": words, "answer": [x[:2] for x in words]}).to_csv("p.csv")
    options = [f"--{name}={value}" for name, value in QUICK.items()]
    command("nova", "--data", "p.csv", "--output_dir", "run", "--num_steps", 30, *options)
    (tmp_path / "questions.txt").write_text("\n".join(words))
    answers = command("nova", "solve", "run", "--data", "questions.txt").splitlines()
    right = np.mean([answer == x[:2] for answer, x in zip(answers, words, strict=True)])
    assert command("nova", "evaluate", "run", "--data", "p.csv")["solved"] == right > 0.2


def test_a_resumed_run_equals_an_uninterrupted_one():
    data = list(zip(GRIDS[:40, :4], GRIDS[:40, :4], strict=True))
    options = QUICK | {"symmetries": ["flips", "turns"], "num_steps": 4, "save_every": 2}
    whole = fnlab.train_model("nova", data, output_dir="a", **options)
    checkpoint = min((whole.path / "checkpoints").glob("*2.msgpack"))
    resumed = fnlab.train_model("nova", resume=checkpoint, output_dir="b")
    torch.testing.assert_close(resumed.params, whole.params, atol=0, rtol=0)
    tuned = fnlab.train_model("nova", data[:20], init_from=whole, num_steps=1, lr=1e-9)
    torch.testing.assert_close(tuned.params, whole.params)


def test_arc_trains_on_demonstrations_and_answers_test_inputs(command, tmp_path):
    (tmp_path / "arc").mkdir()
    for i in range(3):
        pairs = [{"input": [[i, j]], "output": [[j], [i]]} for j in range(4)]
        task = json.dumps({"train": pairs[:3], "test": pairs[3:]})
        (tmp_path / ("arc" if i < 2 else "") / f"{i}.json").write_text(task)
    model = fnlab.train_model("nova", "arc", num_steps=2, output_dir="run", **QUICK)
    assert model.evaluate()["pairs"] == 2
    answers = command("nova", "solve", "run", "--data", "arc").splitlines()
    assert [np.ndim(json.loads(line)) for line in answers] == [2, 2]
    with pytest.raises(ValueError, match="only the ARC tasks whose demonstrations"):
        model.solve("2.json")


def test_every_way_to_give_pairs_in_memory_reads_alike(tmp_path):
    x, y = torch.tensor(GRIDS[:5]), torch.tensor(GRIDS[5:10])
    for data in ((x, y), torch.utils.data.TensorDataset(x, y), zip(x, y, strict=True)):
        examples = read_examples(write_data(data, tmp_path))
        assert [example[:2] for example in examples] == [*zip(x.tolist(), y.tolist(), strict=True)]
    gap = pd.DataFrame({"question": ["12", "13", "14"], "answer": ["21", "31", None]})
    assert read_examples(write_data(gap, tmp_path))[2].answer is None


def test_sentences_in_memory_can_be_pairs_or_text(tmp_path):
    pair = ("jump twice and walk", "JUMP JUMP WALK")
    assert read_examples(write_data([pair], tmp_path))[0][:2] == pair
    for data in (pd.DataFrame({"text": pair}), [{"text": x} for x in pair]):
        assert chosen_task({"data": write_data(data, tmp_path)}) == "text"


def test_the_lines_of_one_drawn_grid_are_not_answered_one_by_one(tmp_path):
    drawn = ["\n".join("".join(map(str, row)) for row in grid) for grid in GRIDS[:20]]
    model = fnlab.train_model("nova", [(x, x) for x in drawn], mixer="local", num_steps=1, **QUICK)
    assert model.solve(drawn[:1])[0].count("\n") == 5
    (tmp_path / "grid.txt").write_text(drawn[0])
    with pytest.raises(ValueError, match="each question is a single row"):
        model.solve("grid.txt")


def test_an_answer_is_always_a_rectangle():
    ids = torch.tensor([[[1, 2, 0, 1], [2, 0, 1, 0], [0, 1, 0, 0]]])
    logits = torch.nn.functional.one_hot(ids, 3) + torch.tensor([0, 0, 0.5])
    assert likeliest(logits).tolist() == [[[1, 2, 0, 0], [2, 2, 0, 0], [0, 0, 0, 0]]]
