"""Attention over packed rows, as an attention function for transformers.

The other layers treat each token by itself, so they run on the packed rows. Attention is given
each example as a row of its own, where the usual causal kernel serves. A mask over the packed row
would give the same result, at a cost that grows with the square of the row's width.
"""

from typing import Any

import torch
from torch import Tensor

from fnlab.core.extras import require

NAME = "fnlab_packed"


def use_packed_attention(model: Any) -> None:
    """Make a model that uses `sdpa` take the keyword `packing`. Without it, nothing changes."""
    transformers = require("transformers")
    transformers.AttentionInterface.register(NAME, _attention)
    masks = transformers.AttentionMaskInterface
    masks.register(NAME, masks()["sdpa"])
    model.set_attn_implementation(NAME)


def packed_arguments(batch: dict[str, Tensor]) -> dict[str, Any]:
    """The keyword arguments with which such a model reads a packed batch."""
    paths, places = batch["paths"], batch["places"]
    rows = torch.arange(len(paths), device=paths.device)[:, None]
    # Both now count through all rows together.
    spread = (paths.flatten(1) + rows * places.shape[1]).view(-1, paths.shape[2])
    collect = places + rows * paths.shape[1] * paths.shape[2]
    return {
        "position_ids": places % paths.shape[2],
        "attention_mask": rows.new_zeros(1, 1, 1, 1).bool(),  # Keeps the model from making one.
        "packing": (spread, collect),
    }


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: tuple[Tensor, Tensor] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Take `[rows, heads, width, size]`, and return `[rows, width, heads, size]`."""
    sdpa = require("transformers").AttentionInterface()["sdpa"]
    if packing is None:
        return sdpa(module, query, key, value, attention_mask, **options)
    spread, collect = packing
    by_example = (
        _tokens_at(x.transpose(1, 2), spread).transpose(1, 2) for x in (query, key, value)
    )
    return _tokens_at(sdpa(module, *by_example, None, **options)[0], collect), None


def _tokens_at(x: Tensor, index: Tensor) -> Tensor:
    """Select from the first two axes of `x`, which count as one, by an index with two axes."""
    return x.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)
