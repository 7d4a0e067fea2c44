import pytest

import fnlab
from fnlab.data import sudoku

TEXT = ("--width", 16, "--context", 16)
GRIDS = ("--width", 8, "--batch_size", 4, "--eval_segments", 3, "--max_segments", 3)


@pytest.fixture
def puzzles(tmp_path):
    (tmp_path / "p.txt").write_text(sudoku.to_lines(sudoku.load_puzzles().grids[:30]))
    return "p.txt"


@pytest.mark.parametrize(
    "recipe",
    [
        ("--stablemax", "--ema_decay", 0.5, "--lr", 0.05),
        ("--config", "reference", "--warmup_steps", 5, "--lr", 0.03, "--max_segments", 2),
    ],
    ids=["default", "reference"],
)
def test_text_is_learned_scored_and_sampled(command, tmp_path, recipe):
    (tmp_path / "t.txt").write_text("abcdefg " * 500)
    command("nova", "--data", "t.txt", "--output_dir", "run", "--epochs", 2, *TEXT, *recipe)
    summary = fnlab.Run("run").summary()
    assert summary["step"] == round(2 * (3600 // 16) / 12)
    assert len(summary["loss_by_segment"]) == 2
    assert command("nova", "evaluate", "run")["val_loss"] == summary["val_loss"] < 2
    greedy = ("--prompt", "abc", "--temperature", 0, "--max_tokens", 20)
    assert command("nova", "sample", "run", *greedy).startswith("abcdefg abcdefg abc")
    with pytest.raises(SystemExit, match="trained on text"):
        command("nova", "solve", "run", "--data", "t.txt")


def test_puzzles_are_recognised_trained_on_and_answered(command, puzzles, tmp_path, capsys):
    command("nova", "--data", puzzles, "--output_dir", "run", "--num_steps", 4, *GRIDS)
    command("nova", "--output_dir", "run", "--resume", "--num_steps", 5)
    scores, summary = command("nova", "evaluate", "run"), fnlab.Run("run").summary()
    assert scores == {name: summary[name] for name in scores if name != "puzzles"} | {"puzzles": 3}
    assert all((tmp_path / "run" / name).exists() for name in ("filling.png", "accuracy.png"))

    from experiments.nova import main

    main(["solve", "run", "--data", puzzles, "--out", "a.txt"])
    lines = (tmp_path / "a.txt").read_text().splitlines()
    assert len(lines) == 30 and all(len(x) == 81 and set(x) <= set("123456789") for x in lines)
    assert "0 of 30 answers keep the rules" in (said := capsys.readouterr().err)
    assert "breaks them: 1 2 3" in said
    with pytest.raises(SystemExit, match="exists"):
        command("nova", "solve", "run", "--data", puzzles, "--out", puzzles)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--task", "text", "--mixer", "mlp"], "text needs attention"),
        (["--mixer", "local"], "the mixer for Sudoku must be one of"),
        (["--symmetries", "flips"], "are for pairs, not for sudoku"),
        (["--task", "pairs"], "has no built-in data"),
        (["--max_segments", 0], "at least 1"),
        (["--task", "text", "--restart_every", 4], "not for text"),
        (["--halting", "none", "--restart_every", 4], "needs a halting value"),
        (["--lr", "None"], "needs a number"),
        (["--task", "sudoku", "--config", "reference"], "there is no preset reference"),
        (["--task", "sudoku", "--batch_size", 5000], "there are only"),
    ],
)
def test_bad_options(command, args, message):
    with pytest.raises(SystemExit, match=message):
        command("nova", *args)


@pytest.mark.parametrize("length", [("--num_steps", 3), ("--sweep", "num_steps=3,4")])
def test_epochs_and_steps_together_are_refused(command, length):
    with pytest.raises(SystemExit, match="--epochs takes the place of --num_steps"):
        command("nova", "--output_dir", "run", "--epochs", 2, *length)
