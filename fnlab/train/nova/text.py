"""Nova on text: each token is predicted at the segment where it halts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.methods.deep_supervision import Recurrence, Score, classification
from fnlab.methods.deep_supervision.scores import stablemax_logits
from fnlab.models.nova import TextNova
from fnlab.nn.windowed import document_starts, next_start


class TextReasoner:
    """A `TextNova` with its loss and halting rule, as the functions that score and sample text."""

    def __init__(self, model: TextNova, max_segments: int, confidence: float, stablemax: bool):
        self.model, self.max_segments, self.stablemax = model, max_segments, stablemax
        self.initial_params, self.apply = functional(model)
        self.recurrence = Recurrence(self.apply, model.start, per_token=True, confidence=confidence)

    @staticmethod
    def batch(rows: Tensor) -> dict[str, Tensor]:
        return {"inputs": rows[:, :-1], "targets": rows[:, 1:]}

    def score(self, logits: Tensor, batch: dict[str, Tensor]) -> Score:
        return classification(logits, batch["targets"], stablemax=self.stablemax)

    def by_segment(self, params: Tree, rows: Tensor, halting: bool = True) -> tuple[Tensor, Tensor]:
        """Each target's loss after each segment, `[segments, batch, length]`, and its depth."""
        slots, losses = self.recurrence.slots(self.batch(rows)), list[Tensor]()
        for _ in range(self.max_segments):
            going = slots["going"]
            result, slots = self.recurrence.advance(params, slots, self.max_segments, halting)
            new = self.score(result.output, slots["batch"]).losses
            losses.append(new.where(going, losses[-1]) if losses else new)
        return torch.stack(losses), slots["depth"]

    def losses(self, params: Tree, rows: Tensor) -> Tensor:
        return self.by_segment(params, rows)[0][-1]

    def depth_scores(self, params: Tree, windows: Iterable[Tensor]) -> dict[str, Any]:
        """The mean depth with halting, and the loss per token at each fixed depth."""
        parts = []
        for rows in tree.to(list(windows), device_of(params)):
            real = rows[:, 1:] >= 0
            fixed, depth = self.by_segment(params, rows, False)[0], self.by_segment(params, rows)[1]
            parts.append(torch.cat([fixed[:, real], depth[None, real]]))
        *losses, depth = torch.cat(parts, 1).mean(1).tolist()
        return {"mean_segments": depth, "loss_by_segment": [round(x, 4) for x in losses]}

    def predict(self, params: Tree, batch: dict[str, Tensor]) -> Tensor:
        return self.decode(params, batch["inputs"], None)[0]

    def decode(self, params: Tree, tokens: Tensor, cache: Tree) -> tuple[Tensor, Tree]:
        """Read a prompt, or one more token, as `fnlab.methods.Generator` asks.

        The cache holds the keys and values of every segment. A token that has halted still runs
        the later segments, because later tokens read what it computes there.
        """
        separator, slots = self.model.separator, self.recurrence.slots({"inputs": tokens})
        if cache is None:
            position, starts = None, document_starts(tokens, separator)
            rings, end = [()] * self.max_segments, torch.tensor(tokens.shape[1]).to(tokens.device)
        else:
            position, rings, end = cache["position"], [*cache["rings"]], cache["position"] + 1
            starts = next_start(cache["starts"], tokens, position, separator)
        logits = torch.zeros((), device=tokens.device)
        for i in range(self.max_segments):
            result, rings[i] = self.apply(
                params, slots["carry"], tokens, starts, position, rings[i], method="decode"
            )
            logits = torch.where(slots["going"][:, -1:], result.output[:, -1], logits)
            slots = self.recurrence.after(result, slots, self.max_segments)
        cache = {"starts": starts[:, -1:], "position": end, "rings": rings}
        return stablemax_logits(logits) if self.stablemax else logits, cache
