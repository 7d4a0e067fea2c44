import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fnlab
from fnlab import optim, perf
from fnlab.models import Agent, AgentConfig
from fnlab.nn.windowed import document_starts, spans, visible
from fnlab.perf.timing import peak_bytes
from fnlab.train.agent.measuring import language_flops, random_documents
from fnlab.train.agent.picking import pick


@pytest.mark.parametrize("engram", [(), (0,)])
def test_flops_are_torchs_count_less_what_the_masks_hide(engram):
    shape = {"width": 16, "layers": 2, "heads": 2, "kv_heads": 1, "context": 24}
    model = Agent(AgentConfig(**shape, vocab_size=7, separator=0, engram_layers=engram))
    rows = torch.randint(7, (3, 25))
    plain = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with plain, FlopCounterMode(display=False) as counter:
        model.loss(rows)[0].backward()
    index, starts = torch.arange(24), document_starts(rows[:, :-1], 0)
    # However the keys are shared between the window and the far past, the same ones are seen.
    shown = sum(visible(index, index, starts, span).sum() for span in spans(8, 24))
    hidden = 12 * 16 * 2 * (3 * 24 * 24 - shown)
    assert language_flops(model, rows) == counter.get_total_flops() - hidden


def test_the_peak_is_of_what_is_held_at_once():
    def work():
        for size in (2**20, 2**21, 2**20):
            held = torch.empty(size), torch.empty(size)
            del held

    assert peak_bytes(work, torch.device("cpu")) == 2 * 4 * 2**21


def test_a_users_step_is_profiled_in_one_call():
    params, apply = fnlab.functional(nn.Linear(100, 300))
    pair = fnlab.make_step(lambda p, x, key: (apply(p, x).log().mean(), {}), optim.adamw(0.1))
    data = fnlab.data.batches(torch.randn(64, 100), 8)
    row = perf.profile(*pair, params, data, steps=2, workers=[0], predict=apply)
    assert (row["num_params"], row["batch_size"], row["finite"]) == (30_300, 8, False)
    assert row["examples_per_second"] == pytest.approx(8 * row["steps_per_second"])
    assert row["peak_gib"] * 2**30 > 4 * 4 * 30_300
    assert {"latency_one_ms", "latency_batched_ms", "dataloader_0_examples_per_second"} < row.keys()


@pytest.mark.parametrize(
    ("case", "limit"),
    [((np.empty, 2**55), None), ((np.ones, 2**29), 2**29), ((signal.raise_signal, 9), None)],
    ids=["refused", "over the limit", "killed"],
)
def test_running_out_of_memory_is_a_row(case, limit):
    assert perf.isolated(*case, limit=limit) == {"error": "out of memory"}


def sized(config, backbone, rate, gib=1.0, **more):
    row = {"config": config, "engram": 0, "backbone_params": backbone, "num_params": backbone}
    return row | {"tokens_per_second": rate, "peak_gib": gib, "finite": True} | more


@pytest.mark.parametrize(
    ("hours", "gib", "picked", "reason"),
    [
        (1, 8, "a", "b would get 3.6"),
        (6, 8, "b", "c is ruled out: out of memory"),
        (6, 2, "a", "b is ruled out: over 2 GiB"),
        (0.1, 8, None, "would need 0.556 h"),
        (6, 0.5, None, "No size trained within 0.5 GiB"),
    ],
)
def test_the_pick_is_the_largest_that_fits_and_gets_its_tokens(hours, gib, picked, reason):
    rows = [
        sized("a", 1000, 10),
        sized("b", 5000, 5, 4),
        sized("c", 9000, 0, error="out of memory"),
    ]
    best, said = pick(rows, hours, gib, 20)
    assert (best and best["config"]) == picked and reason in said


def test_documents_have_their_mean_length():
    assert (random_documents(50, 9999, 60)(0) == 0).sum() == pytest.approx(1000, rel=0.1)
