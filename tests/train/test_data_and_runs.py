"""A run's files never become its data, and its validation data is never trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fnlab
from tests.train import trainers


@pytest.mark.parametrize("system", ["agent", "iris", "forecast"])
def test_a_run_in_the_folder_of_its_data_resumes(command, system):
    name, *options = trainers.OPTIONS[system].split()
    trainers.write_data(system)
    here = "--data", trainers.DATA, "--num_steps", 1
    command(name, *options, *here, "--output_dir", trainers.DATA / "earlier")
    command(name, *options, *here, "--output_dir", trainers.DATA)
    command(name, "--output_dir", trainers.DATA, "--resume", "--num_steps", 2)
    runs = fnlab.Run(trainers.DATA), fnlab.Run(trainers.DATA / "earlier")
    assert runs[0].summary()["step"] == 2
    assert runs[0].config()["data_digest"] == runs[1].config()["data_digest"]


@pytest.mark.parametrize("system", ["agent", "sudoku"])
def test_validating_on_a_copy_of_the_data_is_refused(command, system):
    arguments = trainers.arguments(system)
    with pytest.raises(SystemExit, match="leave out --val_data"):
        command(*arguments, "--val_data", shutil.copy(arguments[-1], "copy.txt"))


def test_a_run_is_scored_and_resumed_on_the_split_that_its_config_records(command):
    rng = np.random.default_rng(0)
    documents = ["".join(rng.choice(list("abc "), 99)) for _ in range(10)] * 3
    Path("text.jsonl").write_text("\n".join(map(json.dumps, documents)))
    command(*trainers.OPTIONS["agent"].split(), "--data", "text.jsonl", "--num_steps", 1)
    run = fnlab.Run("runs/agent-1")
    assert command("agent", "evaluate", run.folder)["tokens"] == 99
    run.write("config.json", {k: x for k, x in run.config().items() if k != "split_by"})
    command("agent", "--output_dir", run.folder, "--resume", "--num_steps", 2)
    assert command("agent", "evaluate", run.folder)["tokens"] == 299


@pytest.mark.parametrize(("system", "steps"), [("iris", 3), ("nova", 3), ("sudoku", 12)])
def test_a_diverged_run_is_not_read(command, system, steps):
    name, *options = trainers.arguments(system)
    too_fast = "--lr", 100, "--warmup_steps", 0, "--num_steps", steps
    command(name, *options, *too_fast, "--output_dir", "run")
    with pytest.raises(SystemExit, match="had diverged"):
        command(name, "evaluate", "run")


def test_text_that_was_sampled_into_a_run_is_not_data(command, tmp_path):
    name, *args, data = trainers.arguments("agent")
    run = Path(data).parent / "run"
    command(name, *args, run.parent, "--num_steps", 1, "--output_dir", run)
    command(name, "sample", run, "--max_tokens", 5, "--out", run / "sample.txt")
    assert "Resuming from step 1" in command(name, "--output_dir", run, "--resume")


@pytest.mark.parametrize("system", ["agent", "sudoku"])
def test_a_folder_of_splits_is_scored_on_its_held_out_part(command, system):
    name, *options, data = trainers.arguments(system)
    Path("set").mkdir()
    shutil.copy(data, "set/train.txt")
    lines = Path(trainers.write_data("sudoku", variant=20)).read_text().splitlines(keepends=True)
    Path("set/test.txt").write_text("".join(lines[:3]))
    command(name, *options, "set", "--val_data", "set", "--num_steps", 1, "--output_dir", "run")
    scores = command(name, "evaluate", "run", "--data", "set/test.txt")
    assert command(name, "evaluate", "run", "--data", "set") == scores
    assert command(name, "evaluate", "run") == scores
