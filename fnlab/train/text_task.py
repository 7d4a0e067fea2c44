"""What the commands on text share: the corpus, its scores, and showing samples."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fnlab.compile.jit import is_worth_compiling, jit
from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.tree import Tree
from fnlab.data.text.corpus import load_text
from fnlab.data.text.tokenizer import Tokenizer
from fnlab.data.text.windows import random_windows, scoring_windows
from fnlab.loop.console import say
from fnlab.methods.generation import Decode, Generator, Sampling
from fnlab.methods.language import nats_per_byte
from fnlab.train.cli import stored_options
from fnlab.train.experiment import require_same_data
from fnlab.train.splitting import describe_split, resumed_config, splits_by_content
from fnlab.train.text_options import EvaluateOptions, SampleOptions, TextOptions

Losses = Callable[[Tree, Tensor], Tensor]  # (params, windows) -> each target's loss

CHECKED_TOKENS = 2**14  # Scored at each validation during training.
FINAL_BYTES = 2_000_000
TOKENS_A_BATCH = 2048
WORTH_COMPILING_DECODES = 5000  # Tokens in a row: they take about as long eagerly as a compile.


class TextTask:
    """A corpus, split for training and validation. `stored` is the config of a run to score."""

    def __init__(
        self,
        options: TextOptions,
        context: int,
        tokenizer: Tokenizer | None = None,
        stored: Mapping[str, Any] | None = None,
    ) -> None:
        stored = stored or resumed_config(options)
        if tokenizer is None and stored and "saved_tokenizer" in stored:
            tokenizer = saved_tokenizer(stored)
        by_content = splits_by_content(stored)
        reading = options.given("text_field", "token_dtype")
        choice = {"tokenizer": tokenizer} if tokenizer else options.given("tokenizer", "vocab_size")
        corpus = load_text(options.data, **choice, **reading)
        self.tokenizer, self.context = corpus.tokenizer, context
        val = options.val_data and load_text(options.val_data, tokenizer=self.tokenizer, **reading)
        self.train, self.val = corpus.split(context, val or None, by_content=by_content)
        self.described = {
            "data_digest": corpus.digest,
            "val_digest": val and val.digest,
            "saved_tokenizer": self.tokenizer.to_json(),
            **describe_split(by_content),
        }

    def sized[T: TextOptions](
        self, options: T, batch_size: int, num_steps: int, epochs: float
    ) -> T:
        """With the batch and the length filled in, if they were left open: a small corpus gets
        no more than `epochs` passes."""
        batch_size = options.batch_for(batch_size, len(self.train) // self.context - 1)
        enough = max(100, round(epochs * len(self.train) / (batch_size * self.context), -1))
        num_steps = options.num_steps or min(num_steps, int(enough))
        return dataclasses.replace(options, batch_size=batch_size, num_steps=num_steps)

    def batches(self, options: TextOptions) -> Callable[[int], Tensor]:
        return random_windows(self.train, self.context, options.batch_size or 1, options.seed)

    def sample(self) -> Iterator[Tensor]:
        """A fixed sample of windows, spread over the validation split."""
        return _windows(self.val, self.context, CHECKED_TOKENS, spread=True)

    def check(self, losses: Losses, params: Tree) -> dict[str, float]:
        """The score of `sample`."""
        return _scored(losses, params, self.sample(), self.tokenizer)

    def final(self, losses: Losses, params: Tree) -> dict[str, float]:
        """The score of the validation split, up to its first 2 MB."""
        sizes = self.tokenizer.token_bytes[self.val[1 : FINAL_BYTES + 1]]
        count = int(np.searchsorted(sizes.cumsum(), FINAL_BYTES, side="right"))
        return score(losses, params, self.val[: count + 1], self.tokenizer, self.context)


def score(
    losses: Losses, params: Tree, tokens: np.ndarray, tokenizer: Tokenizer, context: int
) -> dict[str, float]:
    """Nats a byte, over windows that do not overlap."""
    worth_it = is_worth_compiling(2 * tree.size(params) * len(tokens), device_of(params))
    if worth_it and all(x.is_contiguous() for x in tree.leaves(params)):
        losses = jit(losses)
    return _scored(losses, params, _windows(tokens, context), tokenizer)


def _windows(
    tokens: np.ndarray, context: int, most: int | None = None, spread: bool = False
) -> Iterator[Tensor]:
    return scoring_windows(tokens, context, max(1, TOKENS_A_BATCH // context), most, spread)


def _scored(
    losses: Losses, params: Tree, windows: Iterator[Tensor], tokenizer: Tokenizer
) -> dict[str, float]:
    placed = (rows.to(device_of(params)) for rows in windows)
    return {"val_loss": nats_per_byte(partial(losses, params), placed, tokenizer.token_bytes)}


def saved_tokenizer(config: Mapping[str, Any]) -> Tokenizer:
    return Tokenizer.from_json(config["saved_tokenizer"])


def evaluate_text(
    options: EvaluateOptions, config: Mapping[str, Any], losses: Losses, params: Tree
) -> dict[str, float]:
    """The scores of other text, or else of the whole split that a run validated on."""
    trained, tokenizer = stored_options(TextOptions, config), saved_tokenizer(config)
    context = config["model"]["context"]
    if options.data:
        reading = trained.given("text_field", "token_dtype") | options.given("text_field")
        tokens = load_text(options.data, tokenizer=tokenizer, **reading).tokens
        if len(tokens) < 2:
            raise ValueError(f"{options.data} is too short: scoring needs at least 2 tokens")
    else:
        task = TextTask(trained, context, tokenizer, config)
        require_same_data(config, task.described)
        tokens = task.val
    return score(losses, params, tokens, tokenizer, context) | {"tokens": len(tokens) - 1}


def sample_text(
    options: SampleOptions,
    tokenizer: Tokenizer,
    decode: Decode,
    params: Tree,
    compiles: bool = True,
) -> None:
    """Write each sample after its prompt. One is streamed, and several are drawn together."""
    sampling = Sampling(**options.given("temperature", "top_k", "top_p"))
    compiles = compiles and options.max_tokens >= WORTH_COMPILING_DECODES
    generator = Generator(decode, tokenizer, compile=compiles)
    prompts, choices = [options.prompt] * options.num, {"sampling": sampling, "seed": options.seed}
    tokenizer.encode(options.prompt)  # A prompt that cannot be read must leave no file.
    with options.out.open("x", encoding="utf-8") if options.out else nullcontext(sys.stdout) as out:
        if options.num == 1:
            print(options.prompt, end="", file=out)
            for (piece,) in generator.stream(params, prompts, options.max_tokens, **choices):
                print(piece, end="", file=out, flush=True)
            print(file=out)
        else:
            texts = generator.texts(params, prompts, options.max_tokens, **choices)
            print(*(options.prompt + text for text in texts), sep="\n---\n", file=out)


def show_sample(tokenizer: Tokenizer, decode: Decode, params: Tree) -> None:
    """A few lines at the end of training, so that a user sees what the loss means."""
    generator = Generator(decode, tokenizer, compile=False)
    (text,) = generator.texts(params, [""], 200, sampling=Sampling(temperature=0.8))
    say("A sample:\n" + "".join(c for c in text.strip() if c.isprintable() or c in "\n\t") + "\n")
