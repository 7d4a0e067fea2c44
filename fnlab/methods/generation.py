"""Autoregressive sampling from any model that decodes one token at a time with a cache."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fnlab.compile.costs import is_worth_compiling
from fnlab.compile.jit import jit
from fnlab.core import random, tree
from fnlab.core.devices import device_of
from fnlab.core.ranges import require_at_least, require_that
from fnlab.core.tree import Tree
from fnlab.data.text.tokenizer import Tokenizer
from fnlab.data.text.windows import PADDING

# (params, tokens [batch, length], cache or None) -> (the last position's logits, cache)
type Decode = Callable[[Tree, Tensor, Tree], tuple[Tensor, Tree]]

# The noise for several steps is drawn at once, up to about this many numbers.
CPU_DRAWS, ACCELERATOR_DRAWS = 2**14, 2**22
# Eager decoding is bound by the number of operators. For each weight tensor, a token takes about as
# long as this many FLOPs of large matmuls do.
CPU_FLOPS_PER_WEIGHT_TENSOR, ACCELERATOR_FLOPS_PER_WEIGHT_TENSOR = 1e7, 1e10


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the next token is drawn from the logits.

    Attributes:
        temperature: The logits are divided by this. At 0 the likeliest token is always chosen.
        top_k: Keep only this many of the likeliest tokens.
        top_p: Keep only the likeliest tokens whose probabilities add up to this.

    Example:
        >>> Sampling(top_k=2).filtered(torch.tensor([1.0, 2.0, 3.0]))
        tensor([-inf, -1.,  0.])

    References:
        Holtzman et al., "The Curious Case of Neural Text Degeneration", 2019, arXiv:1904.09751.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(0, temperature=self.temperature)
        require_at_least(1, top_k=self.top_k)
        require_that(lambda p: 0 < p <= 1, "above 0 and at most 1", {"top_p": self.top_p})

    def filtered(self, logits: Tensor) -> Tensor:
        """Apply the temperature, `top_k` and then `top_p` to logits `[..., vocab]`."""
        logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-20)
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits = logits.where(logits >= logits.topk(self.top_k).values[..., -1:], -math.inf)
        if self.top_p < 1:
            ranked = logits.sort(descending=True).values
            probs = ranked.softmax(-1)
            needed = ranked.where(probs.cumsum(-1) - probs < self.top_p, math.inf)
            logits = logits.where(logits >= needed.amin(-1, keepdim=True), -math.inf)
        return logits


class Generator:
    """Generates text from a `decode` function, and keeps its compiled step between calls.

    Args:
        decode: `(params, tokens, cache) -> (logits, cache)`. It is first given the prompts,
            `[batch, length]` with -1 as padding on the left, and a cache of None. After that it is
            given one token a row. The logits are those of the last position, `[batch, vocab]`.
        tokenizer: Turns prompts into ids, and ids into text.
        compile: Whether to compile the step that decodes one token.
        cache_key: As for `fnlab.jit`.

    Example:
        >>> from fnlab.data.text.tokenizer import ByteTokenizer
        >>> def next_byte(params, tokens, cache):
        ...     return params["table"][tokens[:, -1] + 1], cache
        >>> generator = Generator(next_byte, ByteTokenizer(), compile=False)
        >>> generator.texts({"table": torch.eye(256)}, ["a"], 3, sampling=Sampling(temperature=0))
        ['bcd']
    """

    def __init__(
        self, decode: Decode, tokenizer: Tokenizer, *, compile: bool, cache_key: str | None = None
    ) -> None:
        self.decode, self.tokenizer = decode, tokenizer
        self.advance: Any = (
            jit(self._step, donate=[1], cache_key=cache_key) if compile else self._step
        )

    def _step(self, params: Tree, state: Any, noise: Tensor, sampling: Sampling) -> Any:
        logits, cache = self.decode(params, state["tokens"], state["cache"])
        return {"tokens": _draw(logits, noise, sampling), "cache": cache}

    @torch.no_grad()
    def tokens(
        self,
        params: Tree,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling | None = None,
        seed: int = 0,
    ) -> Iterator[list[int]]:
        """Yield the next token of every prompt, without end. The rows do not affect each other.

        Args:
            params: The parameters for `decode`.
            prompts: The token ids of each prompt. Their lengths may differ.
            sampling: How tokens are drawn. By default, from the model's own distribution.
            seed: The same seed gives the same tokens.

        Yields:
            A list with one token id for each prompt.

        Raises:
            ValueError: If there is no prompt, or one is empty.
        """
        if not (prompts and all(len(prompt) for prompt in prompts)):
            raise ValueError("each prompt needs at least one token")
        device, longest = device_of(params), max(map(len, prompts))
        sampling = sampling or Sampling()
        rows = [[PADDING] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
        # The prompts are read eagerly, as their lengths vary.
        logits, cache = self.decode(params, torch.tensor(rows, device=device), None)
        noises = _gumbel_noise(random.key(seed, device), *logits.shape)
        state = {"tokens": _draw(logits, next(noises), sampling), "cache": cache}
        while True:
            yield state["tokens"][:, 0].tolist()
            state = self.advance(params, state, next(noises), sampling)

    def stream(
        self, params: Tree, prompts: Sequence[str], max_tokens: int, **options: Any
    ) -> Iterator[list[str]]:
        """Yield the new text of every prompt, one token at a time. A separator token ends a text.

        Args:
            params: The parameters for `decode`.
            prompts: The texts to continue. One may be empty.
            max_tokens: The most tokens to generate for each prompt.
            **options: `sampling` and `seed`, as for `tokens`.

        Yields:
            A list with one string for each prompt. A string is empty while a character is
                incomplete, and once its text has ended.
        """
        tokenizer = self.tokenizer
        encoded = [tokenizer.encode(prompt) or tokenizer.opening() for prompt in prompts]
        return self.stream_from_ids(params, encoded, max_tokens, {tokenizer.separator}, **options)

    def stream_from_ids(
        self,
        params: Tree,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        stops: Collection[int | None],
        **options: Any,
    ) -> Iterator[list[str]]:
        """As `stream`, for prompts that are token ids. Any token in `stops` ends a text."""
        streams, is_active = [self.tokenizer.stream() for _ in prompts], [True] * len(prompts)
        for stream, ids in zip(streams, prompts, strict=True):
            for token in ids:  # Some tokens are spelled according to what came before.
                stream(token)
        for _, row in zip(range(max_tokens), self.tokens(params, prompts, **options), strict=False):
            is_active = [on and t not in stops for on, t in zip(is_active, row, strict=True)]
            if not any(is_active):
                break
            yield [s(t) if on else "" for s, t, on in zip(streams, row, is_active, strict=True)]

    def texts(
        self, params: Tree, prompts: Sequence[str], max_tokens: int, **options: Any
    ) -> list[str]:
        """Return the whole continuation of each prompt. The arguments are those of `stream`."""
        pieces = list(self.stream(params, prompts, max_tokens, **options))
        return ["".join(row[i] for row in pieces) for i in range(len(prompts))]


def is_decoding_worth_compiling(params: Tree, max_tokens: int) -> bool:
    """Whether a sample of this many tokens is long enough to repay a compile."""
    device = device_of(params)
    is_cpu = device.type == "cpu"
    flops = CPU_FLOPS_PER_WEIGHT_TENSOR if is_cpu else ACCELERATOR_FLOPS_PER_WEIGHT_TENSOR
    return is_worth_compiling(flops * len(tree.leaves(params)) * max_tokens, device)


def _draw(logits: Tensor, noise: Tensor, sampling: Sampling) -> Tensor:
    """One token a row, `[batch, 1]`, by the Gumbel-max trick."""
    return (sampling.filtered(logits) + noise).argmax(-1, keepdim=True)


def _gumbel_noise(key: Tensor, rows: int, vocab_size: int) -> Iterator[Tensor]:
    """Yield `[rows, vocab_size]` for each step. A row's noise depends on its place and the step."""
    count = max(1, (CPU_DRAWS if key.is_cpu else ACCELERATOR_DRAWS) // (rows * vocab_size))

    def draw(row_key: Tensor, step: Tensor) -> Tensor:
        return random.gumbel(random.fold_in(row_key, step), (vocab_size,))

    row_keys = random.split(key, rows)
    draw_all = torch.func.vmap(torch.func.vmap(draw, in_dims=(0, None)), in_dims=(None, 0))
    for first in itertools.count(0, count):
        steps = torch.arange(first, first + count, device=key.device)
        yield from (noise.clone() for noise in draw_all(row_keys, steps))
