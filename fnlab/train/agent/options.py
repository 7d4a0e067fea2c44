"""The agent's options and presets. This module loads without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fnlab.core import ranges
from fnlab.models.agent_presets import SHAPES
from fnlab.train.system import Export
from fnlab.train.text.options import TextOptions

GPU_RECIPE = {"lr": 4e-3, "muon_gain": 2.5, "muon_momentum": 0.95, "warmup_steps": 100}
RECIPES: dict[str, dict[str, Any]] = {
    "nano": {"lr": 0.015, "muon_momentum": 0.85, "weight_decay": 0.0, "engram": True},
    "micro": {},
    "mini": {"lr": 0.005, "muon_gain": 2.5, "weight_decay": 0.15, "dropout": 0.1},
    **dict.fromkeys(["XS", "S", "M", "L", "XL"], GPU_RECIPE),
}
PRETRAINED_RECIPE = {
    "optimizer": "adamw",
    "betas": (0.9, 0.99),
    "weight_decay": 0.0,
    "warmup_steps": 5,
    "context": 1024,
    "log_every": 10,
    "eval_every": 100,
    "save_every": 100,
}
WHOLE_MODEL_LR, LORA_LR = 1e-4, 1e-3
# These describe the agent's own network, so a pretrained model has no use for them.
NOT_FOR_PRETRAINED = (
    "config",
    "tokenizer",
    "vocab_size",
    "arch",
    "width",
    "layers",
    "heads",
    "kv_heads",
    "swa_window",
    "engram",
    "engram_layers",
    "engram_rows",
    "dropout",
    "table_optimizer",
    "table_gain",
)


@dataclass(frozen=True, kw_only=True)
class AgentOptions(TextOptions):
    """Train the agent, or fine-tune a model. `evaluate`, `sample` and `export` take a run."""

    PRESETS = frozendict({name: SHAPES[name] | RECIPES[name] for name in SHAPES})
    SHAPE_OPTIONS = (
        *TextOptions.SHAPE_OPTIONS,
        "arch",
        "width",
        "layers",
        "heads",
        "kv_heads",
        "engram",
        "engram_layers",
        "engram_rows",
        "pretrained",
        "lora_rank",
    )
    INHERITED_OPTIONS = ("context", "swa_window")
    MAY_CHANGE = (*TextOptions.MAY_CHANGE, "pretrained")  # It may move. The config has its hash.

    init_from: str | None = None
    """Start from this earlier run, or fine-tune this transformers model: a name or a folder."""
    pretrained: str | None = None
    """The transformers model to fine-tune. --init_from sets it, and --sweep can vary it."""
    lora_rank: int | None = None
    """Freeze the transformers model, and train LoRA adapters of this rank in its place."""
    config: str = "micro"
    """The preset: nano, micro, mini or XS for a CPU; S, M, L or XL for a GPU."""
    arch: Literal["llama"] | None = None
    """llama gives the network a shape that transformers and llama.cpp can run, once exported."""
    lr: float = 0.01
    """The output head's peak learning rate. The other rates are multiples of it."""
    muon_gain: float = 2.0
    """Muon's learning rate, as a multiple of --lr."""
    muon_momentum: float = 0.9
    """Muon's momentum."""
    table_optimizer: Literal["adamw", "sinkhorn"] = "adamw"
    """The optimizer of the embedding, Engram's tables and the output head."""
    table_gain: float = 3.0
    """The learning rate of the embedding and of Engram's tables, as a multiple of --lr."""
    betas: tuple[float, float] = (0.8, 0.99)
    """AdamW's betas. The first is also Sinkhorn's momentum."""
    weight_decay: float = 0.05
    """Decoupled weight decay, on the hidden matrices and the output head."""
    warmup_steps: int = 10
    """Steps during which the learning rate rises to its peak."""
    width: int = SHAPES["micro"]["width"]
    """The hidden size."""
    layers: int = SHAPES["micro"]["layers"]
    """The number of transformer blocks."""
    heads: int = SHAPES["micro"]["heads"]
    """The number of query heads."""
    kv_heads: int = SHAPES["micro"]["kv_heads"]
    """The number of key and value heads."""
    context: int = SHAPES["micro"]["context"]
    """Tokens in a training window, which is also how far back the model looks."""
    swa_window: int = 128
    """The sliding window: how many recent tokens each layer reads through its own keys."""
    engram: bool = False
    """Add a memory of hashed 2-grams and 3-grams. --engram_layers turns it on too."""
    engram_layers: tuple[int, ...] | None = None
    """The layers that read that memory, counted from 0. By default layer 1, if --engram is on."""
    engram_rows: int | None = None
    """Rows in each of its tables. By default, 16 for each token of the vocabulary."""
    dropout: float = 0.0
    """Dropout after each attention and MLP. It helps with many epochs on a small corpus."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        ranges.require_at_least(1, **self.flags("width", "layers", "heads", "kv_heads"))
        ranges.require_at_least(1, **self.flags("context", "swa_window", "engram_rows"))
        ranges.require_positive(**self.flags("table_gain"))
        ranges.require_fraction(**self.flags("dropout"))
        ranges.require_at_least(1, **self.flags("lora_rank"))
        if self.lora_rank and not self.pretrained:
            raise ValueError("--lora_rank is for a transformers model: name one with --init_from")
        if self.lora_rank and self.optimizer in ("muon", "sinkhorn"):
            raise ValueError(f"{self.optimizer} cannot train LoRA adapters: leave out --optimizer")
        if self.arch and self.swa_window != AgentOptions.swa_window:
            raise ValueError("a Llama has no sliding window: leave out --swa_window")
        for name in NOT_FOR_PRETRAINED if self.pretrained else ():
            if getattr(self, name) != getattr(AgentOptions, name):
                raise ValueError(f"{self.pretrained} has its own network: leave out --{name}")

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("pretrained"):
            return PRETRAINED_RECIPE | {"lr": LORA_LR if given.get("lora_rank") else WHOLE_MODEL_LR}
        values = super().defaults(given)
        if given.get("tokenizer") != "bpe" or values["vocab_size"] == 256:
            del values["vocab_size"]  # The tokenizer decides it.
        return values | {"engram": False} if given.get("arch") else values


@dataclass(frozen=True, kw_only=True)
class ExportAgent(Export):
    """Write a run's best weights, in the format that the suffix of --out names."""

    out: Path | None = None
    """A new .msgpack or .safetensors file. A Llama may be a .gguf file. A Llama or a fine-tuned
    model may be a folder for transformers. By default, it goes into the run's folder."""
    adapters: bool = False
    """Write only the LoRA adapters, in peft's format. By default they are merged into the model."""
