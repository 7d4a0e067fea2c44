"""The options that every trainer takes. This module loads without torch, for a quick `--help`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

# These say how a run is watched or where it happens, not what it learns, so a resume may differ.
MAY_CHANGE = (
    *("data", "val_data", "num_steps", "device", "num_threads", "num_workers"),
    *("log_every", "eval_every", "save_every", "keep", "tensorboard", "base", "shard"),
)
# These decide what `val_loss` is measured on, or in what units, in the systems that have them.
DEFINE_VAL_LOSS = (
    *("data", "val_data", "task", "text_field", "token_dtype"),
    *("vae", "image_size", "num_samples"),
)


def listed(words: Sequence[str] | None) -> tuple[str, ...]:
    """Values that were typed as `A B` or as `A,B`."""
    return tuple(filter(None, map(str.strip, ",".join(words or ()).split(","))))


@dataclass(frozen=True, kw_only=True)
class Checked:
    def given(self, *names: str) -> dict[str, Any]:
        """Those of these options that have a value, to pass on by name."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def at_least(self, least: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise ValueError(f"--{name} must be at least {least}, got {value}")

    def positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"--{name} must be above 0, got {value}")

    def fraction(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 <= value < 1:
                raise ValueError(f"--{name} must be at least 0 and below 1, got {value}")


@dataclass(frozen=True, kw_only=True)
class RunOptions(Checked):
    """What the commands that read a finished run share."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps or xpu. auto is the accelerator if there is one."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Checked):
    data: str | None = None
    """What to train on. Without it, built-in data."""
    val_data: str | None = None
    """What to validate on. Without it, a part of the data is held out."""
    output_dir: Path | None = None
    """The run's folder. Without it, a new one under runs/."""
    resume: Annotated[tuple[Path, ...] | None, tyro.conf.arg(metavar="[CHECKPOINT]")] = None
    """Go on from the folder's newest good checkpoint, or from this one."""
    config: str
    """A preset, which sets the defaults of the other options."""
    num_steps: int | None = None
    """Updates in all. Without it, what suits the data. On a resume, more stretches the schedule."""
    batch_size: int | None = None
    """Examples an update. Without it, what suits the preset and the data."""
    accum: int = 1
    """Micro-batches that a batch is cut into, to save memory."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """muon is Muon for the hidden matrices and AdamW for the rest."""
    lr: float = 3e-3
    """AdamW's peak learning rate."""
    muon_gain: float = 5.0
    """Muon's rate, as a multiple of --lr."""
    muon_momentum: float = 0.95
    """Muon's decay rate."""
    betas: tuple[float, float] = (0.9, 0.99)
    """AdamW's decay rates."""
    weight_decay: float = 0.0
    """Decoupled, on every parameter with two axes or more."""
    schedule: Literal["linear", "cosine"] = "linear"
    """After the warm-up: level and then down a line, or half a cosine."""
    decay_share: float = 0.7
    """The part of the run over which the linear schedule falls."""
    warmup_steps: int = 30
    """Steps over which the rate rises."""
    min_lr: float = 0.0
    """Where the schedule ends."""
    grad_clip: float = 1.0
    """The largest gradient norm. 0 is no clipping."""
    seed: int = 0
    """For the weights, the order of the data and the noise."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps or xpu. auto is the accelerator if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of matmuls. auto is bf16 where it is native, fp16 on older CUDA, and else fp32."""
    num_threads: int | None = None
    """CPU threads. Without it, one a core."""
    log_every: int = 100
    """Steps between rows of metrics.jsonl."""
    eval_every: int = 500
    """Steps between validations."""
    save_every: int = 500
    """Steps between checkpoints."""
    keep: int = 3
    """Latest checkpoints to keep, besides the best."""
    tensorboard: bool = False
    """Also log to the folder tensorboard/ of the run."""
    sweep: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE,VALUE ...")] = ()
    """Train every combination of these options, each in a folder of its own, and rank them."""
    chunk: int | None = None
    """Members of a sweep in one vmapped step, where 1 loops. Without it, what suits their size."""
    shard: bool = False
    """Under torchrun, each rank keeps only a part of the parameters and optimizer state."""

    def __post_init__(self) -> None:
        self.at_least(1, "num_steps", "batch_size", "accum", "num_threads", "chunk")
        self.at_least(1, "log_every", "eval_every", "save_every", "keep")
        self.positive("lr", "muon_gain")
        self.at_least(0, "weight_decay", "warmup_steps", "min_lr", "grad_clip", "seed")
        self.fraction("muon_momentum")
        if not 0 <= self.decay_share <= 1:
            raise ValueError(f"--decay_share must be from 0 to 1, got {self.decay_share}")
        if self.seed >= 2**63:
            raise ValueError(f"--seed must be below 2**63, got {self.seed}")
        if self.min_lr > self.lr:
            raise ValueError(f"--min_lr is {self.min_lr}, which is above --lr, {self.lr}")
        if self.batch_size and self.batch_size % self.accum:
            raise ValueError(f"--accum {self.accum} does not divide --batch_size {self.batch_size}")
        if self.sweep and self.shard:
            raise ValueError("a sweep gives each rank whole members, so it takes no --shard")
        if self.resume and len(self.resume) > 1:
            raise ValueError("--resume takes one checkpoint at most")

    @property
    def bf16_on_cpu(self) -> bool:
        """Whether `--precision auto` may be bf16 on a CPU. A system that it harms says no."""
        return True

    @property
    def origin(self) -> Path | None:
        """The folder of the run that is being resumed."""
        if self.resume:
            return self.resume[0].absolute().parent.parent
        return None if self.resume is None else self.output_dir

    def score_definitions(self) -> dict[str, dict[str, Any]]:
        """The scores that may rank a sweep, each with the options that decide what it measures."""
        settings = {name: getattr(self, name) for name in DEFINE_VAL_LOSS if hasattr(self, name)}
        if self.val_data:  # Then members that train on different data are scored on the same.
            del settings["data"]
        return {"val_loss": settings}

    def batch_for(self, preferred: int, examples: int) -> int:
        """The chosen batch size, or else the nearest to `preferred` that the data allows."""
        parts = self.accum * (1 if self.sweep else int(os.environ.get("WORLD_SIZE", 1)))
        return self.batch_size or max(1, min(preferred, examples) // parts) * parts
