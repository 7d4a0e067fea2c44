"""The base class of the language models: logits, losses and decoding from their hidden states."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.core.tree import Tree
from fnlab.data.text.windows import token_ids
from fnlab.methods.language import head_losses, mean_loss, soft_cap
from fnlab.nn.engram import ngrams
from fnlab.nn.layers import linear
from fnlab.nn.windowed import document_starts, next_start

LOGIT_CAP = 15.0

# The hidden states `[batch, length, width]`, the key-value cache, and any further metrics.
type Hidden = tuple[Tensor, Tree, dict[str, Tensor]]


class LanguageModel(nn.Module):
    """A causal language model. A subclass implements `hidden`.

    A token of -1 is padding, which no other position attends to. A token that `unscored` has
    marked is read as usual, but has no loss.

    Args:
        width: The size of a hidden state.
        vocab_size: The number of token ids.
        separator: The token between documents, or None.
        arch: With `"llama"`, the logits are not soft-capped.
    """

    def __init__(
        self, width: int, vocab_size: int, separator: int | None, arch: str | None = None
    ) -> None:
        super().__init__()
        self.logit_cap = None if arch else LOGIT_CAP
        self.head, self.separator = linear(width, vocab_size, gain=0), separator

    def hidden(self, grams: Tensor, starts: Tensor, cache: Tree) -> Hidden:
        """Compute the hidden states from the two results of `read`, and from a cache or None."""
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        """Map token ids `[batch, length]` to logits `[batch, length, vocab_size]`."""
        return self._logits(self.hidden(*self.read(tokens), None)[0])

    def losses(self, rows: Tensor) -> Tensor:
        """Map windows `[batch, context + 1]` to each next token's loss, `[batch, context]`."""
        return self._losses(rows)[0]

    def loss(self, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The `(loss, metrics)` pair of a `loss_fn`, for windows `[batch, context + 1]`.

        A metric of `hidden` whose name ends in `_loss` is an auxiliary loss, and is added.
        """
        losses, extra = self._losses(rows)
        loss, metrics = mean_loss(losses, rows[:, 1:])
        auxiliary = [value for name, value in extra.items() if name.endswith("_loss")]
        metrics |= extra
        if auxiliary:
            metrics["language_loss"] = loss
        return sum(auxiliary, loss), metrics

    def decode(self, tokens: Tensor, cache: Tree = None) -> tuple[Tensor, Tree]:
        """Read a prompt, or one more token, as `fnlab.methods.Generator` asks.

        Args:
            tokens: `[batch, length]` for a prompt, or `[batch, 1]` with a cache.
            cache: None for a prompt, and after that the cache that the last call returned.

        Returns:
            The last position's logits, `[batch, vocab_size]`, and the new cache.
        """
        if cache is None:
            grams, starts = self.read(tokens)
            position = torch.tensor(tokens.shape[1], device=tokens.device)
        else:
            starts = next_start(cache["starts"], tokens, cache["position"], self.separator)
            position = cache["position"] + 1
            earlier = cache["grams"][..., :-1] * (starts != cache["position"])[..., None]
            grams = torch.cat([tokens[..., None] + 1, earlier], -1)
        hidden, rings, _ = self.hidden(grams, starts, cache)
        if cache is None and rings:
            rings = self.get_submodule("body").as_rings(rings)  # type: ignore[operator]
        last = {"starts": starts[:, -1:], "grams": grams[:, -1:], "position": position}
        return self._logits(hidden[:, -1]), last | {"rings": rings}

    def read(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For each position, its last three tokens (see `ngrams`) and where its document starts."""
        tokens = token_ids(tokens)
        starts = document_starts(tokens, self.separator)
        return ngrams(tokens, starts), starts

    def _losses(self, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        hidden, _, extra = self.hidden(*self.read(rows[:, :-1]), None)
        return head_losses(hidden, self.head.weight, rows[:, 1:], self.logit_cap), extra

    def _logits(self, hidden: Tensor) -> Tensor:
        return soft_cap(F.linear(hidden, self.head.weight), self.logit_cap)
