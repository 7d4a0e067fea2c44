"""Dynamic loss scaling, which keeps small gradients from underflowing in fp16."""

import torch
from torch import Tensor

GROWTH_INTERVAL = 2000  # Finite steps in a row after which the scale doubles.
FINITE_STEPS = "calm"  # The key in checkpoints of that count, GradScaler's growth tracker.


def init(device: torch.device) -> dict[str, Tensor]:
    """Return the state before the first step."""
    return {
        "scale": torch.tensor(2.0**16, device=device),
        FINITE_STEPS: torch.tensor(0, device=device),
    }


def update(state: dict[str, Tensor], finite: Tensor) -> dict[str, Tensor]:
    """Halve the scale after an overflow and double it after many finite steps, like GradScaler."""
    finite_steps = torch.where(finite, state[FINITE_STEPS] + 1, 0)
    grow = finite_steps >= GROWTH_INTERVAL
    factor = torch.where(finite, torch.where(grow, 2.0, 1.0), 0.5)
    return {
        "scale": (state["scale"] * factor).clamp(1, 2.0**24),
        FINITE_STEPS: torch.where(grow, 0, finite_steps),
    }
