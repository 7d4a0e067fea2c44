"""The agent: a small modern language model over packed documents."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from fnlab.core import tree
from fnlab.core.tree import Tree
from fnlab.models.agent_presets import SHAPES
from fnlab.models.language_model import Hidden, LanguageModel
from fnlab.nn.engram import ORDERS, Engram
from fnlab.nn.layers import embedding, rms_norm, shapes_only
from fnlab.nn.transformer import Transformer, TransformerConfig


@dataclass(frozen=True, kw_only=True)
class AgentConfig(TransformerConfig):
    """The size of an `Agent`. It also has every field of `TransformerConfig`.

    Example:
        >>> AgentConfig.preset("nano", layers=3).width
        64
    """

    vocab_size: int
    """The number of token ids."""
    separator: int | None = None
    """The token that opens a document, if the text has several."""
    engram_layers: tuple[int, ...] = ()
    """The layers, counted from 0, whose input an Engram memory adds to."""
    engram_rows: int = 16_384
    """The number of rows in each Engram table, which is rounded up to a prime."""
    engram_heads: int = 2
    """The number of Engram tables for each order of n-gram."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "engram_layers", tuple(sorted(set(self.engram_layers))))
        if not set(self.engram_layers) <= set(range(self.layers)):
            raise ValueError(f"engram_layers must be from 0 to {self.layers - 1}")
        if self.arch and self.engram_layers:
            raise ValueError("a Llama has no Engram: leave out engram and engram_layers")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """The preset `nano`, `micro`, `mini`, `XS`, `S`, `M`, `L` or `XL`, with any changes."""
        if name not in SHAPES:
            raise ValueError(f"there is no preset {name}: there are {', '.join(SHAPES)}")
        return cls(**SHAPES[name] | changes)

    def param_counts(self) -> dict[str, int]:
        """Count the parameters as `Agent.param_counts` does, without allocating them."""
        with shapes_only():
            return Agent(self).param_counts()

    def kv_bytes_per_token(self, context: int | None = None, itemsize: int = 4) -> float:
        """The size of one sequence's key-value cache in bytes, divided by its length `context`.

        A sliding-window layer keeps a fixed number of positions, so this falls as `context` grows.
        """
        context = context or self.context
        positions = sum(replace(self, context=context).cache_lengths())
        return positions * 2 * self.kv_heads * self.head_size * itemsize / context


class Agent(LanguageModel):
    """A decoder-only transformer, optionally with Engram memories: hashed tables of n-grams.

    `model(tokens)` maps ids `[batch, length]` to logits `[batch, length, vocab_size]`. No position
    attends across a document separator. `loss`, `losses` and `decode` come from `LanguageModel`.

    Args:
        config: The model's size.

    Example:
        >>> import torch
        >>> Agent(AgentConfig.preset("nano"))(torch.zeros(1, 5, dtype=torch.int64)).shape
        torch.Size([1, 5, 256])

    References:
        Vaswani et al., "Attention Is All You Need", 2017, arXiv:1706.03762.

        Cheng et al., "Conditional Memory via Scalable Lookup: A New Axis of Sparsity for Large
        Language Models", 2026, arXiv:2601.07372, for Engram.
    """

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config.width, config.vocab_size, config.separator, config.arch)
        self.config, width = config, config.width
        self.embed = embedding(config.vocab_size, width)
        self.body = Transformer(config)
        size = max(1, width // (2 * len(ORDERS) * config.engram_heads))
        memory = partial(Engram, width, config.engram_rows, config.engram_heads, size)
        self.engrams = nn.ModuleDict({str(layer): memory() for layer in config.engram_layers})

    def hidden(self, grams: Tensor, starts: Tensor, cache: Tree) -> Hidden:
        """Compute the hidden states from the two results of `read`, and from a cache or None."""
        memories = {int(i): partial(engram, grams=grams) for i, engram in self.engrams.items()}
        h = rms_norm(self.embed((grams[..., 0] - 1).clamp_min(0)))
        h, kv_cache = self.body(h, starts, memories, cache)
        return h, kv_cache, {}

    def engram_rows(self, rows: Tensor) -> dict[str, Tensor]:
        """For windows `[batch, context + 1]`, the rows read in each table, for `touched_rows`."""
        grams = self.read(rows[:, :-1])[0]
        return {f"engrams.{i}.table.weight": e.rows(grams) for i, e in self.engrams.items()}  # type: ignore[operator]

    def param_counts(self) -> dict[str, int]:
        """Count the parameters of the `"backbone"`, the `"embeddings"` and head, and `"engram"`."""
        parts = {"backbone": self.body, "embeddings": self.embed, "engram": self.engrams}
        counts = {name: tree.size(list(part.parameters())) for name, part in parts.items()}
        return counts | {"embeddings": counts["embeddings"] + self.head.weight.numel()}

    @staticmethod
    def group(name: str, leaf: Tensor) -> str:
        """A parameter's optimizer group: `"table"`, `"head"` or, for a hidden matrix, `"muon"`."""
        if name.endswith(("embed.weight", "table.weight")):
            return "table"
        return "head" if name == "head.weight" else "muon"
