"""Nova's options and presets. This module loads without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fnlab.core import ranges
from fnlab.train.options import listed, preset
from fnlab.train.text.options import TextOptions
lazy from fnlab.data.pairs import holds_pairs
lazy from fnlab.data.sudoku import holds_puzzles

type TaskName = Literal["pairs", "sudoku", "text", "custom"]

TEXT_ONLY = ("tokenizer", "vocab_size", "text_field", "token_dtype", "context")
HRM_RECIPE = {
    "rule": "hrm",
    "update": "accumulate",
    "halting": "none",
    "max_segments": 4,
    "h_cycles": 2,
    "l_cycles": 2,
    "layers": 1,
    "num_steps": 1000,
    "warmup_steps": 100,
    "optimizer": "adamw",
    "betas": (0.9, 0.95),
    "schedule": "cosine",
    "lr": 6e-3,
    "min_lr": 1e-4,
    "weight_decay": 0.1,
}
SUDOKU_RECIPE = {
    "mixer": "units",
    "width": 32,
    "layers": 1,
    "l_cycles": 2,
    "update": "per_segment",
    "max_segments": 16,
    "eval_segments": 512,
    "confidence": 0.99,
    "eval_every": 1000,
    "lr": 3e-3,
    "muon_gain": 3.0,
    "warmup_steps": 30,
    "betas": (0.9, 0.95),
}
# What is None here is chosen with the mixer, once the pairs have been read.
PAIR_RECIPE = SUDOKU_RECIPE | {
    "mixer": None,
    "width": None,
    "max_segments": None,
    "eval_segments": None,
    "l_cycles": 1,
    "confidence": 0.95,
    "lr": None,
    "muon_gain": 1.5,
}
PRESETS_BY_TASK: dict[str, dict[str, dict[str, Any]]] = {
    "text": {
        "nova-tiny": {},
        "nova-small": {"width": 256, "layers": 2, "context": 256, "num_steps": 5000, "lr": 5e-3},
        "reference": HRM_RECIPE,
    },
    "pairs": {
        "nova-tiny": PAIR_RECIPE,
        "nova-small": PAIR_RECIPE
        | {"width": 128, "layers": 2, "batch_size": 64, "num_steps": 40_000, "lr": 3e-3},
    },
    "custom": {"nova-tiny": PAIR_RECIPE | {"width": 32, "max_segments": 8, "lr": 0.01}},
    "sudoku": {
        "nova-tiny": SUDOKU_RECIPE,
        "nova-small": SUDOKU_RECIPE
        | {"width": 64, "layers": 2, "batch_size": 64, "num_steps": 40_000},
    },
}


def chosen_task(given: Mapping[str, Any]) -> TaskName:
    """The `task` among these options, or else the one that they and their `data` suit."""
    if given.get("task"):
        return given["task"]
    if not (data := given.get("data")):
        is_changed = (given.get(x) not in (None, getattr(NovaOptions, x)) for x in TEXT_ONLY)
        return "text" if any(is_changed) or given.get("config") == "reference" else "sudoku"
    if given.get("text_field"):
        return "text"
    return "pairs" if holds_pairs(data) else "sudoku" if holds_puzzles(data) else "text"


@dataclass(frozen=True, kw_only=True)
class NovaOptions(TextOptions):
    """Train Nova. `evaluate DIR` scores a run, `sample DIR` writes and `solve DIR` answers.

    The defaults shown are for text. Pairs and Sudoku have their own.
    """

    SHAPE_OPTIONS = (
        *TextOptions.SHAPE_OPTIONS,
        "task",
        "width",
        "layers",
        "mixer",
        "rule",
        "halting",
        "grid_width",
    )
    INHERITED_OPTIONS = (
        "context",
        "h_cycles",
        "l_cycles",
        "max_segments",
        "eval_segments",
        "update",
        "confidence",
        "stablemax",
    )
    VAL_LOSS_OPTIONS = (*TextOptions.VAL_LOSS_OPTIONS, "task", "symmetries", "fixed_symbols")
    MAY_CHANGE = (*TextOptions.MAY_CHANGE, "restart_every")
    REPLACES = frozendict(epochs="num_steps")

    task: Literal["pairs", "sudoku", "text", "custom"] | None = None
    """What to learn. By default, what --data holds. custom is a task that is written in Python."""
    data: str | None = None
    """Pairs of a question and an answer, Sudoku puzzles or text. By default, generated Sudoku."""
    config: str = "nova-tiny"
    """The preset: nova-tiny or nova-small. For text there is also reference: HRM with AdamW."""
    epochs: float | None = None
    """Passes over the data, in place of --num_steps."""
    lr: float | None = 0.01  # type: ignore[assignment]
    """AdamW's peak learning rate. For pairs, it is chosen from the data by default."""
    muon_gain: float = 2.0
    """Muon's learning rate, as a multiple of --lr."""
    muon_momentum: float = 0.9
    """Muon's momentum."""
    weight_decay: float = 0.05
    """Decoupled weight decay, on every parameter with two or more dimensions."""
    warmup_steps: int = 10
    """Steps during which the learning rate rises to its peak."""
    width: int | None = 128
    """The hidden size."""
    layers: int = 1
    """The number of blocks in the network of each level."""
    context: int = 64
    """Tokens in a window of text."""
    mixer: Literal["attention", "local", "axial", "mlp", "units"] | None = "attention"
    """How positions exchange information. Pairs take attention, local or axial, by default as
    suits them. Sudoku takes any but local."""
    rule: Literal["trm", "hrm"] = "trm"
    """trm has one network, with gradients through the last cycle. hrm has two, with gradients
    through the last call of each."""
    h_cycles: int = 1
    """High-level cycles in a segment."""
    l_cycles: int = 1
    """Low-level calls in each high-level cycle."""
    max_segments: int | None = 2
    """The most segments that an example runs in training."""
    eval_segments: int | None = None
    """The most segments that an example runs after training. By default, --max_segments."""
    restart_every: int | None = None
    """After training, an example that has not halted starts again from noise after this many
    segments. 0 is never. By default twice --max_segments for Sudoku, and otherwise never."""
    update: Literal["accumulate", "per_segment"] = "accumulate"
    """Update once for all the segments of a batch, or after each one, replacing halted examples."""
    halting: Literal["logit", "q", "none"] = "logit"
    """How an example stops early: TRM's single logit, HRM's Q-learning, or not at all."""
    confidence: float = 0.5
    """An example halts when the model gives its answer at least this chance of being right."""
    exploration: float = 0.1
    """The fraction of training examples that may not halt before a random segment."""
    stablemax: bool = False
    """Use StableMax in place of softmax."""
    ema_decay: float | None = None
    """Score and answer with a moving average of the weights that has this decay, such as 0.99."""
    given_share: float = 0.3
    """The fraction of training puzzles that get no extra clues."""
    most_clues: int = 45
    """The other training puzzles are filled in to a random number of clues, up to this."""
    grid_width: int | None = None
    """The width of grids that are written in one line, or 0 for sequences. By default, squares are
    recognised."""
    symmetries: tuple[str, ...] | None = None
    """Changes that keep a pair right, and are applied at random: flips, turns or relabel."""
    fixed_symbols: tuple[str, ...] | None = None
    """Symbols that relabel leaves alone, such as a background."""

    def __post_init__(self) -> None:
        super().__post_init__()
        ranges.require_at_least(1, **self.flags("width", "layers", "context"))
        ranges.require_at_least(1, **self.flags("h_cycles", "l_cycles"))
        ranges.require_at_least(1, **self.flags("max_segments", "eval_segments"))
        ranges.require_positive(**self.flags("epochs", "confidence"))
        ranges.require_fraction(**self.flags("confidence", "ema_decay"))
        ranges.require_at_least(0, **self.flags("grid_width", "restart_every"))
        if self.restart_every and self.task == "text":
            raise ValueError("--restart_every is for pairs and Sudoku, not for text")
        if self.restart_every and self.halting == "none":
            raise ValueError("--restart_every needs a halting value, and --halting is none")
        if self.lr is None and self.task not in (None, "pairs"):
            raise ValueError("--lr needs a number: only pairs choose it from the data")
        if self.fixed_symbols and "relabel" not in listed(self.symmetries):
            raise ValueError("--fixed_symbols is for --symmetries relabel")
        is_for_pairs = self.symmetries or self.fixed_symbols or self.grid_width is not None
        if is_for_pairs and self.task in ("sudoku", "text"):
            raise ValueError(
                f"--symmetries, --fixed_symbols and --grid_width are for pairs, not for {self.task}"
            )

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        task = chosen_task(given)
        values = {"task": task} | preset(PRESETS_BY_TASK[task], given.get("config", cls.config))
        if task == "sudoku" and given.get("halting") != "none":
            values["restart_every"] = 2 * (given.get("max_segments") or values["max_segments"])
        return values

    @classmethod
    def inherited(cls, config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """A model of text would otherwise learn a file of puzzles as if it were text."""
        if config["task"] == "text" and given.get("data") and chosen_task(given) != "text":
            raise ValueError(
                f"{given['init_from']} was trained on text, and its weights do not fit a model of "
                "puzzles or pairs: leave out --init_from"
            )
        return super().inherited(config, given)
