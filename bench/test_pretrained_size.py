"""A Llama with SmolLM2-135M's shape and random weights, on 2x128 tokens."""

import statistics
import time

import pytest
import torch

import fnlab
from bench import commands, memory
from bench.plain import training_step
from fnlab import optim
from fnlab.core.cpu import cpu_has_bf16

PRECISION = "bf16" if cpu_has_bf16() else "fp32"
STEPS = 5


def problem():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config), torch.randint(49152, (2, 128))


def timed(step):
    """The seconds of the first step, and the median of the later ones."""
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return seconds[0], statistics.median(seconds[1:])


def plain():
    model, tokens = problem()
    step = training_step(model, lambda model, x: model(x, labels=x).loss, PRECISION)
    return timed(lambda: step(tokens))


def compiled():
    model, tokens = problem()
    params, apply = fnlab.functional(model)
    init, step = fnlab.make_step(
        lambda params, x, key: (apply(params, x, labels=x, key=key).loss, {}),
        optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3)),
        precision=PRECISION,
    )
    state, fast = (params, init(params, fnlab.random.key(0))), fnlab.jit(step, donate=(0, 1))
    return timed(lambda: fast(*state, tokens))


@pytest.mark.long
def test_smollm2(once, report, monkeypatch):
    (_, their_step), their_peak = memory.result_and_peak(plain)
    with commands.empty_caches() as env:
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        (first, step), peak = once(memory.result_and_peak, compiled)
        monkeypatch.undo()
    report("precision", PRECISION)
    report("the first step with empty caches, s", first, "<= 52")
    report("a later step, s", step)
    report("speed over the plain loop", their_step / step, ">= 1.5")
    report("the plain loop's peak, MiB", their_peak)
    report("peak over the plain loop's", peak / their_peak, "<= 1")
