import diffusers
import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import fnlab
from fnlab import random
from fnlab.methods import flow_matching_loss, flow_sample


def field(params, x, t, condition, key=None):
    return (x * (1 + t[:, None])).sin() + condition


@pytest.mark.parametrize("shift", [1.0, 3.0])
@pytest.mark.parametrize("sampler", ["euler", "heun"])
def test_guided_samplers_match_diffusers(sampler, shift):
    noise, condition = torch.randn(2, 4, 3)
    sigmas = np.linspace(1, 1 / 8, 8)
    if sampler == "euler":
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
        scheduler.set_timesteps(sigmas=sigmas.tolist())
    else:  # It takes no sigmas, but spaces them evenly between these two.
        scheduler = diffusers.FlowMatchHeunDiscreteScheduler(shift=shift)
        scheduler.sigma_max, scheduler.sigma_min = sigmas[0], sigmas[-1]
        scheduler.set_timesteps(8)
    x = noise
    for timestep in scheduler.timesteps:
        t = (timestep / 1000).expand(4)
        free, guided = field(None, x, t, 0), field(None, x, t, condition)
        x = scheduler.step(free + 2.5 * (guided - free), timestep, x).prev_sample
    ours = flow_sample(
        field, None, noise, condition, steps=8, sampler=sampler, guidance=2.5, shift=shift
    )
    assert_close(ours, x, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("sampler", "order"), [("euler", 1), ("midpoint", 2), ("heun", 2)])
def test_order_of_convergence(sampler, order):
    start = torch.ones(1, 1, dtype=torch.float64)
    errors = [
        abs(
            flow_sample(lambda p, x, t, c: x * (1 + t), None, start, steps=n, sampler=sampler)
            - np.exp(-1.5)
        )
        for n in (100, 200)
    ]
    assert (errors[0] / errors[1]).log2().item() > order - 0.15


@pytest.mark.parametrize("times", ["uniform", "logit_normal"])
def test_the_exact_velocity_has_no_loss_and_times_and_dropout_follow_their_laws(times):
    data, seen = torch.randn(4000, 2, dtype=torch.float64), {}

    def exact(params, x, t, condition, key):
        seen.update(t=t, condition=condition)
        return (x - data) / t[:, None]

    loss_fn = flow_matching_loss(exact, times=times, shift=3.0, condition_dropout=0.25)
    assert loss_fn(None, {"x": data, "condition": torch.ones(4000, 2)}, random.key(0))[0] < 1e-12
    t = seen["t"] / (3 - 2 * seen["t"])
    law = (t, "uniform") if times == "uniform" else (t.logit(), "norm")
    assert stats.kstest(*law).pvalue > 1e-3
    assert seen["condition"].mean().item() == pytest.approx(0.75, abs=0.02)


def test_a_model_with_statistics_trains_and_samples_on_them():
    class Velocity(torch.nn.Sequential):
        def forward(self, x, t, condition):
            return super().forward(x)

    module = Velocity(torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.5), torch.nn.Linear(2, 2))
    params, apply = fnlab.functional(module)
    init, step = fnlab.make_step(
        flow_matching_loss(apply), fnlab.optim.sgd(0.1), model_state=apply.state
    )
    batch, noise = {"x": torch.randn(16, 2) + 9}, torch.randn(3, 2)
    params, opt_state, _ = step(params, init(params, fnlab.random.key(0)), batch)
    assert opt_state["model"]["0.running_mean"].min() > 0.1
    with pytest.raises(ValueError, match="running statistics"):
        flow_sample(apply, params, noise)
    sample = flow_sample(apply, params, noise, steps=1, state=opt_state["model"])
    with pytest.raises(ValueError, match="train=None"):
        flow_sample(lambda *x, state: apply(*x, state=state), params, noise, state=apply.state)
    trained = apply.write_back(params, opt_state["model"]).eval()
    torch.testing.assert_close(sample, noise - trained(noise, None, None))


def test_a_velocity_of_another_shape_is_refused():
    loss_fn = flow_matching_loss(lambda params, x, t, condition: x[:, :1])
    with pytest.raises(ValueError, match=r"shape \[4, 3\], got \[4, 1\]"):
        loss_fn(None, {"x": torch.zeros(4, 3)}, random.key(0))


@pytest.mark.parametrize("strength", [0.0, 0.25, 1.0])
def test_editing_matches_the_loop_of_diffusers_inpainting(strength):
    noise, start, condition, negative = torch.randn(4, 4, 3)
    mask = torch.tensor([True, False, True])
    steps = round(8 * strength)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / 8, 8).tolist())
    x = start.lerp(noise, scheduler.sigmas[8 - steps])
    for i in range(8 - steps, 8):
        t = scheduler.sigmas[i].expand(4)
        v = field(None, x, t, negative).lerp(field(None, x, t, condition), 2.5)
        x = scheduler.step(v, scheduler.timesteps[i], x).prev_sample
        x = torch.where(mask, x, start.lerp(noise, scheduler.sigmas[i + 1]))
    options = {"negative": negative, "start": start, "strength": strength, "mask": mask}
    ours = flow_sample(
        field, None, noise, condition, steps=steps or 1, guidance=2.5, shift=2.0, **options
    )
    assert_close(ours, x, atol=1e-4, rtol=1e-4)
    assert torch.equal(ours[:, 1], start[:, 1])
