"""Ordinary PyTorch modules train compiled on CUDA, and give the results of a plain loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree
from tests.zoo import ZOO


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # vmap loops over some operators.
@pytest.mark.parametrize("name", ZOO)
def test_an_architecture_trains_as_in_a_plain_loop(name, monkeypatch):
    module, loss, batch = ZOO[name]()
    module, batch = module.cuda().train(), tree.to(batch, "cuda")
    outcomes = fnlab.check(module, loss, batch, ways=["eager", "compiled"])
    monkeypatch.setenv("FNLAB_JIT", "trace")
    outcomes |= fnlab.check(module, loss, batch, ways=["vmapped"])
    assert {way: x.reason for way, x in outcomes.items() if x.error is None} == {}


class LstmOutputs(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


BODIES = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv1d(16, 32, 3, padding=1), nn.BatchNorm1d(32), nn.ReLU(), nn.Conv1d(32, 16, 1)
    ),
    "lstm": lambda: LstmOutputs(32, 32, batch_first=True),
    "transformer": lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True),
}


@pytest.mark.parametrize("body", BODIES)
def test_fit_keeps_the_compiled_step_in_the_default_precision(body, replays, capsys):
    module = nn.Sequential(nn.Embedding(9, 32), BODIES[body](), nn.Linear(32, 9))
    params, apply = fnlab.functional(module.cuda())

    def loss_fn(params, tokens, key, state):
        logits, state = apply(params, tokens, key=key, state=state)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten()), {}, state

    init, step = fnlab.make_step(loss_fn, optim.adamw(1e-2), model_state=apply.state)
    batches = fnlab.data.batches(torch.randint(9, (256, 16)), 32)
    fnlab.fit(init, step, params, batches, num_steps=24)
    assert "eager" not in capsys.readouterr().err
    assert len(replays) >= 20


@pytest.mark.parametrize("compiled", [False, True])
def test_fp32_convolutions_do_not_round_to_tf32(compiled):
    module, images = nn.Conv2d(64, 64, 3, bias=False).cuda(), torch.randn(8, 64, 32, 32).cuda()
    params, apply = fnlab.functional(module)
    init, step = fnlab.make_step(
        lambda params, x, key: (apply(params, x).square().sum(), {}),
        optim.sgd(1.0),
        precision="fp32",
    )
    step = fnlab.jit(step) if compiled else step
    updated = step(params, init(params, random.key(0)), images)[0]["weight"]
    module.double()(images.double()).square().sum().backward()
    exact = module.weight.detach() - module.weight.grad
    assert (updated - exact).norm() / exact.norm() < 5e-6


@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_has_the_same_gradient_every_time(dtype, masked):
    inputs = list(torch.randn(3, 2, 4, 2048, 64, device="cuda", dtype=dtype))
    mask = torch.rand(2048, 2048, device="cuda") < 0.5 if masked else None

    def loss(inputs):
        return F.scaled_dot_product_attention(*inputs, mask).float().square().sum()

    gradient = fnlab.jit(fnlab.grad(loss))
    first = gradient(inputs)
    for _ in range(5):
        assert_close(gradient(inputs), first, rtol=0, atol=0)
