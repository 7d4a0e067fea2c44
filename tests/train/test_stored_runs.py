"""Runs that release 0.1.0 wrote still score the same, generate and resume."""

import json
import shutil
from pathlib import Path

import pytest

import fnlab
from fnlab.train import precisions

STORED = Path(__file__).with_name("release_0_1_0")
SCORES = json.loads((STORED / "scores.json").read_text())
STEPS = 12


@pytest.fixture(autouse=True)
def copied(tmp_path, monkeypatch):
    """The runs are in the working folder, and new runs would train in bf16."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for name in SCORES:
        run = fnlab.Run(tmp_path / name)
        shutil.copy(run.path(STEPS), run.best)
    monkeypatch.setattr(precisions, "cpu_has_bf16", lambda: True)


def system(run):
    return run.partition("-")[0]


@pytest.mark.parametrize("run", SCORES)
def test_a_run_evaluates_to_its_recorded_scores(command, run):
    scores = command(system(run), "evaluate", run, "--device", "cpu")
    assert {name: scores[name] for name in SCORES[run]} == pytest.approx(SCORES[run], rel=1e-4)


@pytest.mark.parametrize("run", ["agent", "ternary", "nova-text"])
def test_a_language_model_samples(command, run):
    text = command(system(run), "sample", run, "--prompt", "the ", "--max_tokens", 5)
    assert text.startswith("the ") and len(text) > len("the \n")


def test_the_others_draw_solve_and_predict(command):
    command("iris", "sample", "iris", "--prompt", "red", "--num", 2, "--steps", 1, "--out", "drawn")
    assert len(list(Path("drawn").glob("*.png"))) == 2
    answers = command("nova", "solve", "nova-sudoku", "--data", "data/puzzles.txt").split()
    assert [len(answer) for answer in answers] == [81] * 24
    rows = command("forecast", "predict", "forecast").splitlines()[1:]
    assert [float(row.split(",")[2]) for row in rows] == pytest.approx([1000] * 4, abs=150)


@pytest.mark.parametrize("run", SCORES)
def test_a_run_resumes_in_fp32_on_its_own_split(command, run):
    resume = system(run), "--output_dir", run, "--resume", "--device", "cpu"
    with pytest.raises(SystemExit, match="precision was auto and is now bf16"):
        command(*resume, "--precision", "bf16")
    before, pictures = fnlab.Run(run).config(), list(Path(run).glob("*.png"))
    assert f"Resuming from step {STEPS}" in command(*resume, "--num_steps", STEPS + 1)
    after = fnlab.Run(run).config()
    assert after["precision"] == "fp32"
    assert after.get("val_digest") == before.get("val_digest")
    assert [row["step"] for row in fnlab.Run(run).metrics()] == [STEPS, STEPS + 1]
    # The files that the run wrote before are recognised, so no new one needs another name.
    assert all(path.exists() for path in pictures) and not list(Path(run).glob("*-2.*"))
