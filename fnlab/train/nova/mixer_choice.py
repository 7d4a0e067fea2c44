"""Choosing the mixer that suits some pairs, and the recipe that suits the mixer."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.data.pairs import Layout, Pairs
from fnlab.nn.layers import one_hot

CHEAP_ATTENTION_CELLS = 256
PROBED_SYMBOLS, PROBED_CELLS = 20, 100_000
CLEAR_GAIN = 0.93  # More distant cells must cut the squared error to this fraction.


def recipe_for(mixer: str, layout: Layout) -> dict[str, Any]:
    """The default size of the model and of its training. Large examples get smaller batches.

    Few segments let training see more examples, which most tasks gain more from than from depth.
    """
    cells, lr = layout.shape[0] * layout.shape[1], 0.01
    if mixer == "attention":
        width, steps, segments = 64, 5000, (2, 2)
        batch_size = min(32, 1024 // cells)
    elif mixer == "axial":
        width, steps, segments = 24, 3000, (16, 128)
        batch_size = min(16, 16_384 // (cells * len(layout.symbols)))
    else:
        width, steps, segments = 32, 4000, (min(16, 4 + cells // 50), 32)
        batch_size = min(8, 8192 // cells)
        # A larger grid has more cells that must all be right, so noisy weights cost it more.
        lr = min(lr, max(0.003, round(2.5 / cells, 3)))
    return {
        "lr": lr,
        "width": width,
        "num_steps": steps,
        "batch_size": max(2, batch_size),
        "max_segments": segments[0],
        "eval_segments": segments[1],
    }


def choose_mixer(layout: Layout, pairs: Pairs) -> Literal["local", "axial", "attention"]:
    """Fit three linear probes, which see a cell's neighbours, its row and column, and all cells."""
    height, width = layout.shape
    may_attend = height * width <= CHEAP_ATTENTION_CELLS
    if height == 1 or not layout.same_shape or len(layout.symbols) > PROBED_SYMBOLS:
        return "attention" if may_attend else "local"
    sample = pairs[:: len(pairs) * height * width // PROBED_CELLS + 1]
    # [examples, symbols, height, width]
    x, y = (
        one_hot(torch.as_tensor(ids), len(layout.symbols) + 1).movedim(-1, 1).double()
        for ids in (sample.inputs, sample.targets)
    )
    x, y = x - x.mean(0), y - y.mean(0)
    near = F.unfold(x, 3, padding=1).unflatten(-1, (height, width))
    lines = [x.mean(axis, keepdim=True).expand_as(x) for axis in (2, 3)]
    by_cell = [part.movedim(1, -1).flatten(0, 2) for part in (y, near, torch.cat(lines, 1))]
    local_error = _probe_error(by_cell[1], by_cell[0])
    axial_error = _probe_error(torch.cat(by_cell[1:], 1), by_cell[0])
    # This probe has a weight for each pair of cells, which all symbols share.
    by_symbol = (part.flatten(2).flatten(0, 1) for part in (x, y))
    if may_attend and _probe_error(*by_symbol) < CLEAR_GAIN * axial_error - 1e-3:
        return "attention"
    return "axial" if axial_error < CLEAR_GAIN * local_error - 1e-3 else "local"


def _probe_error(features: Tensor, targets: Tensor) -> float:
    """The share of the variance that a ridge regression leaves, on the rows that it did not see."""
    fitted = 3 * len(features) // 4
    x, y = features[:fitted], targets[:fitted]
    weights = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y)
    errors = features[fitted:] @ weights - targets[fitted:]
    return float(errors.square().sum() / (targets[fitted:].square().sum() + 1e-9))
