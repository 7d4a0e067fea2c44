"""Nova: a recurrent model with a low-level and a high-level state that refine each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import call
from typing import Any

import torch
from torch import Tensor, nn

from fnlab.core.ranges import require_at_least
from fnlab.methods.deep_supervision import Segment
from fnlab.nn.layers import embedding, linear, one_hot, rms_norm
from fnlab.nn.mixers import MIXERS, GridStack
from fnlab.nn.transformer import KeyValue, Transformer, TransformerConfig
from fnlab.nn.windowed import document_starts

HALTING_VALUES = {"none": 0, "logit": 1, "q": 2}  # The outputs of the halting head.
INITIAL_HALT_LOGIT = -3.0  # An untrained model should not halt.
GRID_HALT_OFFSET = 3.0  # A grid's halt logit starts at this minus log(positions), which is below 0.


@dataclass(frozen=True, kw_only=True)
class NovaConfig:
    """The size and the recurrence of a Nova model.

    Attributes:
        width: The size of each position's state.
        layers: The number of blocks in each level's network.
        rule: `"trm"` shares one network between the levels, and backpropagates through the whole
            last cycle. `"hrm"` has a network for each level, and backpropagates through the last
            call of each.
        h_cycles: The number of cycles in a segment. Each ends with a high-level update.
        l_cycles: The number of low-level updates in a cycle.
        mixer: How positions exchange information. Text takes `"attention"`. Pairs also take
            `"local"` and `"axial"`, and Sudoku `"axial"`, `"mlp"` and `"units"`.
        halting: `"logit"` for one halt logit, `"q"` for Q-values, or `"none"` for a fixed depth.
    """

    width: int
    layers: int
    rule: str = "trm"
    h_cycles: int = 1
    l_cycles: int = 2
    mixer: str = "attention"
    halting: str = "logit"

    def __post_init__(self) -> None:
        choices = {"rule": ("trm", "hrm"), "mixer": (*MIXERS, "local"), "halting": HALTING_VALUES}
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise ValueError(f"the {name} must be one of {', '.join(known)}")
        require_at_least(
            1, width=self.width, layers=self.layers, h_cycles=self.h_cycles, l_cycles=self.l_cycles
        )
        if self.mixer == "attention" and self.width % self.heads:
            raise ValueError(f"the width, {self.width}, must be a multiple of {self.heads} heads")

    @property
    def heads(self) -> int:
        """The number of attention heads."""
        return max(1, self.width // 64)

    @property
    def num_networks(self) -> int:
        """The number of distinct networks that the two levels use."""
        return 2 if self.rule == "hrm" else 1


class Nova(nn.Module):
    """The base class. `model(carry, batch)` runs a segment, and `start` makes the first carry."""

    def __init__(self, config: NovaConfig, outputs: int) -> None:
        super().__init__()
        self.config, values = config, HALTING_VALUES[config.halting]
        self.head = linear(config.width, outputs, gain=0)
        self.halt = linear(config.width, values, gain=0, bias=True) if values else None
        self.levels = nn.ModuleList()

    def cycles(
        self, carry: dict[str, Tensor], x: Tensor, run: Callable[[Any, Tensor], Tensor] = call
    ) -> dict[str, Tensor]:
        """Run a segment's updates of both states, given the embedded input `x`.

        `run(level, h)` calls a level's network.
        """
        config, (low, high) = self.config, (self.levels[0], self.levels[-1])
        z_l, z_h, grad_enabled = carry["z_L"], carry["z_H"], torch.is_grad_enabled()
        for cycle in range(config.h_cycles):
            needs_grad = grad_enabled and cycle == config.h_cycles - 1
            for update in range(config.l_cycles):
                last = update == config.l_cycles - 1
                with torch.set_grad_enabled(needs_grad and (last or config.rule == "trm")):
                    z_l = run(low, z_l + z_h + x)
            with torch.set_grad_enabled(needs_grad):
                z_h = run(high, z_h + z_l)
        return {"z_L": z_l, "z_H": z_h}

    def zeros(self, *shape: int, device: torch.device) -> dict[str, Tensor]:
        """A carry of zeros, in which each state is `[*shape, width]`."""
        return {z: torch.zeros(*shape, self.config.width, device=device) for z in ("z_L", "z_H")}

    def segment_flops(self, positions: int) -> float:
        """About how many operations a segment takes on an example with so many positions."""
        config, size = self.config, sum(p.numel() for p in self.levels[0].parameters())
        return 2 * size * positions * config.h_cycles * (config.l_cycles + 1)

    @staticmethod
    def is_hidden(name: str, leaf: Tensor) -> bool:
        """Whether a parameter is a hidden matrix, which the Muon optimizer suits."""
        return name.startswith("levels.") and leaf.ndim == 2


class SudokuNova(Nova):
    """Nova for Sudoku, to train with `fnlab.methods.deep_supervision`.

    It reads `batch["inputs"]`, which is `[batch, 81]` with 0 for a blank. A segment's output is the
    logits of each cell's digits, `[batch, 81, 9]`. With the mixers `"units"` and `"axial"`, a
    position is one digit in one cell. With the other mixers it is a cell.

    Args:
        config: The model's size and recurrence.

    Example:
        >>> model = SudokuNova(NovaConfig(width=16, layers=1, mixer="mlp"))
        >>> batch = {"inputs": torch.zeros(2, 81, dtype=torch.int64)}
        >>> model(model.start(batch), batch).output.shape
        torch.Size([2, 81, 9])

    References:
        Wang et al., "Hierarchical Reasoning Model", 2025, arXiv:2506.21734.

        Jolicoeur-Martineau, "Less is More: Recursive Reasoning with Tiny Networks", 2025,
        arXiv:2510.04871.
    """

    def __init__(self, config: NovaConfig) -> None:
        if config.mixer not in MIXERS:
            raise ValueError(f"the mixer for Sudoku must be one of {', '.join(MIXERS)}")
        self.by_digit = config.mixer in ("units", "axial")
        self.positions = 729 if self.by_digit else 81
        super().__init__(config, 1 if self.by_digit else 9)
        self.embed = nn.Parameter(torch.randn(3 if self.by_digit else 10, config.width))
        self.places = None if self.by_digit else nn.Parameter(torch.randn(81, config.width))
        self.levels.extend(
            GridStack(config.mixer, config.width, config.layers, config.heads)
            for _ in range(config.num_networks)
        )

    def start(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The carry before the first segment."""
        cells = batch["inputs"]
        return self.zeros(len(cells), self.positions, device=cells.device)

    def forward(self, carry: dict[str, Tensor], batch: dict[str, Tensor]) -> Segment:
        """Run one segment."""
        cells = batch["inputs"].long()
        given = one_hot(cells - 1, 9)
        # For each digit, its cell is blank (0), holds another digit (1), or holds this one (2).
        kinds = ((cells > 0).long()[..., None] + given).flatten(1) if self.by_digit else cells
        x = one_hot(kinds, len(self.embed)).float() @ self.embed
        carry = self.cycles(carry, x if self.places is None else x + self.places)
        logits = self.head(carry["z_H"]).reshape(given.shape) * 4
        if self.halt is None:
            return Segment(logits, carry)
        # A soft maximum over the positions, so that one uncertain position prevents halting.
        uncertainty = (4 * self.halt(carry["z_H"])).logsumexp(1)
        return Segment(logits, carry, GRID_HALT_OFFSET - uncertainty)


