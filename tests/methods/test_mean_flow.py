"""For Gaussian data the flow is known exactly, and so is its average velocity over any span."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree
from fnlab.methods import flow_sample, mean_flow_loss
from fnlab.models import Iris, IrisConfig

MEAN, STD = 1.0, 0.5


def exact(params, x, t, condition, span):
    """`(x - x at t - span) / span`, with the span cancelled so that it may be 0."""
    t, end = t[:, None], (t - span)[:, None]
    now, then = (((1 - s) * STD).hypot(s) for s in (t, end))
    growth = (t + end - STD**2 * (2 - t - end)) / (now + then)
    return growth * (x - (1 - t) * MEAN) / now - MEAN


@pytest.mark.parametrize("steps", [1, 4])
def test_the_exact_average_velocity_samples_exactly(steps):
    noise = torch.randn(16, 2)
    samples = flow_sample(exact, None, noise, steps=steps, sampler="mean", shift=2.0)
    assert_close(samples, MEAN + STD * noise)


def test_only_the_exact_average_velocity_has_no_span_loss():
    batch = {"x": MEAN + STD * torch.randn(256, 2)}

    def span_loss(velocity):
        return mean_flow_loss(velocity, share=0.5)(None, batch, random.key(0))[1]["span_loss"]

    assert span_loss(exact) < 1e-10
    assert span_loss(lambda p, x, t, c, span: exact(p, x, t, c, 0 * span)) > 1e-3


def test_a_network_learns_to_sample_in_one_step():
    layers = nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)
    params, apply = fnlab.functional(nn.Sequential(*layers))

    def velocity(params, x, t, condition, span):
        return apply(params, torch.cat([x, t[:, None], span[:, None]], 1))

    loss_fn = mean_flow_loss(velocity, steps=1, share=0.5, times="uniform")
    init, step = fnlab.make_step(loss_fn, optim.adamw(optim.warmup_cosine(0.03, 10, 400)))
    opt_state, step = init(params, random.key(0)), fnlab.jit(step)
    for x in MEAN + STD * torch.randn(400, 256, 1):
        params, opt_state, _ = step(params, opt_state, {"x": x})
    noise = torch.randn(256, 1)
    error = flow_sample(velocity, params, noise, steps=1, sampler="mean") - (MEAN + STD * noise)
    assert error.square().mean().sqrt() < STD / 5  # One step of Euler's has an error of STD.


def test_dropout_statistics_and_attention_work_under_the_jvp():
    class Velocity(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = (
                nn.BatchNorm1d(3),
                nn.TransformerEncoderLayer(4, 1, 4, batch_first=True),
            )

        def forward(self, x, t, condition, span):
            return self.layer(self.norm(x) + (t * span)[:, None, None])

    params, apply = fnlab.functional(Velocity())
    init, step = fnlab.make_step(mean_flow_loss(apply), optim.sgd(0.1), model_state=apply.state)
    _, opt_state, metrics = step(params, init(params, random.key(0)), {"x": torch.randn(8, 3, 4)})
    assert metrics["span_loss"] > 0 and opt_state["model"]["norm.num_batches_tracked"] == 1


def test_iris_has_the_same_gradients_when_vmapped_and_rematerialized():
    size = {"shape": (1, 4, 4), "text_length": 1, "vocab_size": 2, "width": 8, "heads": 1}
    size |= {"patch_size": 2, "num_iterations": 1, "span_features": 4}
    params, plain = fnlab.functional(Iris(IrisConfig(**size)))
    apply = fnlab.functional(Iris(IrisConfig(**size, remat=True)))[1]
    params, text = (
        tree.map(lambda p: p + 0.1 * torch.randn_like(p), params),
        torch.ones(3, 1).long(),
    )
    batch = {"x": torch.randn(3, 1, 4, 6), "condition": {"text": text, "mask": text > 0}}
    expected = fnlab.grad(mean_flow_loss(plain), has_aux=True)(params, batch, random.key(0))[0]
    many = torch.func.vmap(fnlab.grad(mean_flow_loss(apply), has_aux=True), (0, None, None))
    assert_close(tree.unstack(many(tree.stack([params] * 2), batch, random.key(0))[0])[1], expected)


@pytest.mark.compiled
def test_the_compiled_gradient_equals_the_eager_one():
    def velocity(w, x, t, condition, span):
        return (x @ w + (t * span)[:, None]).tanh()

    gradient = fnlab.grad(mean_flow_loss(velocity), has_aux=True)
    inputs = torch.randn(3, 3), {"x": torch.randn(16, 3)}, random.key(0)
    assert_close(fnlab.jit(gradient)(*inputs), gradient(*inputs))
