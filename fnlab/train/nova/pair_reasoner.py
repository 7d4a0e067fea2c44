"""Nova's answers to pairs, and their scores."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnlab.core.tree import Tree
from fnlab.data.batching import in_order
from fnlab.data.pairs import Layout, Pairs
from fnlab.methods.deep_supervision import Score
from fnlab.models.pair_nova import PairNova
from fnlab.train.nova.options import NovaOptions
from fnlab.train.nova.pair_pictures import plot_attempts, plot_by_segments
from fnlab.train.nova.reasoner import Reasoner, network_config

LOGITS_AT_A_TIME = 2**24
CPU_STATES = 8192  # Small examples run many at a time, to spread the cost of each operator's call.
SAMPLED_CELLS = 2**16
SPREADING_SLOWDOWN = 3  # Run eagerly, spreading takes about twice as long as the network.


class PairReasoner(Reasoner):
    """A new `PairNova` for pairs with this layout."""

    surest = True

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
        self.cpu_slots = max(self.cpu_slots, min(64, CPU_STATES // self._states(layout.shape)))
        self._constants["layout"] = layout.to_config()

    def score(self, logits: Tensor, batch: dict[str, Tensor]) -> Score:
        """Padding is scored only where it gives an answer its shape."""
        score = super().score(logits, batch)
        return score._replace(real=batch["inputs"] > 0) if self.layout.same_shape else score

    def segment_flops(self, data: Mapping[str, Any]) -> float:
        flops = self.model.segment_flops(self._states(data["inputs"].shape[1:]))
        return SPREADING_SLOWDOWN * flops if self.model.spreading else flops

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
        depth = {"mean_segments": float(depths.mean())}
        return {"val_loss": float(losses.mean())} | _accuracies(ids, pairs.targets) | depth

    def final_scores(
        self,
        params: Tree,
        pairs: Pairs,
        pictures: Path | None = None,
        max_segments: int | None = None,
    ) -> dict[str, Any]:
        """`scores`, and a sample's accuracies by segments. `pictures` is a folder for two plots."""
        sample = sample_of(pairs)
        attempts = self.attempts(params, sample, max_segments)
        scores = self.scores(params, pairs, max_segments) | _scores_by_segments(attempts, sample)
        if pictures:
            plot_by_segments(pictures / "accuracy.png", scores)
            # A solved pair whose first attempt was poor shows the most.
            first, last = (attempts[[0, -1]] != sample.targets).sum((2, 3))
            i = int(np.argmax(first + 1e6 * (last == 0)))
            symbols = self.layout.symbols
            plot_attempts(pictures / "filling.png", symbols, sample[i : i + 1], attempts[:, i])
        return scores

    def attempts(self, params: Tree, pairs: Pairs, max_segments: int | None = None) -> np.ndarray:
        """The answers after each segment until all have halted, `[segments, *inputs.shape]`."""
        parts, limit = [], max_segments or self.max_segments
        solver = self.solver(self.cpu_slots)
        for rows in in_order(len(pairs), solver.slots):  # These start together, and keep in step.
            questions = {"inputs": pairs.inputs[rows], "tasks": pairs.tasks[rows]}
            steps = solver.progress(params, questions, limit)
            parts.append([likeliest(answer.output).short().cpu().numpy() for answer in steps])
        depth = max(map(len, parts))
        return np.concatenate([part + part[-1:] * (depth - len(part)) for part in parts], 1)

    def _states(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * (self.model.ids if self.model.by_symbol else 1)


def _scores_by_segments(attempts: np.ndarray, pairs: Pairs) -> dict[str, dict[str, float]]:
    """The two accuracies within 1, 2, 4 and more segments."""
    limits = {min(2**i, len(attempts)) for i in range(len(attempts).bit_length() + 1)}
    scores = {str(n): _accuracies(attempts[n - 1], pairs.targets) for n in sorted(limits)}
    return {
        f"{name}_by_segments": {n: round(x[name], 4) for n, x in scores.items()}
        for name in ("solved", "cell_accuracy")
    }


def _accuracies(ids: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    return {
        "solved": float((_as_written(ids) == _as_written(targets)).all((1, 2)).mean()),
        "cell_accuracy": float((ids == targets)[targets > 0].mean()),
    }


def sample_of(pairs: Pairs, most: int = 256) -> Pairs:
    """At most so many pairs, and fewer if they are large, spread evenly."""
    most = min(most, SAMPLED_CELLS // pairs.inputs[0].size)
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
