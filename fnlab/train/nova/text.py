"""Nova on text: each token is predicted at the segment where it halts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import device_of
from fnlab.core.functional import functional
from fnlab.core.tree import Tree
from fnlab.methods.deep_supervision import Recurrence, Score, Solver, classification
from fnlab.methods.deep_supervision.scores import stablemax_logits
from fnlab.models.nova import TextNova


class TextReasoner:
    """A `TextNova` with its loss and halting rule, as the functions that score and sample text."""

    def __init__(self, model: TextNova, max_segments: int, confidence: float, stablemax: bool):
        self.model, self.max_segments, self.stablemax = model, max_segments, stablemax
        self.initial_params, apply = functional(model)
        self.recurrence = Recurrence(apply, model.start, per_token=True, confidence=confidence)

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

    def decode(self, params: Tree, tokens: Tensor, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        """The next token's logits. The whole window runs again, until its last token halts."""
        window = (tokens if cache is None else torch.cat([cache, tokens], 1))[
            :, -self.model.context :
        ]
        solver = Solver(self.recurrence, slots=len(window))
        for answer in solver.progress(params, {"inputs": window}, self.max_segments):
            if not answer.going[:, -1].any():
                break
        logits = answer.output[:, -1]
        return stablemax_logits(logits) if self.stablemax else logits, window
