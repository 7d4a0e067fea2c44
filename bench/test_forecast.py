"""The forecaster against published errors, a volatility model, PatchTST and a `DataLoader`."""

import itertools
import time
from functools import partial

import pytest
import torch

from bench import commands
from bench.memory import peak_mib
from bench.patchtst import train_peer
from experiments import forecast
from fnlab.data.series import demand

ETT = ("--horizon", 96, "--split", "8640,2880,2880")


def test_batches(race, report):
    task = forecast.load_task(forecast.Options(context=336, horizon=96))
    windows, origins = task.windows, task.origins["train"]

    class PerItem(torch.utils.data.Dataset):
        """The same batch from the same prepared arrays, with nothing to do but slice."""

        def __len__(self):
            return len(origins)

        def __getitem__(self, i):
            at = origins[i, 0]
            return {
                "past": torch.tensor(windows.values[at - 336 : at]),
                "future": torch.tensor(windows.known[at : at + 96]),
                "target": torch.tensor(windows.values[at : at + 96, 0]),
            }

    loader = torch.utils.data.DataLoader(PerItem(), 256, shuffle=True, drop_last=True)
    theirs = itertools.chain.from_iterable(itertools.repeat(loader))
    ours = map(windows.batches(origins, 256), itertools.count())
    seconds = race({"gather": partial(next, ours), "DataLoader": partial(next, theirs)})
    report("speed over a DataLoader", seconds["DataLoader"] / seconds["gather"], ">= 50")


def prepare(path):
    start = time.perf_counter()
    forecast.load_task(forecast.Options(data=str(path)))
    return time.perf_counter() - start


def train_briefly(path):
    """Up to the backtest, which is no part of training."""
    forecast.fnlab.train.forecasting.Task.finish = lambda *_: {}
    folder = path.with_name(f"run{time.time_ns()}")
    forecast.train(forecast.Options(data=str(path), output_dir=folder, num_steps=50))


@pytest.mark.long
def test_scaling(once, report, tmp_path, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")
    monkeypatch.setenv("FNLAB_CACHE", str(tmp_path))
    paths = [tmp_path / f"{hours}.csv" for hours in (2000, 50_000, 500_000)]
    for path in paths:
        demand(int(path.stem)).to_csv(path)
    _, small, large = once(lambda: [prepare(path) for path in paths])  # The first warms up.
    report("preparing 3 million values, s", large)
    report("over a tenth of them", large / small, "<= 10")
    for path in paths[1:]:
        report(f"training on {path.stem} rows, MiB", peak_mib(train_briefly, path), "equal")


@pytest.mark.long
def test_built_in(once, report, tmp_path):
    cold = partial(commands.train, FNLAB_CACHE=str(tmp_path / "cache"))
    run, seconds = once(cold, "forecast", tmp_path / "run")
    report("whole process, s", seconds, "<= 180")
    report("compiling, s", run.summary()["compile_seconds"], "<= 45")
    report(
        "CRPS over the linear baseline's",
        run.summary()["test_crps"] / run.summary()["linear_crps"],
        "< 1",
    )


@pytest.mark.long
def test_etth1(once, report, real_data, tmp_path):
    cold = partial(commands.train, FNLAB_CACHE=str(tmp_path / "cache"))
    run, seconds = once(cold, "forecast", tmp_path / "run", "--data", real_data("ETTh1.csv"), *ETT)
    report("whole process, s", seconds, "<= 180")
    targets = {"test_mse": "<= 0.365", "test_mae": "<= 0.390", "coverage_80": "0.76 to 0.84"}
    for name in (*targets, "test_windows", "linear_mse", "linear_mae", "train_seconds"):
        report(name, run.summary()[name], targets.get(name, ""))


@pytest.mark.long
def test_intraday(once, report, real_data, tmp_path):
    run, seconds = once(commands.train, "forecast", tmp_path, "--data", real_data("intraday"))
    summary = run.summary()
    report("whole process, s", seconds)
    report("coverage_80", summary["coverage_80"], "0.76 to 0.84")
    report(
        "CRPS over the volatility baseline's",
        summary["test_crps"] / summary["volatility_crps"],
        "< 1",
    )


@pytest.mark.long
def test_against_patchtst(once, report, real_data, tmp_path):
    """Our time is that of a second whole process, with reading, the ridge fit and the backtest."""
    pytest.importorskip("neuralforecast")
    path = real_data("ETTh1.csv")
    mse, mae, theirs = once(train_peer, path)
    for name in ("first", "second"):
        run, ours = commands.train("forecast", tmp_path / name, "--data", path, *ETT)
    report("PatchTST's MSE", mse)
    report("PatchTST's MAE", mae)
    report("PatchTST's training, s", theirs)
    report("our MSE", run.summary()["test_mse"], "<= theirs")
    report("our MAE", run.summary()["test_mae"], "<= theirs")
    report("our training over theirs", run.summary()["train_seconds"] / theirs, "<= 0.2")
    report("our whole process over their training", ours / theirs)
