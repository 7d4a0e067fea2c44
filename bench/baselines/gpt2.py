"""The baseline for text: GPT-2 in an ordinary eager loop, at nanoGPT's settings for a CPU."""

import math
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from bench.plain import training_step
from fnlab.data import load_text, scoring_windows
from fnlab.methods import nats_per_byte, token_losses

WIDTH, LAYERS, HEADS, CONTEXT = 128, 4, 4, 64
BATCH, STEPS, WARMUP, LR = 12, 2000, 100, 1e-3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.up = (nn.Linear(WIDTH, n * WIDTH, bias=False) for n in (3, 4))
        self.out, self.down = (nn.Linear(n * WIDTH, WIDTH, bias=False) for n in (1, 4))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT2(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.places = nn.Embedding(vocab_size, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(
            *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False)
        )
        for name, p in self.named_parameters():
            if p.ndim == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(p, std=0.02 / math.sqrt(2 * LAYERS if residual else 1))

    def forward(self, tokens):
        return F.linear(self.body(self.embed(tokens) + self.places.weight), self.embed.weight)


def rates(i):
    if i < WARMUP:
        return LR * (i + 1) / WARMUP
    return LR * (0.55 + 0.45 * math.cos(math.pi * (i - WARMUP) / (STEPS - WARMUP)))


def batch_loss(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def train(path, precision):
    """Read the text, train, and score the whole validation split once.

    Like nanoGPT, it numbers only the bytes in use. Unlike nanoGPT, it neither validates nor saves
    during training, so it takes less time than nanoGPT's own script.
    """
    torch.manual_seed(0)
    corpus = load_text(path)
    alphabet, ids = np.unique(corpus.tokens, return_inverse=True)
    windows = torch.tensor(ids[: corpus.val_start]).unfold(0, CONTEXT + 1, 1)
    model = GPT2(len(alphabet))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": decay}
        for n, decay in ((2, 0.1), (1, 0))
    ]
    step = training_step(
        model, batch_loss, precision, rates=rates, params=groups, betas=(0.9, 0.99)
    )
    start = time.perf_counter()
    for _ in range(STEPS):
        step(windows[torch.randint(len(windows), (BATCH,))])
    seconds = time.perf_counter() - start
    with torch.no_grad():
        loss = nats_per_byte(
            lambda rows: token_losses(model(rows[:, :-1].clamp_min(0)), rows[:, 1:]),
            scoring_windows(ids[corpus.val_start :], CONTEXT, 32),
            np.ones(len(alphabet)),
        )
    return {"val_loss": loss, "train_seconds": seconds}
