"""A causal transformer over packed documents, with a key-value cache for generation.

Each layer attends to a sliding window of recent positions through its own ("near") keys and values,
and to earlier positions through "far" keys and values that a group of layers shares. The cache
holds them in ring buffers of bounded size.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.core import private
from fnlab.core.attention import concatenate
from fnlab.core.ranges import require_at_least
from fnlab.core.remat import remat
from fnlab.nn.attention import attention
from fnlab.nn.layers import MLP, GatedMLP, linear, rms_norm, rope_tables, rotate
from fnlab.nn.windowed import Span, spans, visible, windowed_attention

KeyValue = tuple[Tensor, Tensor]  # Keys and values, each [batch, heads, length, size].

LAYERS_PER_GROUP = 4  # Layers that share their far keys and values.
ROPE_BASE = 10_000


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
    arch: str | None = None
    """With `"llama"`, the MLPs are SwiGLU, and queries and keys are not normalised."""

    def __post_init__(self) -> None:
        require_at_least(1, width=self.width, heads=self.heads, kv_heads=self.kv_heads)
        if self.width % (2 * self.heads):
            raise ValueError(f"the width, {self.width}, must be a multiple of twice the heads")
        if self.heads % self.kv_heads:
            raise ValueError(f"the heads, {self.heads}, must be a multiple of kv_heads")
        if self.arch not in (None, "llama"):
            raise ValueError(f"the arch must be llama or None, got {self.arch!r}")
        if self.arch and self.groups:
            raise ValueError("a Llama has no sliding window: swa_window must cover the context")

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


class RingAccess(NamedTuple):
    """How the layers use their ring buffers to decode one position.

    Attributes:
        positions: The position, `[1]`.
        position: The same as a number, where that is free to read: in eager code on a CPU. A ring
            that is not yet full then has no empty slots, to copy or to attend to. A graph needs
            fixed shapes, and so it always has whole rings.
        far_length: How many of the first slots of a far ring are read.
        mask: `[batch, 1, 1, near slots + far_length]`, true for a slot that is attended to.
    """

    positions: Tensor
    position: int | None
    far_length: int
    mask: Tensor

    def written(self, ring: KeyValue, new: KeyValue, length: int) -> KeyValue:
        """Copies of ring buffers of `length` slots, with this position's keys and values."""
        held = ring[0].shape[2]
        if self.position is not None and self.position < length:
            if held > self.position:
                ring = ring[0][:, :, : self.position], ring[1][:, :, : self.position]
            return torch.cat([ring[0], new[0]], 2), torch.cat([ring[1], new[1]], 2)
        if held < length:
            padding = 0, 0, 0, length - held
            ring = F.pad(ring[0], padding), F.pad(ring[1], padding)
        slot = self.positions % length
        return ring[0].index_copy(2, slot, new[0]), ring[1].index_copy(2, slot, new[1])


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
        # Inference mode makes small operators cheaper. The final norm gives an ordinary tensor.
        is_inference = cache is not None and _is_eager() and not torch.is_grad_enabled()
        with torch.inference_mode() if is_inference else nullcontext():
            h, rings = self._run_blocks(h, starts, before, cache)
        return rms_norm(h), rings

    def _run_blocks(
        self,
        h: Tensor,
        starts: Tensor,
        before: Mapping[int, Callable[[Tensor], Tensor]] | None,
        cache: dict[str, Any] | None,
    ) -> tuple[Tensor, list[Any]]:
        config = self.config
        rings: list[Any] = [None] * (config.layers + config.groups)
        far: list[KeyValue] = []
        access: RingAccess | None = None
        if cache is None:
            index = torch.arange(h.shape[1], device=h.device)
        else:
            index, rings = cache["position"][None], list(cache["rings"])
            access = self._ring_access(index, starts)
        rope = rope_tables(index[:, None, None], config.head_size, ROPE_BASE)
        for i, block in enumerate(self.blocks):
            if before and i in before:
                h = h + before[i](h)
            if config.groups and i % LAYERS_PER_GROUP == 0:
                group = i // LAYERS_PER_GROUP
                k, v = self.far[group](rms_norm(h), rope)
                if access is None:
                    rings[config.layers + group], far = (k, v), [(k, v)]
                else:
                    k, v = rings[config.layers + group] = access.written(
                        rings[config.layers + group], (k, v), config.context
                    )
                    far = [(k[:, :, :n], v[:, :, :n])] if (n := access.far_length) else []
            run = remat(block) if config.remat and cache is None else block
            h, rings[i] = run(h, rope, starts, far, rings[i], access)
        return h, rings

    def as_rings(self, kept: list[KeyValue]) -> list[KeyValue]:
        """Turn a prompt's keys and values into ring buffers, with position `p` at `p % length`."""

        def ring(x: Tensor, length: int) -> Tensor:
            return x[:, :, _ring_positions(x.shape[2] - 1, length, x.device).clamp_min(0)]

        pairs = zip(kept, self.config.cache_lengths(), strict=True)
        return [(ring(k, n), ring(v, n)) for (k, v), n in pairs]

    def _ring_access(self, index: Tensor, starts: Tensor) -> RingAccess:
        window, context = self.config.swa_window, self.config.context
        near, *far = spans(window, context)
        position = int(index) if index.is_cpu and _is_eager() else None
        near_length, far_length = near[1], context if far else 0
        if position is not None and position < context:
            near_length, far_length = min(near_length, position + 1), max(0, position + 1 - window)

        def mask(span: Span, length: int) -> Tensor:
            held = _ring_positions(index, span[1], index.device)[:length]
            return visible(index, held, starts, span)

        masks = [mask(near, near_length), *([mask(far[0], far_length)] if far_length else [])]
        return RingAccess(index, position, far_length, concatenate(masks, -1))


