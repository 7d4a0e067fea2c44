"""The options that every system takes. This module loads without torch, for a quick `--help`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import tyro

from fnlab.core import ranges
lazy from fnlab.optim.optimizers import by_name

PATH_OPTIONS = ("data", "val_data", "init_from")


def listed(words: Sequence[str] | None) -> tuple[str, ...]:
    """Values that were typed as `A B` or as `A,B`."""
    return tuple(filter(None, map(str.strip, ",".join(words or ()).split(","))))


def preset(presets: Mapping[str, Mapping[str, Any]], name: str) -> dict[str, Any]:
    """The values of the preset with this name."""
    if name not in presets:
        raise ValueError(f"there is no preset {name}: there are {', '.join(presets)}")
    return dict(presets[name])


def resumed_folder(resume: tuple[Path, ...] | None, output_dir: Path | None) -> Path | None:
    """The folder of the run that these values of `--resume` and `--output_dir` continue."""
    if resume:
        return resume[0].absolute().parent.parent
    return None if resume is None else output_dir


def with_absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Options with their input paths made absolute, so a run resumes from any working folder."""
    paths = {name: values[name] for name in PATH_OPTIONS if values.get(name)}
    # Unlike `Path.resolve`, `abspath` leaves symbolic links as the user typed them.
    absolute = {name: os.path.abspath(x) for name, x in paths.items() if Path(x).exists()}  # noqa: PTH100
    return {**values, **absolute}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base class of every command's options."""

    ALIASES: ClassVar[Mapping[str, str]] = frozendict()  # Other names for options, to their own.

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the named options that are not `None`, to pass on as keyword arguments."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def flags(self, *names: str) -> dict[str, Any]:
        """The named options under their command-line spelling, for the range checks."""
        return {f"--{name}": getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    """The options that every system takes. A system's subclass adds its own, and sets defaults.

    Each field is a command-line option and a keyword of `fnlab.train_model`, and the string under
    it is its help. A subclass may also set these class attributes:

    - `PRESETS` maps each value of `--config` to the defaults that it changes.
    - `SHAPE_OPTIONS` decide the shapes of the parameters. `--init_from` takes them from the
      earlier run, and refuses other values.
    - `INHERITED_OPTIONS` also come from that run, but may be given another value.
    - `MAY_CHANGE` lists the options that may differ when a run is resumed.
    - `VAL_LOSS_OPTIONS` decide what `val_loss` measures, so a sweep over them is not ranked by it.
    - `REPLACES` maps an option to the one that it stands in for. Giving both is refused.
    """

    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = frozendict(default={})
    SHAPE_OPTIONS: ClassVar[tuple[str, ...]] = ()
    INHERITED_OPTIONS: ClassVar[tuple[str, ...]] = ()
    MAY_CHANGE: ClassVar[tuple[str, ...]] = (
        "data",  # Its path may change. Its content may not, and the config has a digest of that.
        "val_data",
        "init_from",
        "num_steps",
        "device",
        "num_threads",
        "log_every",
        "eval_every",
        "save_every",
        "keep",
        "tensorboard",
        "shard",
        "compile",
    )
    VAL_LOSS_OPTIONS: ClassVar[tuple[str, ...]] = ()
    REPLACES: ClassVar[Mapping[str, str]] = frozendict()

    data: str | None = None
    """The data to train on. By default, built-in data."""
    val_data: str | None = None
    """The data to validate on. By default, a part of --data is held out."""
    output_dir: Path | None = None
    """The run's folder. By default, a new one under runs/."""
    resume: Annotated[tuple[Path, ...] | None, tyro.conf.arg(metavar="[CHECKPOINT]")] = None
    """Continue from the newest good checkpoint in --output_dir, or from this one."""
    init_from: str | None = None
    """Start a new run from the weights of this earlier run, and take over its model's shape."""
    config: str = "default"
    """A preset, which sets the defaults of the other options."""
    num_steps: int | None = None
    """The number of updates. By default it suits the data. A resumed run may be given more."""
    batch_size: int | None = None
    """Examples in each update. By default it suits the preset and the data."""
    accum: int = 1
    """Split each batch into this many micro-batches, to save memory."""
    optimizer: str = "muon"
    """An optimizer of fnlab.optim, such as adamw, lion or soap. muon is for the hidden matrices,
    with AdamW for the other parameters."""
    lr: float = 3e-3
    """AdamW's peak learning rate. Another optimizer runs at the multiple of it that suits it."""
    muon_gain: float = 5.0
    """Muon's learning rate, as a multiple of --lr."""
    muon_momentum: float = 0.95
    """Muon's momentum."""
    betas: tuple[float, float] = (0.9, 0.99)
    """AdamW's betas."""
    weight_decay: float = 0.0
    """Decoupled weight decay, on every parameter with two or more dimensions."""
    schedule: Literal["linear", "cosine"] = "linear"
    """After the warm-up, linear holds the rate and then lowers it linearly. cosine anneals it."""
    decay_share: float = 0.7
    """The fraction of the run during which the linear schedule falls."""
    warmup_steps: int = 30
    """Steps during which the learning rate rises to its peak."""
    min_lr: float = 0.0
    """The learning rate at the end of the schedule."""
    grad_clip: float = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    seed: int = 0
    """The seed of the initial weights, the order of the data and all noise."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps or xpu. auto is the accelerator if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of matmuls. auto is bf16 where it is native, fp16 on older CUDA, else fp32."""
    compile: Annotated[bool | None, tyro.conf.arg(metavar="[{on,off,auto}]")] = None
    """Whether to compile the step. By default it is compiled if the run is long enough to gain."""
    num_threads: int | None = None
    """CPU threads. By default, one for each core."""
    log_every: int = 100
    """Steps between rows of metrics.jsonl."""
    eval_every: int = 500
    """Steps between validations."""
    save_every: int = 500
    """Steps between checkpoints."""
    keep: int = 3
    """How many of the latest checkpoints to keep, besides the best one."""
    tensorboard: bool = False
    """Also log to the folder tensorboard/ in the run."""
    sweep: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE,VALUE ...")] = ()
    """Train every combination of these options, each in a folder of its own, and rank them."""
    chunk: int | None = None
    """How many members of a sweep share one vmapped step. By default it suits their size."""
    shard: bool = False
    """Under torchrun, each rank keeps only a part of the parameters and optimizer state."""

    def __post_init__(self) -> None:
        ranges.require_at_least(1, **self.flags("num_steps", "batch_size", "accum", "num_threads"))
        ranges.require_at_least(1, **self.flags("log_every", "eval_every", "save_every", "keep"))
        ranges.require_at_least(1, **self.flags("chunk"))
        ranges.require_positive(**self.flags("lr", "muon_gain"))
        ranges.require_at_least(0, **self.flags("weight_decay", "warmup_steps", "min_lr"))
        ranges.require_at_least(0, **self.flags("grad_clip", "seed"))
        ranges.require_fraction(**self.flags("muon_momentum"))
        ranges.require_probability(**self.flags("decay_share"))
        if self.optimizer != type(self).optimizer:  # Looking a name up loads torch.
            by_name(self.optimizer)
        if self.seed >= 2**63:
            raise ValueError(f"--seed must be below 2**63, got {self.seed}")
        if self.lr is not None and self.min_lr > self.lr:
            raise ValueError(f"--min_lr is {self.min_lr}, which is above --lr, {self.lr}")
        if self.batch_size and self.batch_size % self.accum:
            raise ValueError(f"--accum {self.accum} does not divide --batch_size {self.batch_size}")
        if self.sweep and self.shard:
            raise ValueError("a sweep gives each rank whole members, so it takes no --shard")
        if self.resume and len(self.resume) > 1:
            raise ValueError("--resume takes one checkpoint at most")

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that depend on the options that were given: here, those of the preset."""
        return preset(cls.PRESETS, given.get("config", cls.config))

    @classmethod
    def inherited(cls, config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The options that `--init_from` takes over from the run with this config.

        A system may also refuse here the `given` options that do not suit that run.
        """
        names = ("config", *cls.SHAPE_OPTIONS, *cls.INHERITED_OPTIONS)
        return {name: config[name] for name in names if name in config}

    @classmethod
    def defaults_beside(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults for a run that joins the sweep of the run with this config.

        A system names here the defaults that have changed since, so that the members compare.
        """
        return {}

    @property
    def bf16_on_cpu(self) -> bool:
        """Whether `--precision auto` may be bf16 on a CPU. Override it if bf16 harms a system."""
        return True

    @property
    def origin(self) -> Path | None:
        """The folder of the run that is being resumed."""
        return resumed_folder(self.resume, self.output_dir)

    def score_definitions(self) -> dict[str, dict[str, Any]]:
        """The scores that may rank a sweep, each with the options that decide what it measures."""
        names = ("data", "val_data", *self.VAL_LOSS_OPTIONS)
        settings = {name: getattr(self, name) for name in names}
        if self.val_data:  # Then members with different training data share a validation set.
            del settings["data"]
        return {"val_loss": settings}

    def batch_for(self, preferred: int, examples: int) -> int:
        """The chosen batch size, or else the nearest to `preferred` that the data allows."""
        parts = self.accum * (1 if self.sweep else int(os.environ.get("WORLD_SIZE", 1)))
        return self.batch_size or max(1, min(preferred, examples) // parts) * parts
