"""The baseline for ternary training: the same ARB with float weights, in an eager loop."""

import torch

from bench.plain import training_step
from fnlab import optim
from fnlab.data import load_text, random_windows, scoring_windows
from fnlab.methods import nats_per_byte
from fnlab.models import Arb, ArbConfig

STEPS, BATCH, CONTEXT, BETAS = 700, 12, 64, (0.9, 0.99)


def new_model(seed, **shape):
    torch.manual_seed(seed)
    return Arb(ArbConfig(context=CONTEXT, **shape)).eval()


def rates(lr):
    return optim.warmup_constant_decay(lr, 50, STEPS, round(0.7 * STEPS))


def step_of(model, precision, lr):
    return training_step(
        model, lambda model, rows: model.loss(rows)[0], precision, rates=rates(lr), betas=BETAS
    )


@torch.no_grad()
def val_loss(losses, corpus):
    windows = scoring_windows(corpus.split(CONTEXT)[1], CONTEXT, 32)
    return nats_per_byte(losses, windows, corpus.tokenizer.token_bytes)


def train(path, precision, lr, seed):
    """Read the text, train with AdamW, and give the loss of the whole validation split."""
    corpus, model = load_text(path), new_model(seed)
    batches = random_windows(corpus.split(CONTEXT)[0], CONTEXT, BATCH, seed)
    step = step_of(model, precision, lr)
    for i in range(STEPS):
        step(batches(i))
    return val_loss(model.losses, corpus)
