"""Text from any model that can read a prompt into a cache and go on a token at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnlab.compile.jit import jit
from fnlab.core import random
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.data.text.tokenizer import Tokenizer
from fnlab.data.text.windows import PADDING

# (params, tokens [batch, length], cache or None) -> (the last position's logits, cache)
Decode = Callable[[Tree, Tensor, Tree], tuple[Tensor, Tree]]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is chosen. A temperature of 0 takes the likeliest."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"the temperature must be at least 0, got {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")

    def filtered(self, logits: Tensor) -> Tensor:
        """The logits to draw from: tempered, then cut to `top_k`, then to `top_p`."""
        logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-20)
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits = logits.where(logits >= logits.topk(self.top_k).values[..., -1:], -math.inf)
        if self.top_p < 1:
            ranked = logits.sort(descending=True).values
            shares = ranked.softmax(-1)
            needed = ranked.where(shares.cumsum(-1) - shares < self.top_p, math.inf)
            logits = logits.where(logits >= needed.amin(-1, keepdim=True), -math.inf)
        return logits


class Generator:
    """Keeps its compiled step from call to call. `cache_key` is as for `jit`."""

    def __init__(
        self, decode: Decode, tokenizer: Tokenizer, *, compile: bool, cache_key: str | None = None
    ) -> None:
        self.decode, self.tokenizer = decode, tokenizer
        self.advance: Any = (
            jit(self._step, donate=[1], cache_key=cache_key) if compile else self._step
        )

    def _step(self, params: Tree, state: Any, sampling: Sampling) -> tuple[Any, Tensor]:
        logits, cache = self.decode(params, state["tokens"], state["cache"])
        keys, draws = torch.func.vmap(random.split)(state["keys"]).unbind(1)
        tokens = torch.func.vmap(random.categorical)(draws, sampling.filtered(logits))
        return {"tokens": tokens[:, None], "cache": cache, "keys": keys}, tokens

    def tokens(
        self,
        params: Tree,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling | None = None,
        seed: int = 0,
    ) -> Iterator[list[int]]:
        """The next token of each prompt, without end. Row `i` does not depend on the others."""
        if not (prompts and all(len(prompt) for prompt in prompts)):
            raise ValueError("each prompt needs at least one token")
        device, longest = device_of(params), max(map(len, prompts))
        sampling = sampling or Sampling()
        rows = [[PADDING] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
        keys = random.split(random.key(seed, device), len(prompts))
        state = {"tokens": torch.tensor(rows, device=device), "cache": None, "keys": keys}
        state, tokens = self._step(params, state, sampling)  # A prompt's length is never compiled.
        while True:
            yield tokens.tolist()
            state, tokens = self.advance(params, state, sampling)

    def stream(
        self, params: Tree, prompts: Sequence[str], max_tokens: int, **options: Any
    ) -> Iterator[list[str]]:
        """Each prompt's new text, a token at a time and always valid. A separator ends a text."""
        tokenizer = self.tokenizer
        encoded = [tokenizer.encode(prompt) or tokenizer.opening() for prompt in prompts]
        streams, going = [tokenizer.stream() for _ in prompts], [True] * len(prompts)
        for stream, ids in zip(streams, encoded, strict=True):
            for token in ids:  # Some tokens are spelled according to what came before.
                stream(token)
        for _, row in zip(range(max_tokens), self.tokens(params, encoded, **options), strict=False):
            going = [on and t != tokenizer.separator for on, t in zip(going, row, strict=True)]
            if not any(going):
                break
            yield [s(t) if on else "" for s, t, on in zip(streams, row, going, strict=True)]

    def texts(
        self, params: Tree, prompts: Sequence[str], max_tokens: int, **options: Any
    ) -> list[str]:
        """What `stream` gives, joined."""
        pieces = list(self.stream(params, prompts, max_tokens, **options))
        return ["".join(row[i] for row in pieces) for i in range(len(prompts))]