class KeysAndValues(nn.Module):
    """Projects the far keys and values that a group of layers shares."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.kv = linear(config.width, 2 * config.kv_heads * config.head_size)

    def forward(self, x: Tensor, rope: KeyValue) -> KeyValue:
        projected = self.kv(x).unflatten(-1, (-1, self.config.head_size))
        return _keys_and_values(projected, rope, self.config)


class Block(nn.Module):
    """Windowed attention and an MLP, each as a pre-norm residual branch."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.qkv = linear(width, (config.heads + 2 * config.kv_heads) * config.head_size)
        self.out = linear(width, width, gain=0)
        # Three times the width keeps a multiple of 256, which GGUF's ternary types need.
        self.mlp = GatedMLP(width, 3 * width) if config.arch else MLP(width, 4 * width)
        self.drop = nn.Dropout(config.dropout)

    def forward(
        self,
        h: Tensor,
        rope: KeyValue,
        starts: Tensor,
        far: list[KeyValue],
        ring: KeyValue | None,
        access: RingAccess | None,
    ) -> tuple[Tensor, KeyValue]:
        config = self.config
        projected = self.qkv(rms_norm(h)).unflatten(-1, (-1, config.head_size))
        if ring is None or access is None:
            q, kv = projected.split([config.heads, 2 * config.kv_heads], 2)
            q = _positioned(q, rope, config).transpose(1, 2)
            near = _keys_and_values(kv, rope, config)
            mixed = windowed_attention(q, [near, *far], starts, config.swa_window, config.context)
        else:
            # At one position, the number of operators sets the time, so q and k share theirs.
            qk, v = projected.transpose(1, 2).tensor_split([-config.kv_heads], 1)
            q, k = _positioned(qk, rope, config).tensor_split([config.heads], 1)
            near = access.written(ring, (k, v), min(config.swa_window, config.context))
            keys, values = zip(near, *far, strict=True)
            mixed = attention(q, keys, values, access.mask)
        h = h + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return h + self.drop(self.mlp(rms_norm(h))), near


def _is_eager() -> bool:
    return not (private.is_tracing() or private.transforms())


def _positioned(x: Tensor, rope: KeyValue, config: TransformerConfig) -> Tensor:
    """Queries or keys with their rotary embedding. Outside a Llama, they are normalised first."""
    return rotate(x if config.arch else rms_norm(x), rope)


def _keys_and_values(projected: Tensor, rope: KeyValue, config: TransformerConfig) -> KeyValue:
    k, v = projected.chunk(2, 2)
    return _positioned(k, rope, config).transpose(1, 2), v.transpose(1, 2)


def _ring_positions(latest: Tensor | int, length: int, device: torch.device) -> Tensor:
    """The position that each slot of a ring buffer holds. It is negative for an empty slot."""
    return latest - (latest - torch.arange(length, device=device)) % length