class TextNova(Nova):
    """Nova as a causal language model, in which each token halts by itself.

    It reads `batch["inputs"]`, which is token ids `[batch, length]` with -1 for padding. A
    segment's output is the logits, `[batch, length, vocab_size]`. Use it in a `Recurrence` with
    `per_token=True`.

    Args:
        config: The model's size and recurrence. Its mixer must be `"attention"`.
        vocab_size: The number of token ids.
        context: The number of tokens that attention sees.
        separator: The token between documents, or None.

    Example:
        >>> model = TextNova(NovaConfig(width=16, layers=1), vocab_size=10, context=8)
        >>> batch = {"inputs": torch.zeros(2, 8, dtype=torch.int64)}
        >>> model(model.start(batch), batch).output.shape
        torch.Size([2, 8, 10])

    References:
        Wang et al., "Hierarchical Reasoning Model", 2025, arXiv:2506.21734.

        Graves, "Adaptive Computation Time for Recurrent Neural Networks", 2016, arXiv:1603.08983,
        for halting at each position.
    """

    def __init__(
        self, config: NovaConfig, vocab_size: int, context: int, separator: int | None = None
    ) -> None:
        if config.mixer != "attention":
            raise ValueError(f"the mixer {config.mixer} is not causal: text needs attention")
        super().__init__(config, vocab_size)
        self.embed, self.separator = embedding(vocab_size, config.width), separator
        self.context = context
        level = TransformerConfig(
            width=config.width,
            layers=config.layers,
            heads=config.heads,
            kv_heads=config.heads,
            context=context,
            swa_window=context,
        )
        self.levels.extend(Transformer(level) for _ in range(config.num_networks))

    def start(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The carry before the first segment."""
        return self.zeros(*batch["inputs"].shape, device=batch["inputs"].device)

    def forward(self, carry: dict[str, Tensor], batch: dict[str, Tensor]) -> Segment:
        """Run one segment."""
        tokens = batch["inputs"]
        starts = document_starts(tokens, self.separator)
        return self._segment(carry, tokens, lambda level, h: level(h, starts)[0])

    def decode(
        self,
        carry: dict[str, Tensor],
        tokens: Tensor,
        starts: Tensor,
        position: Tensor | None = None,
        rings: Sequence[list[KeyValue]] = (),
    ) -> tuple[Segment, list[list[KeyValue]]]:
        """Run one segment on a prompt, or on one more token with a key-value cache.

        Args:
            carry: The states of these tokens.
            tokens: `[batch, length]` for a prompt, or `[batch, 1]` with a cache.
            starts: Where each token's document starts.
            position: None for a prompt, and otherwise the token's position.
            rings: The ring buffers that this same segment returned for the previous token.

        Returns:
            The segment, and the ring buffers of each call of a level within it.
        """
        new_rings: list[list[KeyValue]] = []

        def run(level: Transformer, h: Tensor) -> Tensor:
            if position is None:
                h, kept = level(h, starts)
                new_rings.append(level.as_rings(kept))
            else:
                cache = {"position": position, "rings": rings[len(new_rings)]}
                h, kept = level(h, starts, cache=cache)
                new_rings.append(kept)
            return h

        return self._segment(carry, tokens, run), new_rings

    def _segment(
        self, carry: dict[str, Tensor], tokens: Tensor, run: Callable[[Any, Tensor], Tensor]
    ) -> Segment:
        carry = self.cycles(carry, rms_norm(self.embed(tokens.clamp_min(0))), run)
        halt = self.halt(carry["z_H"]) + INITIAL_HALT_LOGIT if self.halt else None
        return Segment(self.head(carry["z_H"]), carry, halt)
