"""Engram: a memory of n-grams in hashed embedding tables, gated by the hidden state."""

import itertools
import math

import torch
from torch import Tensor, nn

from fnlab.core.random import mix
from fnlab.nn.layers import embedding, linear, rms_norm

ORDERS = (2, 3)  # The lengths of the n-grams.


def primes_from(least: int, count: int) -> list[int]:
    """The first `count` primes that are at least `least`."""
    numbers = itertools.count(max(2, least))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, count))


def ngrams(tokens: Tensor, starts: Tensor) -> Tensor:
    """Each token and the two before it, as `[..., length, 3]`.

    Token ids are raised by 1, so that 0 can stand for a position before the document's start.

    Args:
        tokens: `[..., length]`.
        starts: `[..., length]`, the position at which each token's document starts.
    """
    index = torch.arange(tokens.shape[-1], device=tokens.device)
    earlier = [(tokens.roll(lag, -1) + 1) * (index - lag >= starts) for lag in range(max(ORDERS))]
    return torch.stack(earlier, -1)


class Engram(nn.Module):
    """Looks up each position's 2-gram and 3-gram, and gates the result by the hidden state.

    Each n-gram order has several hash tables of different prime sizes, so two n-grams seldom
    collide in all of them. The tables are stored one after another in a single embedding.

    Args:
        width: The size of the hidden state.
        rows: The least number of rows in a table.
        heads: The number of tables for each order.
        size: The number of features in a row.

    References:
        Cheng et al., "Conditional Memory via Scalable Lookup: A New Axis of Sparsity for Large
        Language Models", 2026.
    """

    def __init__(self, width: int, rows: int, heads: int, size: int) -> None:
        super().__init__()
        self.heads, self.sizes = heads, primes_from(rows, heads * len(ORDERS))
        self.table = embedding(sum(self.sizes), size)
        self.key = linear(len(self.sizes) * size, width)
        self.value = linear(len(self.sizes) * size, width, gain=0)

    def rows(self, grams: Tensor) -> Tensor:
        """The embedding rows, `[..., tables]`, that the result of `ngrams` hashes to."""
        hashes = [grams[..., 0]]
        for lag in range(1, max(ORDERS)):
            hashes.append(mix(mix(hashes[-1]) ^ grams[..., lag]))
        found = [
            hashes[ORDERS[i // self.heads] - 1] % prime + sum(self.sizes[:i])
            for i, prime in enumerate(self.sizes)
        ]
        return torch.stack(found, -1)

    def forward(self, h: Tensor, grams: Tensor) -> Tensor:
        """What to add to the hidden states `h`, `[..., length, width]`, given their `ngrams`."""
        memory = self.table(self.rows(grams)).flatten(-2)
        similarity = (rms_norm(h) * rms_norm(self.key(memory))).sum(-1, keepdim=True)
        return (similarity / math.sqrt(h.shape[-1])).sigmoid() * self.value(memory)
