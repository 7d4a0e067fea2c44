"""The agent: a small modern language model over packed documents."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fnlab.core import tree
from fnlab.models.agent_presets import SHAPES
from fnlab.models.language_model import LanguageModel
from fnlab.nn.engram import ORDERS, Engram
from fnlab.nn.layers import embedding, rms_norm
from fnlab.nn.transformer import Transformer, TransformerConfig


@dataclass(frozen=True, kw_only=True)
class AgentConfig(TransformerConfig):
    vocab_size: int
    separator: int | None = None
    """The token that opens a document, if the text has several."""
    engram_layers: tuple[int, ...] = ()
    """The layers, counted from 0, whose input an Engram memory adds to."""
    engram_rows: int = 16_384
    """Of each of its tables, rounded up to a prime."""
    engram_heads: int = 2
    """Tables for each order of n-gram."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "engram_layers", tuple(sorted(set(self.engram_layers))))
        if not set(self.engram_layers) <= set(range(self.layers)):
            raise ValueError(f"engram_layers must be from 0 to {self.layers - 1}")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """One of `nano`, `micro`, `mini`, `XS`, `S`, `M`, `L` and `XL`."""
        if name not in SHAPES:
            raise ValueError(f"there is no preset {name}: there are {', '.join(SHAPES)}")
        return cls(**SHAPES[name] | changes)

    def param_counts(self) -> dict[str, int]:
        """Parameters of the backbone, of the embedding with the head, and of Engram."""
        with torch.device("meta"):
            return Agent(self).param_counts()

    def kv_bytes_per_token(self, context: int | None = None, itemsize: int = 4) -> float:
        """The cache of one sequence over its length. A window costs the same at any length."""
        context = context or self.context
        positions = sum(replace(self, context=context).cache_lengths())
        return positions * 2 * self.kv_heads * self.head_size * itemsize / context


class Agent(LanguageModel):
    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config.width, config.vocab_size, config.separator)
        self.config, width = config, config.width
        self.embed = embedding(config.vocab_size, width)
        self.body = Transformer(config)
        size = max(1, width // (2 * len(ORDERS) * config.engram_heads))
        memory = partial(Engram, width, config.engram_rows, config.engram_heads, size)
        self.engrams = nn.ModuleDict({str(layer): memory() for layer in config.engram_layers})

    def hidden(self, grams: Tensor, starts: Tensor, cache: Any) -> tuple[Tensor, Any, Any]:
        memories = {int(i): partial(engram, grams=grams) for i, engram in self.engrams.items()}
        h = rms_norm(self.embed((grams[..., 0] - 1).clamp_min(0)))
        h, rings = self.body(h, starts, memories, cache)
        return h, rings, {}

    def engram_rows(self, rows: Tensor) -> dict[str, Tensor]:
        """The rows of each table that `losses` reads, for `touched_rows`."""
        grams = self.read(rows[:, :-1])[0]
        return {f"engrams.{i}.table.weight": e.rows(grams) for i, e in self.engrams.items()}  # type: ignore[operator]

    def param_counts(self) -> dict[str, int]:
        parts = {"backbone": self.body, "embeddings": self.embed, "engram": self.engrams}
        counts = {name: tree.size(list(part.parameters())) for name, part in parts.items()}
        return counts | {"embeddings": counts["embeddings"] + self.head.weight.numel()}

    @staticmethod
    def group(name: str, leaf: Tensor) -> str:
        """Which rule suits a parameter: `"table"`, `"head"` or, for a hidden matrix, `"muon"`."""
        if name.endswith(("embed.weight", "table.weight")):
            return "table"
        return "head" if name == "head.weight" else "muon"
