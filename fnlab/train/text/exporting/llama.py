"""A network that was trained with `--arch llama`, in the terms of transformers' Llama."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnlab.nn.layers import rms_norm
from fnlab.nn.transformer import TransformerConfig
from fnlab.train.configs import Config
from fnlab.train.text.chat_task import CHAT_TEMPLATE
from fnlab.train.text.task import saved_tokenizer


class Llama(NamedTuple):
    """All that another program needs to run a model.

    Attributes:
        weights: Float32 tensors on the CPU, under the names that `LlamaForCausalLM` gives them.
        shape: The transformer's shape.
        tokenizer: The contents of a `tokenizer.json`, or None for a model of bare ids.
        separator: The token that ends a text, or None.
        chat_template: The prompt of a model that was trained on chats, or None.
    """

    weights: dict[str, Tensor]
    shape: TransformerConfig
    tokenizer: dict[str, Any] | None
    separator: int | None
    chat_template: str | None

    @property
    def vocab_size(self) -> int:
        return len(self.weights["lm_head.weight"])

    @property
    def mlp_size(self) -> int:
        return len(self.weights["model.layers.0.mlp.up_proj.weight"])


def as_llama(params: Mapping[str, Tensor], shape: TransformerConfig, config: Config) -> Llama:
    """Rename and split the parameters of an agent or an ARB, without changing its logits."""
    # A Llama does not normalise its embedding. That scales each row, so it is done here, once.
    # A Llama's norms have gains, which are 1.
    weights = {
        "model.embed_tokens": rms_norm(params["embed.weight"]),
        "model.norm": torch.ones(shape.width),
        "lm_head": params["head.weight"],
    }
    sizes = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    for i in range(shape.layers):
        ours, theirs = f"body.blocks.{i}", f"model.layers.{i}"
        for letter, part in zip("qkv", params[f"{ours}.qkv.weight"].split(sizes), strict=True):
            weights[f"{theirs}.self_attn.{letter}_proj"] = part.clone()
        weights[f"{theirs}.self_attn.o_proj"] = params[f"{ours}.out.weight"]
        for name in ("gate", "up", "down"):
            weights[f"{theirs}.mlp.{name}_proj"] = params[f"{ours}.mlp.{name}.weight"]
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{theirs}.{name}"] = torch.ones(shape.width)
    tokenizer = saved_tokenizer(config)
    return Llama(
        {f"{name}.weight": x.cpu().contiguous() for name, x in weights.items()},
        shape,
        tokenizer.to_spec(),
        tokenizer.separator,
        CHAT_TEMPLATE if "chats" in config else None,
    )
