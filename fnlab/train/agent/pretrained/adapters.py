"""LoRA adapters on the linear layers of a transformers model.

Layers that differ only in their block, such as every `q_proj`, keep their adapters in one stacked
pair of tensors. The optimizer then updates a dozen tensors, and not several hundred.
"""

import re
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.core import tree
from fnlab.core.extras import require
from fnlab.methods.lora import Adapters, lora_adapters

# Routers choose experts, and Mamba's kernels read the weights of these layers without calling them.
NOT_ADAPTED = re.compile(r"\.(router|gate|(mixer|mamba)\.(out_proj|dt_proj))$")


class Lora:
    """Freezes a model, and makes each linear layer but the head add `up @ down` to its weight.

    The product is never formed in training. A layer's input goes through the two thin matrices.

    Attributes:
        layers: The adapted layers by name.
    """

    def __init__(self, model: Any, rank: int) -> None:
        model.requires_grad_(False)
        self.rank, kinds = rank, (nn.Linear, require("transformers").pytorch_utils.Conv1D)
        self.layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(layer, kinds) and layer is not model.get_output_embeddings()
            if not NOT_ADAPTED.search(name)
        }
        self._stacks = defaultdict[str, list[str]](list)
        for name, layer in self.layers.items():
            outputs, inputs = matrix(layer).shape
            self._stacks[f"{re.sub(r'\.\d+\.', '.*.', name)} {outputs}x{inputs}"].append(name)
            layer.lora_down = nn.Parameter(torch.zeros(rank, inputs))
            layer.lora_up = nn.Parameter(torch.zeros(outputs, rank))
            layer.register_forward_hook(_add_adapter)

    def initial(self, key: Tensor) -> Adapters:
        """Stacked adapters that change nothing yet."""
        weights = {name: matrix(layer) for name, layer in self.layers.items()}
        adapters = lora_adapters(weights, self.rank, key)
        return {
            stack: tree.stack([adapters[name] for name in names])
            for stack, names in self._stacks.items()
        }

    def unstacked(self, adapters: Adapters) -> dict[str, Tensor]:
        """The adapters as the model's parameters, `LAYER.lora_down` and `LAYER.lora_up`."""
        return {
            f"{name}.lora_{side}": x
            for stack, names in self._stacks.items()
            for side in ("down", "up")
            for name, x in zip(names, adapters[stack][side].unbind(), strict=True)
        }


def matrix(layer: Any) -> Tensor:
    """A view of a layer's weight as `[outputs, inputs]`. GPT-2's layers store the transpose."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def _add_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + F.linear(F.linear(inputs[0], layer.lora_down), layer.lora_up)
