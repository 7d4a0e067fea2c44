"""Dynamic loss scaling, which keeps small gradients from vanishing in fp16."""

import torch
from torch import Tensor

GROWTH_INTERVAL = 2000


def init(device: torch.device) -> dict[str, Tensor]:
    return {
        "scale": torch.tensor(2.0**16, device=device),
        "calm": torch.tensor(0, device=device),  # Finite steps since the scale last changed.
    }


def update(state: dict[str, Tensor], finite: Tensor) -> dict[str, Tensor]:
    """Halve after an overflow and double after a calm stretch, as `torch.amp.GradScaler` does."""
    calm = (state["calm"] + 1) * finite
    grow = calm >= GROWTH_INTERVAL
    factor = torch.where(finite, torch.where(grow, 2.0, 1.0), 0.5)
    return {"scale": (state["scale"] * factor).clamp(1, 2.0**24), "calm": calm * ~grow}
