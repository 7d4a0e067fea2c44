import pytest
import torch

import fnlab
from fnlab import optim, random
from fnlab.methods.forecasting import forecast_loss
from fnlab.models import Mrpt, MrptConfig

SHAPE = {"context": 37, "horizon": 11, "season": 7, "past_covariates": 1, "future_covariates": 2}


def made(**fields):
    """A small model whose every parameter matters."""
    config = MrptConfig(**SHAPE | {"width": 12, "patches": 4} | fields)
    params, apply = fnlab.functional(Mrpt(config).eval())
    return fnlab.tree.map(lambda p: p + 0.05 * torch.randn_like(p), params), apply


def batch(size=6):
    shapes = {"past": (size, 37, 4), "future": (size, 11, 5), "target": (size, 11)}
    return {n: torch.randn(s).where(torch.rand(s) > 0.2, torch.nan) for n, s in shapes.items()}


@pytest.mark.parametrize("name", ["small", "spec", "base"])
def test_a_preset_starts_as_its_linear_path(name):
    model, data = Mrpt(MrptConfig.preset(name, **SHAPE)).eval(), batch(2)
    torch.nn.init.normal_(model.linear.weight)
    inputs = data["past"], data["future"]
    torch.testing.assert_close(tuple(model(*inputs)), tuple(model.linear(*inputs)))


@pytest.mark.parametrize("returns", [False, True])
def test_a_forecast_follows_its_windows_level_and_size(returns):
    (params, apply), data = made(returns=returns), batch()
    params["linear.effect"] *= 0
    params["linear.weight"][:, 37:-1] = 0
    moved = data["past"].clone()
    moved[..., 0] = 30 * moved[..., 0] + 100
    before, after = (apply(params, past, data["future"]) for past in (data["past"], moved))
    expected = before.loc, before.scale, before.df
    found = (after.loc - 100) / 30, after.scale / 30, after.df
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0.01)


def test_constant_and_empty_windows_give_finite_gradients():
    (params, apply), data = made(), batch()
    data["past"][0], data["past"][1], data["future"][:2] = 3, torch.nan, 3
    torch.testing.assert_close(
        apply(params, data["past"], data["future"]).loc[0], torch.full((11,), 3.0)
    )
    grads = fnlab.grad(lambda p: forecast_loss(apply)(p, data, random.key(0))[0])(params)
    assert all(g.isfinite().all() for g in grads.values())
    assert [n for n, g in grads.items() if g.any()] == [n for n in grads if not Mrpt.is_fitted(n)]


@pytest.mark.parametrize(
    ("loss", "returns"), [("student_t", False), ("quantile", True), ("mse", False)]
)
def test_a_vmapped_step_is_the_looped_one(loss, returns):
    members, data = [made(dropout=0.1, returns=returns) for _ in range(2)], batch()
    init, step = fnlab.make_step(forecast_loss(members[0][1], loss), optim.sgd(0.01))
    states = [(params, init(params, random.key(i))) for i, (params, _) in enumerate(members)]
    together = torch.func.vmap(step, in_dims=(0, 0, None))(*fnlab.tree.stack(states), data)
    torch.testing.assert_close(together, fnlab.tree.stack([step(*state, data) for state in states]))
