"""Steps of about a million parameters, against the matmul rate, eager and `torch.compile`.

All sides clip and use AdamW, and multiply in the same precision.
"""

import copy
from functools import partial

import pytest
import torch

import fnlab
from bench import peers, small
from bench.plain import training_step
from fnlab import optim, perf, random
from fnlab.models import Agent, AgentConfig
from fnlab.train.agent.measuring import language_flops

DEVICE = fnlab.find_device()


def transformer(width, layers, batch, context):
    """The model, a batch, the useful FLOPs of a step, and `loss(forward, batch)`."""
    model = small.Transformer(width, layers, 4, context)
    rows = torch.randint(256, (batch, context + 1))
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, torch.nn.Linear))
    flops = batch * context * (6 * weights + 6 * width * layers * (context + 1))
    return model, rows, flops, lambda call, rows: small.loss(call(rows[:, :-1]), rows[:, 1:])


def agent():
    model, rows = Agent(AgentConfig.preset("mini")), torch.randint(256, (8, 257))
    model.forward = model.losses
    return model, rows, language_flops(model, rows), lambda call, rows: call(rows).mean()


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(partial(transformer, 128, 4, 12, 128), id="width128"),
        pytest.param(partial(transformer, 256, 2, 8, 256), id="width256", marks=pytest.mark.long),
        pytest.param(agent, id="mini", marks=pytest.mark.long),
    ],
)
def test_share_of_the_matmul_rate(make, precision, race, report):
    torch.manual_seed(0)
    model, rows, flops, loss = make()
    model, rows = model.to(DEVICE).eval(), rows.to(DEVICE)
    steps = {
        name: partial(training_step(copy.deepcopy(model), loss, precision, compile=compile), rows)
        for name, compile in (("eager", False), ("torch.compile", True))
    }
    if isinstance(model, small.Transformer) and precision == "fp32" and DEVICE.type == "cpu":
        batch, heads = (rows[:, :-1], rows[:, 1:]), model.blocks[0].heads
        steps["JAX"] = peers.jax_steps("transformer", [model], batch, heads=heads)
    params, apply = fnlab.functional(model)
    init, step = fnlab.make_step(
        lambda params, rows, key: (loss(partial(apply, params), rows), {}),
        optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3)),
        precision=precision,
    )
    state, fast = [params, init(params, random.key(0))], fnlab.jit(step, donate=(0, 1))

    def ours():
        state[:] = fast(*state, rows)[:2]

    report("parameters", fnlab.tree.size(params))
    times, rate = race({"fnlab": ours} | steps), perf.matmul_rate(DEVICE, precision)
    report(f"matmul rate in {precision}, GFLOP/s", rate / 1e9)
    report("fnlab's share of it", flops / times["fnlab"] / rate, ">= 0.8")
    report("eager's share of it", flops / times["eager"] / rate)
    report("speed over eager", times["eager"] / times["fnlab"], ">= 2")
    report("speed over torch.compile", times["torch.compile"] / times["fnlab"], ">= 1")
    best = min(times[rival] for rival in steps)
    report(f"speed over the best of {', '.join(steps)}", best / times["fnlab"], ">= 2.5")
