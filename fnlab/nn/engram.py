"""Engram: a memory of n-grams in hashed tables, which the hidden state gates."""

import itertools
import math

import torch
from torch import Tensor, nn

from fnlab.core.random import mix
from fnlab.nn.layers import embedding, linear, rms_norm

ORDERS = (2, 3)


def primes_from(least: int, count: int) -> list[int]:
    numbers = itertools.count(max(2, least))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, count))


def ngrams(tokens: Tensor, starts: Tensor) -> Tensor:
    """`[..., length, 3]`: each token and the two before it, plus 1, with 0 outside its document."""
    index = torch.arange(tokens.shape[-1], device=tokens.device)
    earlier = [
        (tokens.roll(back, -1) + 1) * (index - back >= starts) for back in range(max(ORDERS))
    ]
    return torch.stack(earlier, -1)


class Engram(nn.Module):
    """Each order has `heads` tables of different prime sizes, so two n-grams seldom share all their
    rows. The tables lie end to end in one embedding."""

    def __init__(self, width: int, rows: int, heads: int, size: int) -> None:
        super().__init__()
        self.heads, self.sizes = heads, primes_from(rows, heads * len(ORDERS))
        self.table = embedding(sum(self.sizes), size)
        self.key = linear(len(self.sizes) * size, width)
        self.value = linear(len(self.sizes) * size, width, gain=0)

    def rows(self, grams: Tensor) -> Tensor:
        """`[..., tables]`: the row that each table holds each of `ngrams` in."""
        hashes = [grams[..., 0]]
        for back in range(1, max(ORDERS)):
            hashes.append(mix(mix(hashes[-1]) ^ grams[..., back]))
        found = [
            hashes[ORDERS[i // self.heads] - 1] % prime + sum(self.sizes[:i])
            for i, prime in enumerate(self.sizes)
        ]
        return torch.stack(found, -1)

    def forward(self, h: Tensor, grams: Tensor) -> Tensor:
        memory = self.table(self.rows(grams)).flatten(-2)
        match = (rms_norm(h) * rms_norm(self.key(memory))).sum(-1, keepdim=True)
        return (match / math.sqrt(h.shape[-1])).sigmoid() * self.value(memory)
