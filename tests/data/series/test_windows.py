"""Windows against plain slices of the table, and what each split may see."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st

from fnlab.data.series import Layout, Windows, demand, fit_framing, load_series, split_times
from fnlab.data.series.order import spread_out

PARTS = ("train", "validation", "test")


@pytest.fixture
def windows_of(tmp_path):
    def make(table, split="200,50,50", layout=None, **framing):
        table.to_csv(tmp_path / "data.csv")
        panel = load_series(tmp_path / "data.csv", layout)
        cuts = split_times(panel, split)
        return Windows(panel, fit_framing(panel, cuts, **framing), cuts)

    return make


def prices(days=30):
    times = pd.date_range("2024-01-01", periods=48 * days, freq="30min", name="time")
    times = times[(times.day_of_week < 5) & (times.hour >= 10) & (times.hour < 16)]
    walk = np.random.default_rng(0).normal(0, 0.01, len(times)).cumsum()
    return pd.DataFrame({"close": 50 * np.exp(walk)}, times)


def test_every_window_is_a_slice_of_training_z_scores(windows_of):
    table = demand(320).iloc[:, :2].bfill()
    windows = windows_of(table, context=30, horizon=7)
    scores = ((table - table[:200].mean()) / table[:200].std(ddof=0)).to_numpy().T
    for part, rows in (("validation", range(200, 244)), ("test", range(250, 294))):
        batch = windows.batch(windows.origins(part))
        expected = np.array([series[t - 30 : t + 7] for series in scores for t in rows])
        found = torch.cat([batch["past"][..., 0], batch["target"]], 1)
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_training_sees_nothing_of_later_rows(windows_of):
    table, layout = demand(300), Layout(past_covariates=("depot",), future_covariates=("market",))
    changed = table.copy()
    changed.iloc[200:] *= -1000
    first, second = (windows_of(each, layout=layout) for each in (table, changed))
    assert first.framing == second.framing
    batches = (each.batch(each.origins("train")) for each in (first, second))
    torch.testing.assert_close(*batches, rtol=0, atol=0, equal_nan=True)


def test_a_target_stays_in_its_session(windows_of):
    table = prices()
    windows = windows_of(table, "0.6,0.2,0.2", context=20, horizon=5)
    assert windows.framing.returns
    for part in PARTS:
        origins = windows.origins(part)
        target, rows = windows.batch(origins)["target"].numpy(), windows.rows(origins)
        real, steps = np.isfinite(target), rows[:, None] + np.arange(5)
        assert (steps // 12 == rows[:, None] // 12)[real].all()
        assert real.all() == (part != "train")
        found = windows.unscaled(windows.series(origins), target)
        np.testing.assert_allclose(found[real], table["close"].to_numpy()[steps[real]], rtol=1e-6)


def test_origins_can_be_thinned(windows_of):
    windows = windows_of(prices(), "0.6,0.2,0.2", context=24, horizon=5)
    every = windows.origins("train")
    assert (windows.origins("train", stride=5) == every[::5]).all()
    a, b = (windows.rows(windows.origins("train", max_per_session=2, seed=s)) for s in (0, 1))
    assert set(np.bincount(a // 12)[2:]) == {2}
    assert set(a) != set(b) <= set(windows.rows(every))
    start, end = windows.panel.utc[[40, 60]].tolist()
    assert windows.rows(windows.origins("train", start=start, end=end)).tolist() == [*range(40, 61)]


def test_batches_depend_on_the_seed_and_step_alone(windows_of):
    windows = windows_of(demand(300).bfill())
    origins = windows.origins("validation")
    one, again, other = (windows.batches(origins, len(origins), seed) for seed in (1, 1, 2))
    one(0)["past"].zero_()
    assert torch.equal(one(3)["past"], again(3)["past"])
    assert not torch.equal(one(3)["past"], other(3)["past"])
    assert torch.equal(
        *(batch["past"].sort(0).values for batch in (one(0), windows.batch(origins)))
    )
    with pytest.raises(ValueError, match="there are only 3"):
        windows.batches(origins[:3], 8)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 2**62))
def test_each_pass_draws_each_origin_once(count, size, seed):
    draw = spread_out(count, size := min(size, count), seed)
    passes = np.concatenate([draw(step) for step in range(count)]).reshape(size, count)
    assert (np.sort(passes) == np.arange(count)).all()


@pytest.mark.parametrize(("factor", "offset"), [(1e200, 0), (1e-200, 0), (1, 1e9)])
def test_the_unit_does_not_matter(windows_of, factor, offset):
    table = demand(300)
    plain, scaled = windows_of(table), windows_of(table * factor + offset)
    np.testing.assert_allclose(scaled.values, plain.values, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "0.8,0.2"}, "three row counts"),
        ({"split": "0.8,0.3,0.1"}, "three row counts"),
        ({"split": "200,100,100"}, "needs 400 rows, and the data has 300"),
        ({"split": "2,1,1"}, "too few"),
        ({"horizon": 10**9}, "--horizon is 1,000,000,000, and 200 training rows"),
    ],
)
def test_impossible_settings_are_refused(windows_of, arguments, message):
    with pytest.raises(ValueError, match=message):
        windows_of(demand(300), **arguments)
