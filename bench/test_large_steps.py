"""Steps of a million parameters and more, against the matmul rate and `torch.compile`."""

import pytest
import torch

import fnlab
from bench import peers, small
from fnlab import optim, perf, random
from fnlab.models import Agent, AgentConfig

DEVICE = fnlab.find_device()
BATCH = 8


def transformer():
    width, layers, context = 256, 2, 256
    model, rows = (
        small.Transformer(width, layers, 4, context),
        torch.randint(256, (BATCH, context + 1)),
    )
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, torch.nn.Linear))
    flops = BATCH * context * (6 * weights + 6 * width * layers * (context + 1))
    return model, rows, flops, lambda call, rows: small.loss(call(rows[:, :-1]), rows[:, 1:])


def agent():
    model, rows = Agent(AgentConfig.preset("mini")), torch.randint(256, (BATCH, 257))
    model.forward = model.losses
    return model, rows, perf.language_flops(model, rows), lambda call, rows: call(rows).mean()


@pytest.mark.parametrize("make", [transformer, pytest.param(agent, marks=pytest.mark.long)])
def test_share_of_the_matmul_rate(make, race, report):
    model, rows, flops, loss = make()
    model, rows = model.to(DEVICE).eval(), rows.to(DEVICE)
    params, apply = fnlab.functional(model)
    init, step = fnlab.make_step(
        lambda params, rows, key: (loss(lambda x: apply(params, x), rows), {}),
        optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3)),
        precision="fp32",
    )
    state, fast = [params, init(params, random.key(0))], fnlab.jit(step, donate=(0, 1))

    def ours():
        state[:] = fast(*state, rows)[:2]

    theirs = {
        name: peers.torch_loop(model, lambda model: loss(model, rows), compile)
        for name, compile in (("eager", False), ("torch.compile", True))
    }
    times, rate = race({"fnlab": ours} | theirs), perf.matmul_rate(DEVICE, "fp32")
    report("matmul rate, GFLOP/s", rate / 1e9)
    report(
        f"share of it, {fnlab.tree.size(params):,} parameters",
        flops / times["fnlab"] / rate,
        ">= 0.8",
    )
    report("eager's share", flops / times["eager"] / rate)
    report("speed over torch.compile", times["torch.compile"] / times["fnlab"], ">= 1")
