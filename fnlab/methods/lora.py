"""LoRA: low-rank float adapters on weights that stay frozen."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fnlab.core import random
from fnlab.core.ranges import require_at_least

type Adapters = dict[str, dict[str, Tensor]]


def lora_adapters(weights: Mapping[str, Tensor], rank: int, key: Tensor) -> Adapters:
    """Make a low-rank adapter for each matrix. The adapters start out changing nothing.

    Args:
        weights: Weights by name. Those that do not have two axes get no adapter.
        rank: The rank of each adapter.
        key: The random key for the initial values.

    Returns:
        For each matrix `[out, in]`, a dict with a random `"down"` of `[rank, in]` and an `"up"` of
            zeros, `[out, rank]`. Train these as the parameters, through `with_lora`.

    Raises:
        ValueError: If `rank` is below 1.

    Example:
        >>> adapters = lora_adapters({"w": torch.ones(6, 4)}, rank=2, key=random.key(0))
        >>> adapters["w"]["down"].shape, adapters["w"]["up"].shape
        (torch.Size([2, 4]), torch.Size([6, 2]))

    References:
        Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021, arXiv:2106.09685.
    """
    require_at_least(1, rank=rank)
    matrices = {name: weight for name, weight in weights.items() if weight.ndim == 2}
    adapters = {}
    for name, matrix_key in zip(matrices, random.split(key, len(matrices)), strict=True):
        (outputs, inputs), device = matrices[name].shape, matrices[name].device
        adapters[name] = {
            "down": random.normal(matrix_key.to(device), (rank, inputs)) / inputs**0.5,
            "up": torch.zeros(outputs, rank, device=device),
        }
    return adapters


def with_lora(weights: Mapping[str, Tensor], adapters: Adapters) -> dict[str, Tensor]:
    """Add `up @ down` to each weight that has an adapter.

    Unlike peft's LoRA, there is no `alpha / rank` factor.

    Args:
        weights: The frozen weights by name.
        adapters: The result of `lora_adapters`, or a trained version of it.

    Returns:
        All of the weights, ready for `apply`.

    Example:
        >>> adapters = {"w": {"down": torch.ones(1, 2), "up": torch.ones(1, 1)}}
        >>> with_lora({"w": torch.ones(1, 2)}, adapters)
        {'w': tensor([[2., 2.]])}
    """
    return {**weights, **{n: weights[n] + a["up"] @ a["down"] for n, a in adapters.items()}}
