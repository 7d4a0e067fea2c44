"""A causal transformer over packed documents, with a cache for generating."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core.remat import remat
from fnlab.nn.attention import attention
from fnlab.nn.layers import MLP, linear, rms_norm, rope_tables, rotate
from fnlab.nn.windowed import spans, visible, windowed_attention

Pair = tuple[Tensor, Tensor]  # Keys and values, each [batch, heads, length, size].

GROUP = 4  # Layers that share their far keys and values.


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    width: int
    layers: int
    heads: int
    kv_heads: int
    context: int
    """The training length, and how far back any position looks."""
    swa_window: int = 128
    """Positions that a layer reads through its own keys. The rest come from its group's."""
    dropout: float = 0.0
    """Of what each attention and MLP adds."""
    remat: bool = False

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise ValueError(f"the width, {self.width}, must be a multiple of twice the heads")
        if self.heads % self.kv_heads:
            raise ValueError(f"the heads, {self.heads}, must be a multiple of kv_heads")

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def groups(self) -> int:
        return -(-self.layers // GROUP) if self.context > self.swa_window else 0

    def cache_lengths(self) -> list[int]:
        """The positions that each layer keeps, and then each group."""
        return [min(self.context, self.swa_window)] * self.layers + [self.context] * self.groups


class Transformer(nn.Module):
    """Pre-norm blocks. `before` maps a layer's number to a function that adds to its input."""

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
        """Hidden states `[batch, length, width]`, and each layer's and group's keys and values.

        With a `cache`, which holds `rings` of those, `h` is the single next `position`.
        """
        config = self.config
        position = 0 if cache is None else cache["position"]
        index = position + torch.arange(h.shape[1], device=h.device)
        rope = rope_tables(index[:, None, None], config.head_size, 10_000)
        rings = [None] * (config.layers + config.groups) if cache is None else list(cache["rings"])
        for i, block in enumerate(self.blocks):
            h = h + before[i](h) if before and i in before else h
            shared = config.layers + i // GROUP
            if config.groups and i % GROUP == 0:
                far = self.far[i // GROUP](rms_norm(h), rope)
                rings[shared] = _written(rings[shared], far, index)
            run = remat(block) if config.remat else block
            h, rings[i] = run(h, rope, index, starts, rings[i], rings[shared : shared + 1])
        return rms_norm(h), rings

    def as_rings(self, kept: list[Pair]) -> list[Pair]:
        """A prompt's cache at its fixed size, where position `p` lies at `p` modulo the length."""

        def ring(x: Tensor, length: int) -> Tensor:
            return x[:, :, _held(x.shape[2] - 1, length, x.device).clamp_min(0)]

        pairs = zip(kept, self.config.cache_lengths(), strict=True)
        return [(ring(k, n), ring(v, n)) for (k, v), n in pairs]


class KeysAndValues(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads = config.kv_heads
        self.kv = linear(config.width, 2 * config.kv_heads * config.head_size)

    def forward(self, x: Tensor, rope: Pair) -> Pair:
        return _keys_and_values(self.kv(x).unflatten(-1, (2 * self.heads, -1)), rope)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.qkv = linear(width, (config.heads + 2 * config.kv_heads) * config.head_size)
        self.out = linear(width, width, gain=0)
        self.mlp, self.drop = MLP(width, 4 * width), nn.Dropout(config.dropout)

    def forward(
        self, h: Tensor, rope: Pair, index: Tensor, starts: Tensor, ring: Any, far: list[Pair]
    ) -> tuple[Tensor, Pair]:
        config = self.config
        projected = self.qkv(rms_norm(h)).unflatten(-1, (-1, config.head_size))
        q, kv = projected.split([config.heads, 2 * config.kv_heads], 2)
        q = rotate(rms_norm(q), rope).transpose(1, 2)
        sources = [_written(ring, _keys_and_values(kv, rope), index), *far]
        if ring is None:
            mixed = windowed_attention(q, sources, starts, config.swa_window, config.context)
        else:
            masks = [
                visible(index, _held(index, k.shape[2], h.device), starts, span)
                for (k, _), span in zip(
                    sources, spans(config.swa_window, config.context), strict=True
                )
            ]
            keys, values = zip(*sources, strict=True)
            mixed = attention(q, keys, values, torch.cat(masks, -1))
        h = h + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return h + self.drop(self.mlp(rms_norm(h))), sources[0]


def _keys_and_values(projected: Tensor, rope: Pair) -> Pair:
    k, v = projected.chunk(2, 2)
    return rotate(rms_norm(k), rope).transpose(1, 2), v.transpose(1, 2)


def _written(ring: Any, new: Pair, index: Tensor) -> Any:
    if ring is None:
        return new
    return tuple(x.index_copy(2, index % x.shape[2], y) for x, y in zip(ring, new, strict=True))


def _held(latest: Tensor | int, length: int, device: torch.device) -> Tensor:
    """The position in each slot of a ring, negative where there is none yet."""
    return latest - (latest - torch.arange(length, device=device)) % length
