"""Nova: a low-level and a high-level state that refine each other, a segment at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.methods.deep_supervision import Segment
from fnlab.nn.layers import embedding, linear, one_hot, rms_norm
from fnlab.nn.mixers import MIXERS, GridStack
from fnlab.nn.transformer import Transformer, TransformerConfig
from fnlab.nn.windowed import document_starts

HALTING_VALUES = {"none": 0, "logit": 1, "q": 2}
RELUCTANCE = 3.0  # Below 0, where the halting values start.


@dataclass(frozen=True, kw_only=True)
class NovaConfig:
    width: int
    layers: int
    """Blocks in each level's network."""
    rule: str = "trm"
    """trm has one network, and differentiates the last cycle; hrm two, and their last calls."""
    h_cycles: int = 1
    l_cycles: int = 2
    mixer: str = "attention"
    halting: str = "logit"

    def __post_init__(self) -> None:
        choices = {"rule": ("trm", "hrm"), "mixer": MIXERS, "halting": HALTING_VALUES}
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise ValueError(f"the {name} must be one of {', '.join(known)}")
        for name in ("width", "layers", "h_cycles", "l_cycles"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        if self.mixer == "attention" and self.width % self.heads:
            raise ValueError(f"the width, {self.width}, must be a multiple of {self.heads} heads")

    @property
    def heads(self) -> int:
        return max(1, self.width // 64)


class Nova(nn.Module):
    """`model(carry, batch)` is one segment, and `model.start(batch)` the first carry."""

    def __init__(self, config: NovaConfig, outputs: int) -> None:
        super().__init__()
        self.config, values = config, HALTING_VALUES[config.halting]
        self.head = linear(config.width, outputs, gain=0)
        self.halt = linear(config.width, values, gain=0, bias=True) if values else None
        self.levels = nn.ModuleList()

    def cycles(self, carry: dict[str, Tensor], x: Tensor, *context: Any) -> dict[str, Tensor]:
        config, (low, high) = self.config, (self.levels[0], self.levels[-1])
        z_l, z_h, wanted = carry["z_L"], carry["z_H"], torch.is_grad_enabled()
        for cycle in range(config.h_cycles):
            learns = wanted and cycle == config.h_cycles - 1
            for call in range(config.l_cycles):
                last = call == config.l_cycles - 1
                with torch.set_grad_enabled(learns and (last or config.rule == "trm")):
                    z_l = low(z_l + z_h + x, *context)
            with torch.set_grad_enabled(learns):
                z_h = high(z_h + z_l, *context)
        return {"z_L": z_l, "z_H": z_h}

    def zeros(self, *shape: int, device: torch.device) -> dict[str, Tensor]:
        return {z: torch.zeros(*shape, self.config.width, device=device) for z in ("z_L", "z_H")}

    @staticmethod
    def is_hidden(name: str, leaf: Tensor) -> bool:
        """Whether a parameter is one of the matrices that suit Muon."""
        return name.startswith("levels.") and leaf.ndim == 2


class SudokuNova(Nova):
    """Reads `batch["inputs"]`, 81 cells with 0 for a blank, and scores each cell's nine digits.

    With the mixer `units` a position is one digit in one cell, and otherwise a cell.
    """

    def __init__(self, config: NovaConfig) -> None:
        self.by_digit = config.mixer == "units"
        super().__init__(config, 1 if self.by_digit else 9)
        self.embed = nn.Parameter(torch.randn(3 if self.by_digit else 10, config.width))
        self.places = None if self.by_digit else nn.Parameter(torch.randn(81, config.width))
        self.levels.extend(
            GridStack(config.mixer, config.width, config.layers, config.heads)
            for _ in range(1 + (config.rule == "hrm"))
        )

    def start(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        cells = batch["inputs"]
        return self.zeros(len(cells), 729 if self.by_digit else 81, device=cells.device)

    def forward(self, carry: dict[str, Tensor], batch: dict[str, Tensor]) -> Segment:
        cells = batch["inputs"].long()
        given = one_hot(cells - 1, 9)
        # Of a digit: the cell is blank, holds another digit, or holds this one.
        kinds = ((cells > 0).long()[..., None] + given).flatten(1) if self.by_digit else cells
        x = one_hot(kinds, len(self.embed)).float() @ self.embed
        carry = self.cycles(carry, x if self.places is None else x + self.places)
        logits = self.head(carry["z_H"]).reshape(given.shape) * 4
        # One doubtful position is enough to go on.
        halt = RELUCTANCE - (4 * self.halt(carry["z_H"])).logsumexp(1) if self.halt else None
        return Segment(logits, carry, halt)


class TextNova(Nova):
    """Reads `batch["inputs"]`, tokens with -1 for padding. Each token halts by itself."""

    def __init__(
        self, config: NovaConfig, vocab_size: int, context: int, separator: int | None = None
    ) -> None:
        if config.mixer != "attention":
            raise ValueError(f"the mixer {config.mixer} is not causal: text needs attention")
        super().__init__(config, vocab_size)
        self.embed, self.separator = embedding(vocab_size, config.width), separator
        self.context = context
        shape = {"heads": config.heads, "kv_heads": config.heads, "layers": config.layers}
        lengths = {"width": config.width, "context": context, "swa_window": context}
        self.levels.extend(
            _Causal(TransformerConfig(**shape, **lengths))  # type: ignore[arg-type]
            for _ in range(1 + (config.rule == "hrm"))
        )

    def start(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.zeros(*batch["inputs"].shape, device=batch["inputs"].device)

    def forward(self, carry: dict[str, Tensor], batch: dict[str, Tensor]) -> Segment:
        tokens = batch["inputs"]
        x = rms_norm(self.embed(tokens.clamp_min(0)))
        carry = self.cycles(carry, x, document_starts(tokens, self.separator))
        halt = self.halt(carry["z_H"]) - RELUCTANCE if self.halt else None
        return Segment(self.head(carry["z_H"]), carry, halt)


class _Causal(Transformer):
    def forward(self, h: Tensor, starts: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(h, starts)[0]
