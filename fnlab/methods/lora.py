"""LoRA: low-rank float adapters on weights that stay frozen."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fnlab.core import random

Adapters = dict[str, dict[str, Tensor]]


def lora_adapters(weights: Mapping[str, Tensor], rank: int, key: Tensor) -> Adapters:
    """An adapter for each matrix. They start by changing nothing."""
    matrices = {name: w for name, w in weights.items() if w.ndim == 2}
    return {
        name: {
            "down": random.normal(own.to(w.device), (rank, w.shape[1])) / w.shape[1] ** 0.5,
            "up": torch.zeros(len(w), rank, device=w.device),
        }
        for own, (name, w) in zip(random.split(key, len(matrices)), matrices.items(), strict=True)
    }


def with_lora(weights: Mapping[str, Tensor], adapters: Adapters) -> dict[str, Tensor]:
    """`weight + up @ down` for each adapted weight."""
    return {**weights, **{n: weights[n] + a["up"] @ a["down"] for n, a in adapters.items()}}
