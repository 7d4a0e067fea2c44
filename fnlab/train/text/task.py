"""A corpus made ready to train on, and the scores of a language model on it."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fnlab.compile.costs import is_worth_compiling
from fnlab.compile.jit import jit
from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.data.text.corpus import load_text
from fnlab.data.text.tokenizer import ByteTokenizer, Tokenizer
from fnlab.data.text.windows import random_windows, scoring_windows
from fnlab.loop.console import say
from fnlab.methods.generation import Decode, Generator, Sampling
from fnlab.methods.language import nats_per_byte
from fnlab.train.configs import (
    Config,
    base_config,
    describe_readers,
    describe_split,
    resumed_config,
    splits_by_content,
    uses_legacy_readers,
)
from fnlab.train.text.chats import are_chats, trains_on_chats
from fnlab.train.text.options import TextOptions

type Losses = Callable[[Tree, Tensor], Tensor]  # (params, windows) -> the loss of each target

QUICK_VALIDATION_TOKENS = 2**14  # Scored at each validation during training.
FINAL_VALIDATION_BYTES = 2_000_000
TOKENS_PER_SCORING_BATCH = 2048
SHOWN_TOKENS = 60


class TextTask:
    """A corpus, split for training and validation.

    Args:
        options: They name the data and the tokenizer.
        context: Tokens in a training window.
        tokenizer: By default that of the run that is resumed or started from, or else a new one.
        stored: The config of a finished run, whose split is wanted for scoring.
    """

    def __init__(
        self,
        options: TextOptions,
        context: int,
        tokenizer: Tokenizer | None = None,
        stored: Config | None = None,
    ) -> None:
        stored = stored or resumed_config(options)
        if trains_on_chats(options, stored):
            raise ValueError(
                f"{options.data} holds chats, which this model cannot learn: train on them with "
                "fnlab agent or fnlab ternary"
            )
        if not stored and options.val_data and are_chats(options.val_data, options.text_field):
            raise ValueError("--val_data holds chats, so --data must hold chats too")
        if tokenizer is None and (earlier := stored or base_config(options)):
            tokenizer = saved_tokenizer(earlier)
        by_content = splits_by_content(stored)
        legacy = uses_legacy_readers(stored)
        reading = dict[str, Any](options.given("text_field", "token_dtype"), legacy=legacy)
        choice = {"tokenizer": tokenizer} if tokenizer else options.given("tokenizer", "vocab_size")
        corpus = load_text(options.data, **choice, **reading)
        self.tokenizer, self.context, self.documents = corpus.tokenizer, context, corpus.documents
        val = None
        if options.val_data:
            val = load_text(options.val_data, tokenizer=self.tokenizer, **reading)
        self.train, self.val = corpus.split(context, val, by_content=by_content)
        self.described = {
            "data_digest": corpus.digest,
            "val_digest": val.digest if val else None,
            "saved_tokenizer": self.tokenizer.to_json(),
            **describe_split(by_content),
            **describe_readers(legacy),
        }

    def __str__(self) -> str:
        """What was read, for the start of a run."""
        unit = "bytes" if isinstance(self.tokenizer, ByteTokenizer) else "tokens"
        documents = "1 document" if self.documents == 1 else f"{self.documents:,} documents"
        opening = self.tokenizer.decode(self.train[:SHOWN_TOKENS].tolist())
        return (
            f"Text in {documents}: {len(self.train):,} {unit} to train on, and "
            f"{len(self.val):,} to validate on.\nIt begins: {opening!r}"
        )

    @property
    def num_tokens(self) -> int:
        """The number of tokens to train on."""
        return len(self.train)

    def with_length[O: TextOptions](
        self, options: O, *, batch_size: int, num_steps: int, max_epochs: float
    ) -> O:
        """The options with these defaults, which are lowered to suit a small corpus."""
        batch_size = options.batch_for(batch_size, self.num_tokens // self.context - 1)
        enough = max(100, round(max_epochs * self.num_tokens / (batch_size * self.context), -1))
        num_steps = options.num_steps or min(num_steps, int(enough))
        return dataclasses.replace(options, batch_size=batch_size, num_steps=num_steps)

    def batches(self, options: TextOptions) -> Callable[[int], Tensor]:
        """A function from the step to training windows, `[batch, context + 1]`."""
        return random_windows(self.train, self.context, options.batch_size or 1, options.seed)

    def validation_sample(self) -> Iterator[Tensor]:
        """A fixed sample of windows, spread over the validation split."""
        return _windows(self.val, self.context, QUICK_VALIDATION_TOKENS, spread=True)

    def quick_scores(self, losses: Losses, params: Tree) -> dict[str, float]:
        """The `val_loss` of `validation_sample`."""
        return score_windows(losses, params, self.validation_sample(), self.tokenizer)

    def final_scores(self, losses: Losses, params: Tree) -> dict[str, float]:
        """The `val_loss` of the validation split, up to its first 2 MB."""
        sizes = self.tokenizer.token_bytes[self.val[1 : FINAL_VALIDATION_BYTES + 1]]
        count = int(np.searchsorted(sizes.cumsum(), FINAL_VALIDATION_BYTES, side="right"))
        return score_tokens(losses, params, self.val[: count + 1], self.tokenizer, self.context)

    def show_sample(self, decode: Decode, params: Tree) -> None:
        """Print a few generated lines, so that a user sees what the final loss means."""
        generator = Generator(decode, self.tokenizer, compile=False)
        (text,) = generator.texts(params, [""], 200, sampling=Sampling(temperature=0.8))
        say(f"A sample:\n{printable(text)}\n")


def printable(text: str) -> str:
    """A text without the characters that would control a terminal."""
    return "".join(c for c in text.strip() if c.isprintable() or c in "\n\t")


def saved_tokenizer(config: Config) -> Tokenizer:
    """The tokenizer that a run on text trained with.

    Args:
        config: The run's config, from `fnlab.Run(DIR).config()`.

    Returns:
        The tokenizer. `fnlab.load_model(DIR).tokenizer` is the same.

    Example:
        ```python
        tokenizer = fnlab.train.saved_tokenizer(fnlab.Run("runs/agent-1").config())
        ```
    """
    return Tokenizer.from_json(config["saved_tokenizer"])


def score_tokens(
    losses: Losses, params: Tree, tokens: np.ndarray, tokenizer: Tokenizer, context: int
) -> dict[str, float]:
    """The `val_loss` of all of `tokens` in nats per byte, over windows that do not overlap."""
    worth_compiling = is_worth_compiling(2 * tree.size(params) * len(tokens), device_of(params))
    if worth_compiling and all(x.is_contiguous() for x in tree.leaves(params)):
        losses = jit(losses)
    return score_windows(losses, params, _windows(tokens, context), tokenizer)


def _windows(
    tokens: np.ndarray, context: int, max_tokens: int | None = None, spread: bool = False
) -> Iterator[Tensor]:
    batch_size = max(1, TOKENS_PER_SCORING_BATCH // context)
    return scoring_windows(tokens, context, batch_size, max_tokens, spread)


def score_windows(
    losses: Losses, params: Tree, windows: Iterator[Tensor], tokenizer: Tokenizer
) -> dict[str, float]:
    """The `val_loss` of some batches of windows, in nats per byte."""
    placed = (rows.to(device_of(params)) for rows in windows)
    return {"val_loss": nats_per_byte(partial(losses, params), placed, tokenizer.token_bytes)}
