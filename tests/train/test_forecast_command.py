import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fnlab
from experiments.forecast import main
from fnlab.data.series import demand

QUICK = ("--num_steps", 4, "--batch_size", 8, "--width", 12, "--layers", 1, "--context", 48)


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    """Tracing takes longer than these few steps."""
    monkeypatch.setenv("FNLAB_JIT", "off")


@pytest.fixture
def train(command):
    def run(table, *args, folder="run"):
        table.to_csv("data.csv")
        command("forecast", "--data", "data.csv", "--output_dir", folder, *QUICK, *args)
        return fnlab.Run(folder).summary()

    return run


@pytest.fixture
def predict(command):
    def run(*args, folder="run", data="data.csv"):
        command("forecast", "predict", folder, "--data", data, "--out", "out.csv", *args)
        return pd.read_csv("out.csv", parse_dates=["time"])

    return run


@pytest.fixture
def warned(command, capsys):
    def run(*args):
        main(list(args))
        return capsys.readouterr().err

    return run


def test_a_run_is_scored_moved_and_predicts(train, predict, command):
    table = demand(824).iloc[:, :2].bfill().set_axis(["=SUM(A1)", r"$\x$ [red]"], axis=1)
    summary = train(table[:800], "--split", "500,150,150")
    assert summary["test_windows"] == 150 - 24 + 1
    assert summary["test_crps"] < 1.05 * min(summary["linear_crps"], summary["ets_crps"])
    assert summary["test_crps"] < summary["naive_crps"] / 2
    assert {"forecast.png", "calibration.png", "backtest.csv"} <= {
        f.name for f in Path("run").iterdir()
    }

    scores = ((table - table[:500].mean()) / table[:500].std(ddof=0)).to_numpy()
    errors = np.array([scores[t : t + 24] - scores[t - 24 : t] for t in range(650, 777)])
    assert summary["seasonal_naive_mse"] == pytest.approx(np.mean(errors**2), rel=1e-5)
    mase = abs(errors).mean((0, 1)) / abs(scores[24:500] - scores[:476]).mean(0)
    written = pd.read_csv("run/backtest.csv").query("forecaster == 'seasonal_naive'")
    np.testing.assert_allclose(written["mase"], mase, rtol=1e-5)
    evaluated = command("forecast", "evaluate", "run")
    assert evaluated == pytest.approx({name: summary[name] for name in evaluated})

    shutil.move("run", "moved")
    shutil.move("data.csv", "new.csv")
    found = predict(folder="moved", data="new.csv")
    assert found["series"].unique().tolist() == ["'=SUM(A1)", r"$\x$ [red]"]
    assert found["time"].tolist() == 2 * table.index[800:].tolist()
    truth = table[800:].to_numpy().T.ravel()
    assert np.mean(abs(found["mean"] / truth - 1)) < 0.2
    assert (np.diff(found.filter(like="q0")) > 0).all()


def test_the_test_rows_change_predictions_and_no_backtest(train, predict):
    table = demand(400).iloc[:, :2]
    table.to_csv("same.csv")
    train(table)
    table.iloc[340:] *= -50
    train(table, folder="other")
    backtests = (fnlab.load_model(folder).backtest("same.csv") for folder in ("run", "other"))
    pd.testing.assert_frame_equal(*backtests, check_exact=True)
    first, second = (fnlab.load_model(folder).params for folder in ("run", "other"))
    changed = {name for name in first if not torch.equal(first[name], second[name])}
    assert {"refit.linear.weight", "refit.combiner.head"} <= changed
    assert all(name.startswith("refit.") for name in changed)


def test_a_resumed_run_is_the_uninterrupted_one(train, command, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "trace")
    summary = train(demand(300), "--save_every", 2, "--loss", "quantile")
    command(
        "forecast", "--resume", "run/checkpoints/step_000000002.msgpack", "--output_dir", "again"
    )
    again = fnlab.Run("again")
    torch.testing.assert_close(
        again.load()["params"], fnlab.Run("run").load()["params"], rtol=0, atol=0
    )
    assert again.summary()["test_crps"] == summary["test_crps"]
    forecasts = (fnlab.load_model(folder).predict() for folder in ("run", "again"))
    pd.testing.assert_frame_equal(*forecasts, check_exact=True)


def test_known_covariates_move_the_forecast(train, predict):
    rng, days = np.random.default_rng(0), pd.date_range("2022-01-01", periods=414, name="day")
    offer = rng.random(414) < 0.2
    table = pd.DataFrame({"sales": 100 + 40 * offer + rng.normal(0, 2, 414), "offer": offer}, days)
    train(table[:400], "--future_covariates", "offer")
    with pytest.raises(SystemExit, match=r"offer.*--future"):
        predict()
    table[["offer"]][400:].to_csv("future.csv")
    found = predict("--future", "future.csv")
    np.testing.assert_allclose(found["mean"], 100 + 40 * offer[400:], atol=3)


