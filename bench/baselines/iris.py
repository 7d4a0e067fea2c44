"""The baseline for IRIS: the same network in an eager loop, with the reference recipe.

Its optimizer is AdamW at 2e-4, where fnlab's default run has Muon, a higher rate and an EMA.
"""

import itertools
import math
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import fnlab
from bench.plain import training_step
from fnlab.data import Encoders, load_captioned
from fnlab.train.iris.pipeline import IrisPipeline
from fnlab.train.iris.training import QUICK_VALIDATION_EXAMPLES

STEPS, WARMUP, BATCH, LR = 5000, 500, 32, 2e-4


def rates(i):
    if i < WARMUP:
        return LR * (i + 1) / WARMUP
    return LR * (1 + math.cos(math.pi * (i - WARMUP) / (STEPS - WARMUP))) / 2


def batch_loss(model, x, text):
    t, target = torch.randn(len(x)).sigmoid(), torch.randn_like(x) - x
    text = text * (torch.rand(len(x), 1) >= 0.1)
    velocity = model(x + t[:, None, None, None] * target, t, {"text": text, "mask": text > 0})
    return (velocity - target).square().mean()


def step_of(model, precision):
    return training_step(model, batch_loss, precision, rates=rates, weight_decay=0.01)


def train(run_folder, precision):
    """Read a run's images, train its network anew, and score what the run's checks scored."""
    torch.manual_seed(0)
    config = fnlab.Run(run_folder).config()
    examples, val, _ = load_captioned(config["data"], None, Encoders())
    pipeline, whole = IrisPipeline.from_config(config), examples.batch(np.arange(len(examples)))
    loader = DataLoader(TensorDataset(whole["x"], whole["condition"]["text"]), BATCH, shuffle=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    step, start = step_of(pipeline.model, precision), time.perf_counter()
    for batch in itertools.islice(batches, STEPS):
        step(*batch)
    seconds, params = time.perf_counter() - start, fnlab.functional(pipeline.model)[0]
    loss = pipeline.score(params, val, QUICK_VALIDATION_EXAMPLES)["val_loss"]
    return {"val_loss": loss, "train_seconds": seconds}
