"""Counts, dirty histories, ragged ends, categories and holidays, through `train_model`."""

import holidays
import numpy as np
import pandas as pd
import pytest
import torch

import fnlab
from fnlab.train.forecasting import training
from fnlab.train.forecasting.calibration import Calibration
from fnlab.train.forecasting.forecaster import REFITTED
from fnlab.train.forecasting.options import ForecastOptions

QUICK = {"num_steps": 2, "batch_size": 8, "width": 6, "heads": 1, "layers": 1, "output_dir": "run"}


@pytest.fixture(autouse=True)
def eager_and_without_pictures(tmp_path, monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")
    monkeypatch.chdir(tmp_path)
    for name in ("plot_fans", "plot_calibration"):
        monkeypatch.setattr(training, name, lambda *args: None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_counts_get_whole_quantiles_that_cover(rng):
    counts = (rng.random((200, 8)) < 0.2) * (1 + rng.poisson(3, (200, 8)))
    frame = pd.DataFrame(counts, pd.date_range("2023-01-01", periods=200, name="ds"))
    model = fnlab.train_model("forecast", frame, horizon=3, context=14, **QUICK)
    found = model.predict()
    assert (found.filter(like="q0") % 1 == 0).all(axis=None) and (found["q0.5"] == 0).all()
    assert found["q0.95"].median() == pytest.approx(np.quantile(counts, 0.95), abs=1)
    busy = model.predict(frame * 20)  # Pooling does not pull an unlike series to the others.
    assert busy["mean"].mean() > 12 * found["mean"].mean()
    assert model.summary["coverage_50"] == pytest.approx(0.5, abs=0.06)
    assert model.summary["test_crps"] < 0.85 * model.summary["linear_crps"]


def test_ragged_series_are_all_scored_and_one_bad_value_moves_nothing(rng):
    frame = pd.concat(
        pd.DataFrame(
            {
                "unique_id": i,
                "ds": pd.date_range(f"{1980 + 3 * i}", periods=80, freq="MS"),
                "y": 100 + 20 * np.sin(np.arange(80) * np.pi / 6) + rng.normal(size=80),
            }
        )
        for i in range(4)
    ).reset_index(drop=True)
    model = fnlab.train_model("forecast", frame, horizon=4, **QUICK)
    assert model.summary["test_series"] == 4
    dirty = frame.copy()
    dirty.loc[[30, 150, 239, 315], "y"] = [1e9, -9999, 700, 0]
    clean, found = (model.predict(x, convention="nixtla") for x in (frame, dirty))
    np.testing.assert_allclose(found["mean"], clean["mean"], atol=1.5)

    past = model.backtest(frame, windows=2, step=3, convention="nixtla")
    joined = past.merge(frame, on=["unique_id", "ds"])
    assert len(joined) == 4 * 2 * 4 and joined["y_x"].equals(joined["y_y"])
    assert (past["cutoff"] < past["ds"]).all() and (past["theta"] - past["y"]).abs().mean() < 2


def test_a_category_decides_a_promotions_effect_and_holidays_count(rng):
    days = pd.date_range("2022-07-01", "2023-07-07")
    closed = np.array([day in holidays.US(years=[2022, 2023]) for day in days.date])
    frame = pd.concat(
        pd.DataFrame({"unique_id": f"p{i}", "ds": days, "kind": ("soda", "salt")[i % 2]})
        for i in range(4)
    ).reset_index(drop=True)
    frame["promo"] = (rng.random(len(frame)) < 0.15) * 1
    lift = 1 + frame["promo"] * (frame["kind"] == "soda")
    frame["mean"] = np.repeat([30, 60, 200, 90], len(days)) * lift * np.tile(1 - closed / 2, 4)
    frame["y"] = frame["mean"] * rng.lognormal(0, 0.03, len(frame))
    past, future = frame[frame["ds"] < "2023-07-01"], frame[frame["ds"] >= "2023-07-01"]
    roles = {"future_covariates": "promo", "static_covariates": "kind", "holidays": "US"}
    options = {"horizon": 7, "context": 14} | roles | QUICK
    model = fnlab.train_model("forecast", past.drop(columns="mean"), **options)
    found = model.predict(future=future[["unique_id", "ds", "promo"]])
    np.testing.assert_allclose(found["mean"], future["mean"], rtol=0.05)


def test_an_exchanges_holidays_are_not_predicted(rng):
    days = pd.bdate_range("2023-06-01", "2023-12-31", name="date")
    days = days[[day not in holidays.NYSE(years=2023) for day in days.date]]
    frame = pd.DataFrame({"close": 50 * np.exp(rng.normal(0, 0.01, len(days)).cumsum())}, days)
    model = fnlab.train_model("forecast", frame[:-5], horizon=5, holidays="NYSE", **QUICK)
    assert model.predict()["time"].tolist() == days[-5:].tolist()
    with pytest.raises(ValueError, match="no holidays for Narnia"):
        fnlab.train_model("forecast", frame, holidays="Narnia")


@pytest.mark.parametrize(
    ("rows", "members", "combines"), [(99, None, True), (100, None, False), (100, 2, True)]
)
def test_long_series_get_a_combiner_only_on_request(rng, monkeypatch, rows, members, combines):
    monkeypatch.setattr(training, "LONG_SERIES", 100)
    days = pd.date_range("2023-01-01", periods=rows + 20, name="ds")
    pd.DataFrame({"y": rng.normal(size=len(days))}, days).to_csv("y.csv")
    options = ForecastOptions(data="y.csv", split=f"{rows},10,10", horizon=2, members=members)
    assert bool(training._combining(options, training.load_task(options))) == combines


def test_overfitting_a_short_series_is_not_called_divergence(rng):
    frame = pd.DataFrame({"y": rng.normal(size=60)}, pd.date_range("2024", periods=60, name="ds"))
    options = {"num_steps": 80, "width": 24, "dropout": 0, "lr": 0.03, "weight_decay": 0}
    summary = fnlab.train_model("forecast", frame, members=0, **QUICK | options).summary
    assert summary["val_loss"] > 3 * summary["first_100_loss"] and "unhealthy" not in summary


def test_held_out_rows_decide_nothing_about_the_training_rows(rng):
    days = pd.date_range("2023-01-01", periods=200, name="ds")
    frame = pd.DataFrame(
        {"y": rng.normal(20, 1, 200), "sky": rng.choice(["sun", "rain"], 200)}, days
    )
    frame["level"] = 1.0
    frame.iloc[:10, 0], frame.iloc[50, 0] = 0, 99  # A launch and a code.
    other = frame.copy()
    other.iloc[150:160, 0], other.iloc[170, 0] = 0, 100  # These would make both look real.
    other.iloc[150:, 1], other.iloc[150:, 2] = "snow", 2.0
    tasks = []
    for name, table in {"a.csv": frame, "b.csv": other}.items():
        table.to_csv(name)
        tasks.append(
            training.load_task(ForecastOptions(data=name, past_covariates=("sky", "level")))
        )
    assert tasks[0].preparation == tasks[1].preparation
    assert np.isnan(tasks[0].panel.values[[0, 50], 0]).all()
    first, second = (task.inputs.batch(task.origins["train"]) for task in tasks)
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def test_the_transformer_that_predicts_has_trained_on_the_latest_rows(rng, monkeypatch):
    monkeypatch.setattr(training, "MIN_SHARE_TO_REFIT", 0)
    y = np.where(np.arange(300) < 200, 1, 5) * rng.normal(size=300)
    frame = pd.DataFrame({"y": y}, pd.date_range("2023-01-01", periods=300, name="ds"))
    options = QUICK | {"num_steps": 20, "warmup_steps": 0, "horizon": 2, "context": 8}
    model = fnlab.train_model("forecast", frame, members=0, **options)
    model.final_calibration = Calibration()  # It trusts the transformer fully.
    found, scores = model.predict(), model.evaluate()
    (model.path / REFITTED).unlink()
    without = model.predict()
    assert model.evaluate() == scores and not np.allclose(found["mean"], without["mean"])
    np.testing.assert_allclose(*(x["q0.9"] - x["mean"] for x in (found, without)), rtol=1e-5)
