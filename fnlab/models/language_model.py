"""What the language models share: logits, losses and decoding, around their own hidden states."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.methods.language import head_losses, mean_loss, soft_cap
from fnlab.nn.engram import ngrams
from fnlab.nn.layers import linear
from fnlab.nn.windowed import document_starts

LOGIT_CAP = 15.0


class LanguageModel(nn.Module):
    """`model(tokens)` gives logits. A token of -1 is padding, which nothing else attends to."""

    def __init__(self, width: int, vocab_size: int, separator: int | None) -> None:
        super().__init__()
        self.head, self.separator = linear(width, vocab_size, gain=0), separator

    def hidden(self, grams: Tensor, starts: Tensor, cache: Any) -> tuple[Tensor, Any, Any]:
        """From `ngrams`: hidden states, the cache that goes on from them, and more metrics."""
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        return self._logits(self.hidden(*self.read(tokens), None)[0])

    def losses(self, rows: Tensor) -> Tensor:
        """The loss of each token of `rows` after the first, without holding all the logits."""
        return self._losses(rows)[0]

    def loss(self, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """What a `loss_fn` returns. A metric whose name ends in `_loss` is added to the loss."""
        losses, extra = self._losses(rows)
        loss, metrics = mean_loss(losses, rows[:, 1:])
        auxiliary = [value for name, value in extra.items() if name.endswith("_loss")]
        return sum(auxiliary, loss), metrics | extra | (
            {"language_loss": loss} if auxiliary else {}
        )

    def decode(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """The last position's logits and the cache, from a prompt or from one more token."""
        if cache is None:
            grams, starts = self.read(tokens)
            position = torch.tensor(tokens.shape[1], device=tokens.device)
        else:
            opens = tokens == (-2 if self.separator is None else self.separator)
            starts = cache["starts"].where(~opens, cache["position"])
            position = cache["position"] + 1
            grams = torch.cat([tokens + 1, cache["grams"][:, 0, :-1] * ~opens], -1)[:, None]
        hidden, rings, _ = self.hidden(grams, starts, cache)
        if cache is None and rings:
            rings = self.get_submodule("body").as_rings(rings)  # type: ignore[operator]
        last = {"starts": starts[:, -1:], "grams": grams[:, -1:], "position": position}
        return self._logits(hidden[:, -1]), last | {"rings": rings}

    def read(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's `ngrams`, and the start of its document."""
        starts = document_starts(tokens, self.separator)
        return ngrams(tokens, starts), starts

    def _losses(self, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        hidden, _, extra = self.hidden(*self.read(rows[:, :-1]), None)
        return head_losses(hidden, self.head.weight, rows[:, 1:], LOGIT_CAP), extra

    def _logits(self, hidden: Tensor) -> Tensor:
        return soft_cap(F.linear(hidden, self.head.weight), LOGIT_CAP)
