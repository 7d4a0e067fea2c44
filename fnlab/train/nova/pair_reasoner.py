"""Nova's answers to pairs, and their scores."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.data.batching import in_order
from fnlab.data.pairs import Layout, Pairs
from fnlab.methods.deep_supervision import Score, Solver
from fnlab.models.pair_nova import PairNova
from fnlab.train.nova.options import NovaOptions
from fnlab.train.nova.reasoner import Reasoner, network_config

LOGITS_AT_A_TIME = 2**24


class PairReasoner(Reasoner):
    """A new `PairNova` for pairs with this layout."""

    def __init__(self, options: NovaOptions, layout: Layout) -> None:
        model = PairNova(
            network_config(options),
            len(layout.symbols),
            layout.shape,
            layout.same_shape,
            layout.question_symbols,
            len(layout.tasks),
        )
        super().__init__(model.eval(), options)
        self.layout = layout
        self._constants["same_shape"] = layout.same_shape

    def score(self, logits: Tensor, batch: dict[str, Tensor]) -> Score:
        """Padding is scored only where it gives an answer its shape."""
        score = super().score(logits, batch)
        return score._replace(real=batch["inputs"] > 0) if self.layout.same_shape else score

    def segment_flops(self, params: Tree, data: Mapping[str, Any]) -> float:
        states = math.prod(data["inputs"].shape[1:]) * (
            self.model.ids if self.model.by_symbol else 1
        )
        return self.model.segment_flops(states)

    def answer(
        self, params: Tree, pairs: Pairs, max_segments: int | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each pair's answer as ids, the segments that it ran, and its mean loss."""
        parts, size = [], pairs.inputs[0].size * self.model.ids
        for rows in in_order(len(pairs), LOGITS_AT_A_TIME // size + 1):
            batch = {name: torch.as_tensor(x).long() for name, x in vars(pairs[rows]).items()}
            questions = {"inputs": batch["inputs"], "tasks": batch["tasks"]}
            logits, depth, _ = self.solve(params, questions, max_segments, total=len(pairs))
            losses, _, real = self.score(logits.cpu(), batch)
            assert real is not None
            loss = (losses * real).sum((1, 2)) / real.sum((1, 2))
            parts.append((likeliest(logits).cpu().numpy(), depth.cpu().numpy(), loss.numpy()))
        ids, depths, mean_losses = map(np.concatenate, zip(*parts, strict=True))
        return ids, depths, mean_losses

    def scores(
        self, params: Tree, pairs: Pairs, max_segments: int | None = None
    ) -> dict[str, float]:
        """The loss, the accuracy on whole answers and on their cells, and the mean depth."""
        ids, depths, losses = self.answer(params, pairs, max_segments)
        correct = ids == pairs.targets
        is_solved = (_as_written(ids) == _as_written(pairs.targets)).all((1, 2))
        return {
            "val_loss": float(losses.mean()),
            "solved": float(is_solved.mean()),
            "cell_accuracy": float(correct[pairs.targets > 0].mean()),
            "mean_segments": float(depths.mean()),
        }

    def final_scores(
        self, params: Tree, pairs: Pairs, max_segments: int | None = None
    ) -> dict[str, Any]:
        """`scores`, and on a sample the two accuracies within 1, 2, 4 and more segments."""
        limit, sample = max_segments or self.max_segments, sample_of(pairs)
        scores, by_limit = self.scores(params, pairs, limit), dict[int, dict[str, float]]()
        for segments in (min(2**i, limit) for i in range((limit - 1).bit_length() + 1)):
            is_known = segments == limit and len(sample) == len(pairs)
            latest = scores if is_known else self.scores(params, sample, segments)
            if any(latest["mean_segments"] == x["mean_segments"] for x in by_limit.values()):
                break  # Every example had halted within the limit before.
            by_limit[segments] = latest
        return scores | {
            f"{name}_by_segments": {str(n): round(x[name], 4) for n, x in by_limit.items()}
            for name in ("solved", "cell_accuracy")
        }

    def attempts(self, params: Tree, pair: Pairs) -> list[np.ndarray]:
        """The answer to one pair after each segment."""
        questions = {"inputs": pair.inputs, "tasks": pair.tasks}
        steps = Solver(self.recurrence).progress(params, questions, self.max_segments)
        return [likeliest(answer.output)[0].cpu().numpy() for answer in steps]


def sample_of(pairs: Pairs, most: int = 256) -> Pairs:
    """At most so many pairs, spread evenly."""
    return pairs[:: math.ceil(len(pairs) / most)]


def likeliest(logits: Tensor) -> Tensor:
    """The ids of each answer. A grid is a rectangle, as long as its first row and first column."""
    ids = logits.argmax(-1)
    if logits.shape[1] == 1:
        return ids
    is_symbol = ids > 0
    is_symbol[:, 0, 0] = True
    inside = is_symbol[:, :, :1].cumprod(1) * is_symbol[:, :1].cumprod(2)
    return inside * (logits[..., 1:].argmax(-1) + 1)


def _as_written(ids: np.ndarray) -> np.ndarray:
    """Ids with the padding moved to the end of each row, since no written answer shows it."""
    return np.take_along_axis(ids, np.argsort(ids == 0, stable=True), -1)
