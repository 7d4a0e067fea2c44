"""The Student-t against torch and numerical integration, its losses, and the ridge fit."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy import integrate, stats

from fnlab.methods.forecasting import StudentT, WindowShape, fit_linear, forecast_loss
from fnlab.methods.forecasting.history import history
from fnlab.methods.forecasting.losses import LOSSES
from fnlab.methods.forecasting.ridge import fit_spread

quickly = settings(max_examples=20, deadline=None, derandomize=True)


def test_the_likelihood_and_its_gradient_are_torchs():
    parts = [
        x.requires_grad_() for x in (torch.randn(99), torch.rand(99) + 0.1, 2 + 50 * torch.rand(99))
    ]
    (loc, scale, df), y = parts, 5 * torch.randn(99)
    ours, theirs = (
        StudentT(*parts).log_prob(y),
        torch.distributions.StudentT(df, loc, scale).log_prob(y),
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    grads = (torch.autograd.grad(x.sum(), parts) for x in (ours, theirs))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@quickly
@given(st.floats(-5, 5), st.floats(0.1, 3), st.floats(2.05, 200), st.floats(-9, 9))
def test_crps_is_its_integral(loc, scale, df, y):
    exact = stats.t(df, loc, scale)
    below = integrate.quad(lambda x: exact.cdf(x) ** 2, -np.inf, y, epsabs=1e-5)[0]
    above = integrate.quad(lambda x: exact.sf(x) ** 2, y, np.inf, epsabs=1e-5)[0]
    t = StudentT(*torch.tensor([loc, scale, df], dtype=torch.float64))
    assert t.crps(torch.tensor(y)).item() == pytest.approx(below + above, rel=1e-4)


def test_quantiles():
    levels, df = [0.05, 0.3, 0.5, 0.8, 0.95], torch.tensor([3.0, 5, 20, 300])
    t = StudentT(torch.ones(4), torch.full((4,), 2.0), df)
    exact = stats.t(df[:, None], 1, 2).ppf(levels)
    np.testing.assert_allclose(t.quantiles(levels), exact, atol=1e-6)
    np.testing.assert_allclose(t.smooth_quantiles(torch.tensor(levels)), exact, atol=2 * 0.04)


@pytest.mark.parametrize("kind", LOSSES)
def test_each_loss_is_least_at_the_truth_and_skips_missing_targets(kind):
    y = 1 + 2 * torch.distributions.StudentT(5.0).sample((500, 100))
    y[:, 80:] = torch.nan
    loss_fn = forecast_loss(lambda p, past, future, key: StudentT(*p), kind)
    batch = {"past": None, "future": None, "target": y}

    def slope(*params):
        return torch.func.grad(lambda p: loss_fn(p, batch)[0])(torch.tensor(params))

    assert slope(1.0, 2.0, 5.0).abs().max() < 0.08
    assert slope(2.0, 2.0, 5.0)[0] > 0.1
    assert slope(1.0, 1.0, 5.0)[1] < -0.1
    loss, metrics = loss_fn(torch.tensor([1.0, 2, 5]), batch)
    t, real = StudentT(*torch.tensor([1.0, 2, 5])), y[:, :80]
    value = {"student_t": -t.log_prob(real), "quantile": t.crps(real), "mse": (real - 1) ** 2}[kind]
    assert loss.item() == pytest.approx(value.mean().item(), rel=0.02)
    assert metrics["weight"] == 40_000


@quickly
@given(st.lists(st.floats(-9, 9, width=32) | st.just(np.nan), min_size=2, max_size=12))
def test_a_history_is_what_pandas_makes_of_the_gaps(values):
    column, seen = pd.Series(values), history(torch.tensor([values])[..., None], returns=False)
    mean, std = np.nan_to_num([column.mean(), column.std(ddof=0)])
    np.testing.assert_allclose(seen.filled[0], column.ffill().fillna(mean), atol=1e-5)
    np.testing.assert_allclose(seen.changes[0], column.ffill().diff().fillna(0), atol=1e-5)
    np.testing.assert_allclose([seen.level.item(), seen.size.item()], [mean, std], atol=1e-5)


def test_the_spread_of_known_errors_is_found():
    errors = torch.distributions.StudentT(4.0).sample((20_000, 2)) * torch.tensor([0.5, 3])
    scale, df = fit_spread(errors)
    assert df == 4
    torch.testing.assert_close(scale, torch.tensor([0.5, 3]), rtol=0.03, atol=0)


@pytest.mark.parametrize("missing", [0, 0.5])
def test_the_linear_fit_finds_a_wave_a_known_effect_and_a_leading_signal(missing):
    def draw(count):
        known, leading = torch.randn(2, count, 28)
        wave = (torch.arange(28) * torch.pi / 3 + 7 * torch.rand(count, 1)).sin()
        y = 5 * torch.randn(count, 1) + wave + 2 * known + 0.1 * leading.roll(4, 1)
        target = y[:, 24:].where(torch.rand(count, 4) >= missing, torch.nan)
        future = torch.cat([torch.zeros(count, 4, 3), known[:, 24:, None]], -1)
        return {
            "past": torch.stack([y, leading, known], -1)[:, :24],
            "future": future,
            "target": target,
        }

    shape = WindowShape(context=24, horizon=4, season=6, past_covariates=1, future_covariates=1)
    model, test = fit_linear(shape, [draw(3000)], [draw(300)]), draw(300)
    assert model.effect.item() == pytest.approx(2, abs=0.02)
    assert (model(test["past"], test["future"]).loc - test["target"]).square().nanmean() < 0.07**2
