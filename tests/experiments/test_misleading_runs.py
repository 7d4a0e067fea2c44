"""Commands neither pass off a diverged run as a healthy one, nor rank what is not comparable."""

from pathlib import Path

import pandas as pd
import pytest

import fnlab
from fnlab.train import DivergedError
from tests.experiments import trainers

TOO_FAST = "--lr", 100, "--warmup_steps", 0, "--num_steps", 3


@pytest.mark.parametrize("system", ["agent", "nova", "sudoku", "iris"])
def test_a_run_that_explodes_says_so_and_has_no_healthy_checkpoint(command, system):
    command(*trainers.arguments(system), *TOO_FAST, "--output_dir", "run")
    assert "val_loss" in fnlab.Run("run").summary()["unhealthy"]
    with pytest.raises(DivergedError, match="no healthy checkpoint"):
        fnlab.Run("run").load_healthy()


def test_no_command_reads_a_diverged_language_model(command):
    command(*trainers.arguments("agent"), *TOO_FAST, "--output_dir", "agent")
    command(*trainers.arguments("ternary"), *TOO_FAST, "--output_dir", "ternary")
    readers = [(name, x) for name in ("agent", "ternary") for x in ("sample", "evaluate")]
    for name, reader in [*readers, ("ternary", "export"), ("ternary", "finetune")]:
        with pytest.raises(SystemExit, match=f"{name} had diverged at step 3"):
            command(name, reader, name)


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
