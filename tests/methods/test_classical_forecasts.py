"""Classical forecasts against statsmodels, and seeded properties of the other statistics."""

import numpy as np
import pytest
import torch
from scipy import stats

from fnlab.methods.forecasting import StudentT, effects
from fnlab.methods.forecasting.classical import METHODS, classical_forecasts
from fnlab.methods.forecasting.outliers import NEVER, find_outliers, placeholders
from fnlab.methods.forecasting.ratios import POINTS, Predictive, Ratios
from fnlab.methods.forecasting.smoothing import smooth


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def forecasts(values, season, horizon):
    past = torch.tensor(values, dtype=torch.float32)[None]
    means = classical_forecasts(past, torch.zeros(1, 1), season, horizon).means[0]
    return dict(zip(METHODS, means.numpy(), strict=True))


def test_smoothing_is_statsmodels_damped_trend(rng):
    holtwinters = pytest.importorskip("statsmodels.tsa.holtwinters")
    y = rng.normal(0.3, 1, 40).cumsum()
    start = {"initialization_method": "known", "initial_level": 0.5, "initial_trend": 0.25}
    model = holtwinters.Holt(y, damped_trend=True, **start)
    theirs = model.fit(0.6, 0.2, damping_trend=0.9, optimized=False)
    past = torch.tensor([[np.nan] * 3 + y.tolist()])  # Steps before the first value do nothing.
    level, trend = torch.tensor([0.5, 0.25]).view(2, 1, 1)
    ours = smooth(past, torch.tensor([[0.6, 0.6 * 0.2, 0.9]]), level, trend, 1)
    found = [x.item() for x in ours[:3]]
    assert found == pytest.approx([theirs.level[-1], theirs.trend[-1], theirs.sse], rel=1e-4)


def test_theta_is_near_statsmodels(rng):
    theta = pytest.importorskip("statsmodels.tsa.forecasting.theta")
    y = 50 + rng.normal(0.5, 1, 80).cumsum()
    theirs = theta.ThetaModel(y, deseasonalize=False).fit().forecast(8)
    np.testing.assert_allclose(forecasts(y, 1, 8)["theta"], theirs, atol=0.3)


def test_a_season_grows_with_its_series_and_survives_gaps():
    steps = np.arange(108)
    y = (100 + 3 * steps) * (1 + 0.4 * np.sin(steps * np.pi / 6))
    past = np.where(steps[:96] == 40, np.nan, y[:96])
    np.testing.assert_allclose(forecasts(past, 12, 12)["drift"], y[96:], rtol=0.02)
    assert all(np.isfinite(x).all() for x in forecasts(np.full(30, np.nan), 12, 3).values())


def test_an_outlier_waits_for_later_values_to_confirm_it(rng):
    y = 100 + 30 * np.sin(np.arange(400) * 2 * np.pi / 7) + rng.normal(size=400)
    y[50], y[[100, 300]], y[399] = -500, 900, 5000
    y[350:399] += 1000
    places, confirmed = find_outliers(y, [7, 14, 200], np.full(400, 8.0))
    found = dict(zip(places.tolist(), confirmed.tolist(), strict=True))
    assert [found[i] for i in (50, 100, 350, 399)] == [NEVER, 300, 352, NEVER]
    assert found.keys() <= {50, 100, 399, *range(350, 357)}


def test_skewed_and_intermittent_values_are_kept(rng):
    for y in (rng.lognormal(0, 1.2, 2000), rng.poisson(4, 2000) * (rng.random(2000) < 0.05)):
        assert not len(find_outliers(y.astype(float), [7], np.full(2000, 8.0))[0])
        assert not placeholders(y.astype(float)).any()


def test_codes_and_zeros_before_a_launch_are_placeholders(rng):
    y = np.concatenate([np.zeros(30), rng.normal(100, 5, 50)])
    y[40:50], y[60] = -9999, 99
    assert np.flatnonzero(placeholders(y)).tolist() == [*range(30), *range(40, 50)]


def test_a_held_out_code_is_judged_by_the_values_before_it(rng):
    y = rng.normal(20, 1, 60)
    y[[3, 40]], y[50:] = 99, 98
    assert np.flatnonzero(placeholders(y, 8)).tolist() == [3, 40]
    assert not placeholders(y).any()


def test_a_series_with_no_promotion_borrows_the_effect_of_its_kind(rng):
    kinds, offers = np.arange(12) % 2, (rng.random((12, 300, 1)) < 0.1) * 1.0
    offers[:2] = 0
    y = 0.7 * kinds[:, None] * offers[..., 0] + rng.normal(0, 0.1, (12, 300))
    evidence = [effects.measure(*pair, 7) for pair in zip(y, offers, strict=True)]
    traits = np.column_stack([np.ones(12), kinds])
    found = effects.effects(evidence, traits, effects.fit_prior(evidence, traits))
    np.testing.assert_allclose(found[:, 0], 0.7 * kinds, atol=0.04)


def test_a_histogram_has_its_samples_quantiles_and_crps(rng):
    sample = rng.gamma(2, 1, 20_000)
    ratios = Ratios.fit(sample, np.full(20_000, 2.0), np.ones(20_000), 20_000)
    t = StudentT(*torch.full((3, 1, 1), 4.0))
    found = Predictive(t, torch.ones(1, 1, dtype=torch.bool), 2 * ratios(torch.ones(1)))
    assert found.points.shape == (1, POINTS)
    np.testing.assert_allclose(
        found.quantiles([0.1, 0.9])[0, 0], stats.gamma(2).ppf([0.1, 0.9]), 0.03
    )
    crps, rank = found.scores(torch.tensor([[3.0]]))
    expected = abs(sample - 3).mean() - abs(sample - sample[::-1]).mean() / 2
    assert (crps.item(), rank.item()) == pytest.approx((expected, stats.gamma(2).cdf(3)), rel=0.03)
