"""Measuring one size of the agent, for `fnlab size`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fnlab import perf
from fnlab.core.devices import find_device
from fnlab.core.functional import functional
from fnlab.core.precision import compute_dtype
from fnlab.models.agent import Agent, AgentConfig
from fnlab.nn.windowed import document_starts
from fnlab.train.agent.options import AgentOptions
from fnlab.train.agent.training import model_config, training_step
from fnlab.train.jobs import job

MEAN_DOCUMENT_TOKENS = 600
SECONDS_PER_DAY = 86_400


def describe(options: AgentOptions) -> dict[str, Any]:
    """What identifies a case, and what is known of it without running it."""
    assert options.batch_size
    config, device = _model_config(options), find_device(options.device)
    itemsize = compute_dtype(options.precision, device).itemsize
    return {
        "config": options.config,
        "engram": int(options.engram),
        "T": config.context,
        "micro_B": options.batch_size // options.accum,
        "accum": options.accum,
        "precision": options.precision,
        **perf.machine(device),
        **{f"{part}_params": count for part, count in config.param_counts().items()},
        "kv_bytes_per_token_8k": config.kv_bytes_per_token(8192, itemsize),
    }


def measure(options: AgentOptions, seconds: float) -> dict[str, Any]:
    """Train on random documents for this long, and return the speed and the peak memory."""
    torch.manual_seed(options.seed)
    config = _model_config(options)
    model = Agent(config).eval()
    matmul_rate = perf.matmul_rate(find_device(options.device), options.precision)
    params, apply = functional(model)
    data = random_documents(config.vocab_size, config.context, options.batch_size or 1)
    init, step = training_step(options, model, apply)
    described = {"model": asdict(config)}
    row = perf.time_training(job("agent", options, init, step, params, data, described), 2, seconds)
    flops = sum(language_flops(model, data(i)) for i in range(8)) / 8 * row["steps_per_second"]
    tokens = row["examples_per_second"] * config.context
    return row | {
        "tokens_per_second": tokens,
        "tflops": flops / 1e12,
        "matmul_tflops": matmul_rate / 1e12,
        "mfu": flops / matmul_rate,
        "tokens_24h": round(tokens * SECONDS_PER_DAY),
        "tokens_per_param_24h": tokens * SECONDS_PER_DAY / model.param_counts()["backbone"],
    }


def language_flops(model: Agent, rows: Tensor) -> int:
    """The useful matmul FLOPs of a batch of windows, forward and backward.

    A weight costs 6 for each token. A query costs 12 for each feature of each key that it may see.
    Recomputation, the optimizer and masked attention are not counted.
    """
    config, tokens = model.config, rows[:, :-1]
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, nn.Linear))
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    keys = (positions - document_starts(tokens, config.separator) + 1).clamp_max(config.context)
    return 6 * weights * tokens.numel() + 12 * config.width * config.layers * int(keys.sum())


def random_documents(vocab_size: int, context: int, batch_size: int) -> Callable[[int], Tensor]:
    """Windows of random tokens, in which one token in 600 is the separator, 0."""

    def batch(step: int) -> Tensor:
        rng, shape = np.random.default_rng(step), (batch_size, context + 1)
        is_text = rng.random(shape) >= 1 / MEAN_DOCUMENT_TOKENS
        return torch.from_numpy(np.where(is_text, rng.integers(1, vocab_size, shape), 0))

    return batch


def _model_config(options: AgentOptions) -> AgentConfig:
    return model_config(options, options.vocab_size or 256, separator=0)
