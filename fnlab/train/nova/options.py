"""Nova's options, presets and commands. This module loads without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fnlab.core import ranges
from fnlab.train.options import preset
from fnlab.train.system import Command
from fnlab.train.text.options import EvaluateText, SampleText, TextOptions
lazy from fnlab.data.sudoku import holds_puzzles, read_puzzles, to_lines
lazy from fnlab.loop.console import warn
lazy from fnlab.train.trained import TrainedModel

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
    "eval_segments": 256,
    "confidence": 0.99,
    "eval_every": 1000,
    "lr": 3e-3,
    "muon_gain": 3.0,
    "warmup_steps": 30,
    "betas": (0.9, 0.95),
}
PRESETS_BY_TASK: dict[str, dict[str, dict[str, Any]]] = {
    "text": {
        "nova-tiny": {},
        "nova-small": {"width": 256, "layers": 2, "context": 256, "num_steps": 5000, "lr": 5e-3},
        "reference": HRM_RECIPE,
    },
    "sudoku": {
        "nova-tiny": SUDOKU_RECIPE,
        "nova-small": SUDOKU_RECIPE
        | {"width": 64, "layers": 2, "batch_size": 64, "num_steps": 40_000},
    },
}


def chosen_task(given: Mapping[str, Any]) -> Literal["text", "sudoku"]:
    """The `task` among these options, or else the one that their `data` suits."""
    if given.get("task"):
        return given["task"]
    may_be_puzzles = given.get("data") and not given.get("text_field")
    return "sudoku" if may_be_puzzles and holds_puzzles(given["data"]) else "text"


@dataclass(frozen=True, kw_only=True)
class NovaOptions(TextOptions):
    """Train Nova. `evaluate DIR` scores a run, `sample DIR` writes and `solve DIR` answers puzzles.

    The defaults shown are for text. `--task sudoku` has its own.
    """

    SHAPE_OPTIONS = (
        *TextOptions.SHAPE_OPTIONS,
        "task",
        "width",
        "layers",
        "mixer",
        "rule",
        "halting",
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
    VAL_LOSS_OPTIONS = (*TextOptions.VAL_LOSS_OPTIONS, "task")
    REPLACES = frozendict(epochs="num_steps")

    task: Literal["text", "sudoku"] | None = None
    """What to learn. By default sudoku if --data looks like puzzles, and else text."""
    data: str | None = None
    """Text as for the agent, or a file of puzzles. By default, built-in text or puzzles."""
    config: str = "nova-tiny"
    """The preset: nova-tiny or nova-small. For text there is also reference: HRM with AdamW."""
    epochs: float | None = None
    """Passes over the data, in place of --num_steps."""
    lr: float = 0.01
    """AdamW's peak learning rate."""
    muon_gain: float = 2.0
    """Muon's learning rate, as a multiple of --lr."""
    muon_momentum: float = 0.9
    """Muon's momentum."""
    weight_decay: float = 0.05
    """Decoupled weight decay, on every parameter with two or more dimensions."""
    warmup_steps: int = 10
    """Steps during which the learning rate rises to its peak."""
    width: int = 128
    """The hidden size."""
    layers: int = 1
    """The number of blocks in the network of each level."""
    context: int = 64
    """Tokens in a window of text."""
    mixer: Literal["attention", "mlp", "units"] = "attention"
    """How positions exchange information. mlp and units are for puzzles only."""
    rule: Literal["trm", "hrm"] = "trm"
    """trm has one network, with gradients through the last cycle. hrm has two, with gradients
    through the last call of each."""
    h_cycles: int = 1
    """High-level cycles in a segment."""
    l_cycles: int = 1
    """Low-level calls in each high-level cycle."""
    max_segments: int = 2
    """The most segments that an example runs in training."""
    eval_segments: int | None = None
    """The most segments that an example runs after training. By default, --max_segments."""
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

    def __post_init__(self) -> None:
        super().__post_init__()
        ranges.require_at_least(1, **self.flags("width", "layers", "context"))
        ranges.require_at_least(1, **self.flags("h_cycles", "l_cycles"))
        ranges.require_at_least(1, **self.flags("max_segments", "eval_segments"))
        ranges.require_positive(**self.flags("epochs", "confidence"))
        ranges.require_fraction(**self.flags("confidence", "ema_decay"))

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        task = chosen_task(given)
        return {"task": task} | preset(PRESETS_BY_TASK[task], given.get("config", cls.config))

    @classmethod
    def inherited(cls, config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """A model of text would otherwise learn a file of puzzles as if it were text."""
        if config["task"] == "text" and chosen_task(given) == "sudoku":
            raise ValueError(
                f"{given['init_from']} was trained on text, and its weights do not fit a model of "
                "puzzles: leave out --init_from"
            )
        return super().inherited(config, given)


@dataclass(frozen=True, kw_only=True)
class EvaluateNova(EvaluateText):
    """Score a run: text in nats per byte, and puzzles by the fraction that are wholly right."""

    data: Path | None = None
    """Text or puzzles to score, all of them. By default, the run's validation split."""
    max_segments: int | None = None
    """The most segments that an example runs. By default, the run's --eval_segments."""

    def execute(self, model: Any) -> None:
        if self.text_field:
            _require_task(model, "text")
        super().execute(model)


@dataclass(frozen=True, kw_only=True)
class SampleNova(SampleText):
    """Continue a prompt with a run's best weights."""

    def execute(self, model: Any) -> None:
        _require_task(model, "text")
        super().execute(model)


@dataclass(frozen=True, kw_only=True)
class Solve(Command):
    """Answer puzzles with the network alone, and say which answers break the rules."""

    data: Path
    """The puzzles. Any solutions in the file are ignored."""
    out: Path | None = None
    """A new file for the answers, one on each line. By default they go to standard output."""
    max_segments: int | None = None
    """The most segments that a puzzle runs. By default, the run's --eval_segments."""

    def execute(self, model: Any) -> None:
        _require_task(model, "sudoku")
        puzzles, wrong_lines = read_puzzles(self.data), []
        batches = model.answer_in_batches(puzzles, self.max_segments)
        with self.output(self.out) as out:
            for answers, lines in batches:
                out.write(to_lines(answers))
                wrong_lines += lines
        warn(f"{len(puzzles) - len(wrong_lines):,} of {len(puzzles):,} answers keep the rules.")
        if wrong_lines:
            lines = " ".join(map(str, wrong_lines))
            warn(f"These lines of {self.data} got an answer that breaks them: {lines}")


def _require_task(model: TrainedModel, task: str) -> None:
    if (trained_on := model.config["task"]) != task:
        raise ValueError(f"{model.path} was trained on {trained_on}, and this is for {task}")
