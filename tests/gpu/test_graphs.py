"""Compiled steps, replayed as CUDA graphs, against the same steps run eagerly."""

from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import fnlab
from fnlab import optim, random, tree
from fnlab.distributed import ranks
from fnlab.methods import Generator, Sampling
from tests.models.test_agent import model


def problem(precision="fp32", seed=0):
    layers = nn.Embedding(9, 32), nn.Linear(32, 32), nn.Dropout(0.1), nn.GELU(), nn.Linear(32, 9)
    params, apply = fnlab.functional(nn.Sequential(*layers).cuda())
    init, step = fnlab.make_step(
        lambda p, x, key: (nn.functional.cross_entropy(apply(p, x, key=key), x), {}),
        optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-2, eps=1e-3)),
        gradient=fnlab.accumulate(2),
        precision=precision,
    )
    return step, (params, init(params, random.key(seed)))


def losses(step, state, shared=None):
    found = []
    for i in range(12):
        batch = random.randint(random.key(i, "cuda"), 0, 9, (64,)) if shared is None else shared
        *state, metrics = step(*state, batch)
        found.append(metrics["loss"])
    return torch.stack(found)


@pytest.mark.parametrize("donate", [(), (0, 1)])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_replays_equal_eager_steps_on_one_state_after_another(precision, donate, replays):
    step, state = problem(precision)
    fast, kept = fnlab.jit(step, donate=donate), []
    for shared in (torch.arange(64, device="cuda") % 9, None):
        expected = losses(step, state, shared)
        kept.append(tree.map(torch.clone, state))
        replays.clear()
        tolerance = 1e-4 if precision == "fp32" else 0.03
        assert_close(losses(fast, kept[-1], shared), expected, atol=tolerance, rtol=0)
        assert len(replays) >= 4


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_fit_checks_its_first_steps_and_goes_on_with_the_graph(precision, replays, capsys):
    step, (params, opt_state) = problem(precision)
    batches = [*torch.randint(9, (24, 64))]
    fnlab.fit(lambda *_: opt_state, step, params, batches, num_steps=24)
    assert "eager" not in capsys.readouterr().err and len(replays) >= 8


def test_members_under_vmap_equal_their_own_runs():
    step, states = problem()[0], [problem(seed=seed)[1] for seed in range(3)]
    many = fnlab.jit(torch.func.vmap(step, in_dims=(0, 0, None)), donate=(0, 1))
    expected = torch.stack([losses(step, state) for state in states], 1)
    assert_close(losses(many, tree.stack(states)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fn", [torch.linalg.svdvals, torch.linalg.inv, torch.linalg.eigvalsh])
def test_a_function_that_waits_for_the_gpu_runs_without_a_graph(fn):
    fast = fnlab.jit(lambda x: fn(x @ x.T + 9 * torch.eye(8, device=x.device)) + 1)
    for x in torch.randn(5, 8, 8, device="cuda"):
        assert_close(fast(x), fast.fn(x), atol=1e-4, rtol=1e-4)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_compiled_generation_equals_eager(replays):
    params, apply = model(layers=2)
    params, decode = tree.to(params, "cuda"), partial(apply, method="decode")
    eager, fast = (Generator(decode, None, compile=compile) for compile in (False, True))
    for prompts in ([[1, 2, 3], [4]], [[5], [6, 7]]):
        texts = (x.tokens(params, prompts, Sampling(temperature=0)) for x in (eager, fast))
        assert_close(*(list(islice(text, 20)) for text in texts))
    assert len(replays) > 30


def test_a_graph_holds_nccl_collectives(replays):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    fast = fnlab.jit(
        lambda x: ranks.ALL_GATHER(ranks.LOCAL_SHARD(ranks.all_reduce_tree(2 * x)), x.shape) + 1
    )
    for x in torch.randn(4, 3, 5, device="cuda"):
        assert_close(fast(x), 2 * x + 1)
    assert replays
    fast._variants.clear()
    dist.destroy_process_group()


def test_python_values_travel_beside_a_users_own_nccl_group(monkeypatch):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        monkeypatch.setattr(ranks, "size", lambda: 2)  # A single rank would skip its collectives.
        assert ranks.broadcast_object({"step": 3}) == {"step": 3}
        assert ranks.on_any(True) and not ranks.on_any(False)
        assert ranks.collectives_are_capturable()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("fn", [lambda x: x.T[0], lambda x: x * 1, lambda x: x.new_empty(0)])
def test_a_function_with_nothing_to_compute(fn):
    fast = fnlab.jit(fn)
    for x in torch.randn(4, 2, 3, device="cuda"):
        assert_close(fast(x), fn(x))
