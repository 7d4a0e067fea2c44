"""Commands neither pass off a diverged run as a healthy one, nor rank what is not comparable."""

from pathlib import Path

import pandas as pd
import pytest

import fnlab
from tests.train import trainers

TOO_FAST = "--lr", 100, "--warmup_steps", 0, "--num_steps", 3


READERS = {
    "agent": ["sample"],
    "ternary": ["sample", "export", "finetune"],
    "nova": ["sample"],
    "sudoku": ["solve --data puzzles.txt"],
    "iris": ["sample"],
}


@pytest.mark.parametrize("system", READERS)
def test_no_command_reads_a_run_that_exploded(command, system):
    name, *args = trainers.arguments(system)
    command(name, *args, *TOO_FAST, "--output_dir", "run")
    assert "loss" in fnlab.Run("run").summary()["unhealthy"]
    for reader, *options in map(str.split, ["evaluate", *READERS[system]]):
        with pytest.raises(SystemExit, match=r"diverged at step 3 .* no healthy checkpoint"):
            command(name, reader, "run", *options)


def test_a_diverged_forecaster_falls_back_on_its_linear_path(command):
    command(*trainers.arguments("forecast"), *TOO_FAST, "--output_dir", "run")
    summary = fnlab.Run("run").summary()
    assert summary["unhealthy"] and summary["test_mse"] == pytest.approx(summary["linear_mse"])
    command("forecast", "predict", "run", "--out", "finished.csv")
    Path("run/summary.json").unlink()
    command("forecast", "predict", "run", "--out", "unfinished.csv")
    finished, unfinished = (pd.read_csv(f"{x}.csv")["mean"] for x in ("finished", "unfinished"))
    assert list(unfinished) == pytest.approx(list(finished))


def test_a_sweep_over_the_loss_ranks_by_crps_on_the_validation_split(command):
    args = *trainers.arguments("forecast"), "--num_steps", 2, "--output_dir", "all"
    command(*args, "--sweep", "loss=student_t,mse")
    summary = fnlab.Run("all").summary()
    scores = [member["val_crps"] for member in summary["members"]]
    assert summary["ranked_by"] == "val_crps" and scores == sorted(scores)


def test_members_on_different_data_are_ranked_together_only_on_one_validation_set(command):
    first, second, third = (trainers.write_data("agent", variant) for variant in range(3))
    args = *trainers.OPTIONS["agent"].split(), "--num_steps", 1, "--sweep", f"data={first},{second}"
    assert "cannot be ranked across data" in command(*args, "--output_dir", "apart")
    assert fnlab.Run("apart").summary()["ranked_by"] is None
    Path(third).write_text("a lazy dog sleeps. " * 20)
    command(*args, "--output_dir", "together", "--val_data", third)
    assert fnlab.Run("together").summary()["ranked_by"] == "val_loss"


def test_forecast_keeps_an_input_that_has_the_name_of_a_result(command):
    Path("proj").mkdir()
    Path(trainers.write_data("forecast")).rename("proj/backtest.csv")
    for name in ("loss.png", "forecast.png", "calibration.png"):
        Path("proj", name).write_text("mine")
    Path("proj/next.csv").write_text("series,time,mean\nmine,1,2\n")
    before = {path: path.read_bytes() for path in Path("proj").iterdir()}
    args = *trainers.OPTIONS["forecast"].split(), "--data", "proj/backtest.csv"
    command(*args, "--output_dir", "proj", "--num_steps", 1)
    command("forecast", "--output_dir", "proj", "--resume", "--num_steps", 2)
    with pytest.raises(SystemExit, match="is not a forecast"):
        command("forecast", "predict", "proj", "--out", "proj/next.csv")
    with pytest.raises(SystemExit, match="is not a file of sizes"):
        command("size", "--configs", "nano", "--out", "proj/next.csv")
    assert {path: path.read_bytes() for path in before} == before
    assert [path.name for path in Path("proj").glob("backtest-*")] == ["backtest-2.csv"]
