"""Chats as training windows for fnlab's own language models.

Each answer is a document: the messages before it, as lines such as `User: ...`, and then its own
text. The separator that closes the document ends the turn.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.data.batching import in_order, shuffled
from fnlab.data.text.chats import Chat, written_out
from fnlab.data.text.corpus import load_text
from fnlab.data.text.tokenizer import Tokenizer
from fnlab.data.text.windows import PADDING, unscored
from fnlab.loop.console import say
from fnlab.methods.generation import Decode, Generator, Sampling
from fnlab.train.configs import base_config, resumed_config
from fnlab.train.in_memory import cached_file
from fnlab.train.text.chats import ChatSet, ChatSplit, trains_on_chats
from fnlab.train.text.in_memory import write_text
from fnlab.train.text.options import TextOptions
from fnlab.train.text.task import (
    QUICK_VALIDATION_TOKENS,
    TOKENS_PER_SCORING_BATCH,
    Losses,
    TextTask,
    printable,
    saved_tokenizer,
    score_windows,
)

# The prompt of `prompt_ids` in Jinja, for the programs that run an export.
CHAT_TEMPLATE = (
    "{{ eos_token }}"
    "{% for x in messages %}{{ x['role'] | capitalize }}: {{ x['content'] + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def text_task(options: TextOptions, context: int, tokenizer: Tokenizer | None = None) -> TextTask:
    """The task for the data that the options name, whether it is plain text or chats."""
    kind = ChatTask if trains_on_chats(options, resumed_config(options)) else TextTask
    return kind(options, context, tokenizer)


class ChatTask(TextTask):
    """A `TextTask` on chats. `train` and `val` hold whole windows, `[count, context + 1]`."""

    def __init__(self, options: TextOptions, context: int, tokenizer: Tokenizer | None) -> None:
        self.split, self.context = ChatSplit(options), context
        if tokenizer is None and (earlier := resumed_config(options) or base_config(options)):
            tokenizer = saved_tokenizer(earlier)
        if tokenizer is None:
            texts = cached_file(self.split.train.texts(), write_text)
            tokenizer = load_text(texts, **options.given("tokenizer", "vocab_size")).tokenizer
        self.tokenizer = tokenizer
        self.train = chat_rows(self.split.train, tokenizer, context)
        self.val = chat_rows(self.split.val, tokenizer, context)
        self.described = {**self.split.described, "saved_tokenizer": tokenizer.to_json()}

    def __str__(self) -> str:
        return str(self.split)

    @property
    def num_tokens(self) -> int:
        return len(self.train) * self.context

    def batches(self, options: TextOptions) -> Callable[[int], Tensor]:
        if (batch_size := options.batch_size or 1) > len(self.train):
            raise ValueError(
                f"--batch_size is {batch_size:,}, but the chats fill only {len(self.train):,} "
                f"windows of {self.context:,} tokens"
            )
        draw = shuffled(len(self.train), batch_size, options.seed)
        return lambda step: torch.from_numpy(self.train[draw(step)[0]]).long()

    def quick_scores(self, losses: Losses, params: Tree) -> dict[str, float]:
        sample = self.val[: max(1, QUICK_VALIDATION_TOKENS // self.context)]
        return score_rows(losses, params, sample, self.tokenizer)

    def final_scores(self, losses: Losses, params: Tree) -> dict[str, float]:
        return score_rows(losses, params, self.val, self.tokenizer)

    def show_sample(self, decode: Decode, params: Tree) -> None:
        chats = self.split.val
        if chats.learns == "messages":
            return super().show_sample(decode, params)
        asked = chats.chats[0][: chats.learned(chats.chats[0])[0]]
        prompts, stops = [prompt_ids(asked, self.tokenizer)], {self.tokenizer.separator}
        generator, greedy = (
            Generator(decode, self.tokenizer, compile=False),
            Sampling(temperature=0),
        )
        pieces = generator.stream_from_ids(params, prompts, 200, stops, sampling=greedy)
        question, answer = asked[-1]["content"][-200:], "".join(piece for (piece,) in pieces)
        say(f"A held-out prompt:\n{printable(question)}\nThe answer:\n{printable(answer)}\n")


def prompt_ids(messages: Chat, tokenizer: Tokenizer, role: str = "assistant") -> list[int]:
    """The tokens after which a model writes the next message, which is by `role`."""
    if tokenizer.separator is None:
        raise ValueError(
            "chats need a tokenizer with an end-of-text token: train a new model, with --tokenizer "
            "bytes or bpe"
        )
    history = "".join(
        f"{x['role'].capitalize()}: {x['content']}\n" for x in map(written_out, messages)
    )
    return [tokenizer.separator, *tokenizer.encode(f"{history}{role.capitalize()}:\n")]


def chat_rows(chats: ChatSet, tokenizer: Tokenizer, context: int) -> np.ndarray:
    """Pack the answers with their prompts into windows, `[count, context + 1]`.

    An answer is split between windows only if it does not fit into one with its prompt.
    """
    rows: list[list[int]] = []
    for chat in chats.chats:
        for i in chats.learned(chat):
            prompt = prompt_ids(chat[max(0, i - context) : i], tokenizer, chat[i]["role"])
            answer = [*tokenizer.encode(written_out(chat[i])["content"]), prompt[0]]
            for window in _windows(np.array(prompt + answer), len(prompt), context + 1):
                # The separator that ends one answer also opens the next document.
                if rows and len(rows[-1]) + len(window) - 1 <= context + 1:
                    rows[-1] += window[1:]
                else:
                    rows.append(window)
    packed = np.full((len(rows), context + 1), PADDING, np.int32)
    for target, row in zip(packed, rows, strict=True):
        target[: len(row)] = row
    return packed


def score_rows(
    losses: Losses, params: Tree, rows: np.ndarray, tokenizer: Tokenizer
) -> dict[str, float]:
    """The `val_loss` of the result of `chat_rows`, in nats per byte of the answers."""
    parts = in_order(len(rows), max(1, TOKENS_PER_SCORING_BATCH // rows.shape[1]))
    return score_windows(losses, params, (torch.tensor(rows[x]).long() for x in parts), tokenizer)


def _windows(ids: np.ndarray, first: int, size: int) -> Iterator[list[int]]:
    """Windows in which each token from `first` on is scored once, after at least half a window."""
    while first < len(ids):
        start = max(0, min(first - size // 2, len(ids) - size))
        yield [*unscored(ids[start:first]).tolist(), *ids[first : start + size].tolist()]
        first = start + size
