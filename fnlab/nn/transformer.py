"""A causal transformer over packed documents, with a key-value cache for generation.

Each layer attends to a sliding window of recent positions through its own ("near") keys and values,
and to earlier positions through "far" keys and values that a group of layers shares. The cache
holds them in ring buffers of fixed size.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core.ranges import require_at_least
from fnlab.core.remat import remat
from fnlab.nn.attention import attention
from fnlab.nn.layers import MLP, linear, rms_norm, rope_tables, rotate
from fnlab.nn.windowed import spans, visible, windowed_attention

KeyValue = tuple[Tensor, Tensor]  # Keys and values, each [batch, heads, length, size].

LAYERS_PER_GROUP = 4  # Layers that share their far keys and values.


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The shape of a `Transformer`.

    Attributes:
        width: The size of the hidden state.
        layers: The number of blocks.
        heads: The number of query heads.
        kv_heads: The number of key and value heads, which must divide `heads`.
        remat: Whether each block is recomputed in the backward pass, to save memory.
    """

    width: int
    layers: int
    heads: int
    kv_heads: int
    context: int
    """The training length, and how far back any position can attend."""
    swa_window: int = 128
    """The number of recent positions that a layer attends to through its own keys."""
    dropout: float = 0.0
    """The dropout rate on the output of each attention and MLP."""
    remat: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, width=self.width, heads=self.heads, kv_heads=self.kv_heads)
        if self.width % (2 * self.heads):
            raise ValueError(f"the width, {self.width}, must be a multiple of twice the heads")
        if self.heads % self.kv_heads:
            raise ValueError(f"the heads, {self.heads}, must be a multiple of kv_heads")

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def groups(self) -> int:
        """The number of layer groups with far keys. It is 0 if the window covers the context."""
        return math.ceil(self.layers / LAYERS_PER_GROUP) if self.context > self.swa_window else 0

    def cache_lengths(self) -> list[int]:
        """The length of each ring buffer: first one for each layer, then one for each group."""
        return [min(self.context, self.swa_window)] * self.layers + [self.context] * self.groups


class Transformer(nn.Module):
    """A stack of pre-norm blocks with rotary position embeddings and a final RMSNorm."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.far = nn.ModuleList(KeysAndValues(config) for _ in range(config.groups))

    def forward(
        self,
        h: Tensor,
        starts: Tensor,
        before: Mapping[int, Callable[[Tensor], Tensor]] | None = None,
        cache: dict[str, Any] | None = None,
    ) -> tuple[Tensor, list[Any]]:
        """Run the blocks.

        Args:
            h: The input embeddings, `[batch, length, width]`.
            starts: `[batch, length]`, the position at which each position's document starts.
            before: For some layer numbers, a function whose result is added to that layer's input.
            cache: For generation, the ring buffers under `"rings"` and the next position under
                `"position"`. `h` then has length 1.

        Returns:
            The hidden states, `[batch, length, width]`, and the keys and values of each layer and
            then of each group.
        """
        config = self.config
        position = 0 if cache is None else cache["position"]
        index = position + torch.arange(h.shape[1], device=h.device)
        rope = rope_tables(index[:, None, None], config.head_size, 10_000)
        rings: list[Any] = [None] * (config.layers + config.groups)
        if cache is not None:
            rings = list(cache["rings"])
        for i, block in enumerate(self.blocks):
            if before and i in before:
                h = h + before[i](h)
            shared = config.layers + i // LAYERS_PER_GROUP
            if config.groups and i % LAYERS_PER_GROUP == 0:
                far = self.far[i // LAYERS_PER_GROUP](rms_norm(h), rope)
                rings[shared] = _write_to_ring(rings[shared], far, index)
            run = remat(block) if config.remat else block
            h, rings[i] = run(h, rope, index, starts, rings[i], rings[shared : shared + 1])
        return rms_norm(h), rings

    def as_rings(self, kept: list[KeyValue]) -> list[KeyValue]:
        """Turn a prompt's keys and values into ring buffers, with position `p` at `p % length`."""

        def ring(x: Tensor, length: int) -> Tensor:
            return x[:, :, _ring_positions(x.shape[2] - 1, length, x.device).clamp_min(0)]

        pairs = zip(kept, self.config.cache_lengths(), strict=True)
        return [(ring(k, n), ring(v, n)) for (k, v), n in pairs]


class KeysAndValues(nn.Module):
    """Projects the far keys and values that a group of layers shares."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads = config.kv_heads
        self.kv = linear(config.width, 2 * config.kv_heads * config.head_size)

    def forward(self, x: Tensor, rope: KeyValue) -> KeyValue:
        return _keys_and_values(self.kv(x).unflatten(-1, (2 * self.heads, -1)), rope)


class Block(nn.Module):
    """Windowed attention and an MLP, each as a pre-norm residual branch."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.qkv = linear(width, (config.heads + 2 * config.kv_heads) * config.head_size)
        self.out = linear(width, width, gain=0)
        self.mlp, self.drop = MLP(width, 4 * width), nn.Dropout(config.dropout)

    def forward(
        self,
        h: Tensor,
        rope: KeyValue,
        index: Tensor,
        starts: Tensor,
        ring: KeyValue | None,
        far: list[KeyValue],
    ) -> tuple[Tensor, KeyValue]:
        config = self.config
        projected = self.qkv(rms_norm(h)).unflatten(-1, (-1, config.head_size))
        q, kv = projected.split([config.heads, 2 * config.kv_heads], 2)
        q = rotate(rms_norm(q), rope).transpose(1, 2)
        sources = [_write_to_ring(ring, _keys_and_values(kv, rope), index), *far]
        if ring is None:
            mixed = windowed_attention(q, sources, starts, config.swa_window, config.context)
        else:
            masks = [
                visible(index, _ring_positions(index, k.shape[2], h.device), starts, span)
                for (k, _), span in zip(
                    sources, spans(config.swa_window, config.context), strict=True
                )
            ]
            keys, values = zip(*sources, strict=True)
            mixed = attention(q, keys, values, torch.cat(masks, -1))
        h = h + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return h + self.drop(self.mlp(rms_norm(h))), sources[0]


def _keys_and_values(projected: Tensor, rope: KeyValue) -> KeyValue:
    k, v = projected.chunk(2, 2)
    return rotate(rms_norm(k), rope).transpose(1, 2), v.transpose(1, 2)


def _write_to_ring(ring: KeyValue | None, new: KeyValue, index: Tensor) -> KeyValue:
    """The ring buffers with the new keys and values at `index`, or just those without a cache."""
    if ring is None:
        return new
    k, v = (x.index_copy(2, index % x.shape[2], y) for x, y in zip(ring, new, strict=True))
    return k, v


def _ring_positions(latest: Tensor | int, length: int, device: torch.device) -> Tensor:
    """The position that each slot of a ring buffer holds. It is negative for an empty slot."""
    return latest - (latest - torch.arange(length, device=device)) % length
