"""Chats or plain text as examples: token sequences that a model reads each by itself."""

from dataclasses import dataclass

import numpy as np

from fnlab.loop.console import warn
from fnlab.train.agent.pretrained.template import Template
from fnlab.train.text.chats import ChatSet

SEARCH_CHUNK = 1 << 22  # Tokens that are searched for separators at once.


@dataclass(frozen=True)
class Examples:
    """Stretches of one array of tokens, in which `unscored` has marked those of the prompts.

    Attributes:
        tokens: The array, which may be memory-mapped.
        spans: `[count, 2]`, where each example starts and stops.
        opening: Tokens that come before each example.
    """

    tokens: np.ndarray
    spans: np.ndarray
    opening: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> np.ndarray:
        start, stop = self.spans[index]
        return np.concatenate([np.array(self.opening, np.int64), self.tokens[start:stop]])

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens that the model reads of each example, which is all but the last."""
        return self.spans[:, 1] - self.spans[:, 0] + len(self.opening) - 1


def chat_examples(chats: ChatSet, template: Template, context: int) -> Examples:
    """The chats' examples. One that is longer than the context is cut, and then ends no turn."""
    kept, cut, lost = [], 0, 0
    for chat in chats.chats:
        if chats.learns == "answers":
            whole = list(template.examples(chat, chats.learned(chat), context + 1))
        else:
            whole = [template.whole(chat)]
        fitting = [x[: context + 1] for x in whole if (x[1 : context + 1] >= 0).any()]
        # What follows the last scored token teaches nothing.
        kept += [x[: np.flatnonzero(x >= 0)[-1] + 1].astype(np.int32) for x in fitting]
        cut += any(len(x) > context + 1 for x in whole)
        lost += not fitting
    if not kept:
        raise ValueError(f"no answer starts within {context:,} tokens: give a larger --context")
    if cut:
        warn(
            f"{cut:,} of {len(chats.chats):,} chats are cut at {context:,} tokens, which leaves "
            f"{lost:,} of them with no answer. A larger --context keeps more."
        )
    edges = np.cumulative_sum([len(x) for x in kept], include_initial=True)
    return Examples(np.concatenate(kept), np.stack([edges[:-1], edges[1:]], 1))


def text_examples(tokens: np.ndarray, template: Template, context: int) -> Examples:
    """Each document with the separator that ends it, in pieces of at most `context` tokens."""
    separator = template.tokenizer.eos_token_id
    ends = [
        start + 1 + np.flatnonzero(tokens[start : start + SEARCH_CHUNK] == separator)
        for start in range(0, len(tokens), SEARCH_CHUNK)
    ]
    edges = np.unique(np.concatenate([[0], *ends, [len(tokens)]]))
    counts = -(-np.diff(edges) // context)  # The number of pieces in each document.
    within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    starts = edges[:-1].repeat(counts) + within * context
    spans = np.stack([starts, np.append(starts[1:], len(tokens))], 1)
    return Examples(tokens, spans, (template.opening,))
