"""The baseline for Nova on text: `--config reference` in an eager loop."""

import time
from functools import partial

import torch

from bench.baselines.arb import BATCH, CONTEXT, val_loss
from bench.loops import segments
from bench.plain import training_step
from fnlab import optim
from fnlab.data import load_text, random_windows
from fnlab.models import NovaConfig, TextNova
from fnlab.train.nova import NovaOptions
from fnlab.train.nova.text import TextReasoner

REFERENCE = NovaConfig(width=128, layers=1, rule="hrm", h_cycles=2, l_cycles=2, halting="none")
STEPS, SEGMENTS = 1000, 4
LR = 6e-3  # The best of 1.5e-3, 3e-3, 6e-3 and 1e-2 under `--config reference`.


def train(path, precision):
    """Read the text, train, and score the whole validation split once."""
    torch.manual_seed(0)
    corpus, model = load_text(path), TextNova(REFERENCE, 256, CONTEXT)
    rows = random_windows(corpus.split(CONTEXT)[0], CONTEXT, BATCH, 0)
    step = training_step(
        model,
        segments({"task": "text", "update": "accumulate", "max_segments": SEGMENTS}),
        precision,
        rates=optim.warmup_cosine(LR, 100, STEPS, 1e-4),
        betas=(0.9, 0.95),
        weight_decay=0.1,
    )
    start = time.perf_counter()
    for i in range(STEPS):
        step(TextReasoner.batch(rows(i)))
    seconds = time.perf_counter() - start
    reasoner = TextReasoner(model.eval(), NovaOptions(max_segments=SEGMENTS))
    loss = val_loss(partial(reasoner.losses, reasoner.initial_params), corpus)
    return {"val_loss": loss, "train_seconds": seconds}