def test_stores_are_told_apart_and_one_that_ended_is_named(train, predict, warned):
    rng, days = np.random.default_rng(0), pd.date_range("2023-01-01", periods=304, name="date")
    table = pd.concat(
        pd.DataFrame({"shop no": k, "promo": rng.integers(0, 2, 304)}, days) for k in "ab"
    )
    table["sales"] = 100 + 50 * table["promo"] + rng.normal(0, 2, 608)
    past, future = table[table.index < days[300]], table[table.index >= days[300]].iloc[:, :2]
    train(past, "--future_covariates", "promo", "--horizon", 4)
    future.to_csv("both.csv")
    future[4:].to_csv("b.csv")
    past[300:].to_csv("alone.csv")
    pd.concat([past[:250], past[300:]]).to_csv("ended.csv")
    expected = predict("--future", "both.csv")[4:].reset_index(drop=True)
    for data, coming in [("alone", "both"), ("data", "b"), ("ended", "both")]:
        found = predict("--future", f"{coming}.csv", data=f"{data}.csv")
        pd.testing.assert_frame_equal(found, expected, rtol=1e-4)
        said = warned("predict", "run", "--data", f"{data}.csv", "--future", f"{coming}.csv")
        assert ("Skipped a" in said) == (data != "alone")


def test_what_may_mislead_is_said(predict, command, warned):
    table = demand(300).iloc[:, :2].melt(var_name="site", ignore_index=False)
    table[:-50].assign(remark="ok").to_csv("data.csv")
    said = command("forecast", "--data", "data.csv", "--output_dir", "run", *QUICK)
    assert "Ignored columns: remark" in said and "--missing zero" in said
    assert list(predict("--quantiles", "0.1,0.9"))[3:] == ["q0.1", "q0.9"]
    assert "bakery ends early" in warned("predict", "run")
    assert not warned("evaluate", "run")
    assert "The run trained on" in warned("evaluate", "run", "--split", "0.4,0.1,0.2")


def test_prices_are_predicted_across_a_weekend(train, predict):
    times = pd.date_range(
        "2023-11-01", "2024-03-12", freq="30min", tz="America/New_York", name="time"
    )
    times = times[(times.day_of_week < 5) & (times.hour >= 10) & (times.hour < 16)].tz_convert(
        "UTC"
    )
    table = pd.DataFrame(
        {"close": 50 * np.exp(np.random.default_rng(0).normal(0, 0.002, len(times)).cumsum())},
        times,
    )
    summary = train(table[:-14])
    assert 0.7 < summary["coverage_80"] < 0.9
    assert summary["test_crps"] == pytest.approx(summary["volatility_crps"], rel=0.1)
    found = predict()
    assert found["time"].tolist() == times[-14:-8].tolist()
    widths = np.log(found["q0.9"] / found["q0.1"])
    np.testing.assert_allclose(widths, 2 * 1.28 * 0.002 * np.sqrt(np.arange(1, 7)), rtol=0.3)


MONTHS = pd.date_range("2000-01-01", periods=240, freq="MS", name="month")


def test_a_constant_and_a_line_are_continued(train, predict):
    summary = train(pd.DataFrame({"flat": 7.0, "line": 1e12 * np.arange(240)}, MONTHS))
    assert None not in summary.values()
    found = predict().set_index("series")
    np.testing.assert_allclose(found.loc["flat", "mean"], 7)
    np.testing.assert_allclose(found.loc["line", "mean"], 1e12 * np.arange(240, 252), rtol=1e-3)


def test_rare_events_get_their_rate_and_nothing_below_zero(train, predict):
    events = 1e-9 * (np.random.default_rng(0).random((240, 9)) < 0.1)
    train(pd.DataFrame(events, MONTHS))
    found = predict()
    assert found["mean"].mean() == pytest.approx(events[-48:].mean(), rel=0.2, abs=0)
    assert found["q0.05"].min() == 0


def test_an_input_is_never_overwritten(train, command):
    train(demand(300))
    before = Path("data.csv").read_bytes()
    with pytest.raises(SystemExit, match="would change the data"):
        command("forecast", "predict", "run", "--data", "data.csv", "--out", "run/../data.csv")
    assert Path("data.csv").read_bytes() == before
    for name in ("config.json", "backtest.csv", "checkpoints/step_000000004.msgpack"):
        with pytest.raises(SystemExit, match="is not a forecast"):
            command("forecast", "predict", "run", "--out", f"run/{name}")
    for _ in range(2):
        command("forecast", "predict", "run", "--out", "run/next.csv")


def test_the_options_load_without_torch_or_pandas():
    code = "import sys, experiments.forecast; sys.exit(bool({'torch', 'pandas'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
