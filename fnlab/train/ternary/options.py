"""ARB's options, presets and commands. This module loads without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Suppress, arg

from fnlab.core.ranges import require_at_least
from fnlab.train.system import Export
from fnlab.train.text.options import EvaluateText, SampleText, TextOptions
lazy from fnlab.models.arb import Arb
lazy from fnlab.train.ternary.trained import TernaryModel

FINETUNING_RECIPE = {"lr": 3e-3, "min_lr": 0.0, "decay_share": 0.7, "warmup_steps": 20}
GGUF_BLOCK = 256  # GGUF's ternary types hold rows whose length is a multiple of this.

Backend = Literal["auto", "torch", "triton"]


def chosen_parts(typed: Sequence[str]) -> tuple[str, ...]:
    """The sorted names of the parts that the words after `--parts` stand for."""
    names = {name for word in typed for name in word.lower().replace(",", " ").split()}
    if "all" in names:
        names |= set(Arb.PARTS)
    return tuple(sorted(names - {"all", "none"}))


@dataclass(frozen=True, kw_only=True)
class TernaryOptions(TextOptions):
    """Train ARB. `evaluate`, `sample`, `export` and `finetune` take a run's folder or an export."""

    ALIASES = frozendict(context="ctx")
    PRESETS = frozendict(
        {
            "arb-tiny": {},
            "arb-small": {"width": 256, "layers": 4, "num_steps": 5000},
            "arb-100m": {"width": 1024, "layers": 8, "num_steps": 50_000, "remat": True},
        }
    )
    SHAPE_OPTIONS = (*TextOptions.SHAPE_OPTIONS, "arch", "width", "layers")
    MAY_CHANGE = (*TextOptions.MAY_CHANGE, "base")

    config: str = "arb-tiny"
    """The preset: arb-tiny, arb-small or arb-100m."""
    arch: Literal["llama"] | None = None
    """llama gives the network a shape that transformers and llama.cpp can run, once exported."""
    parts: tuple[str, ...] = ("attention",)
    """The parts of the network: any of vq, graph, moe and attention; or all, or none."""
    width: int = 128
    """The hidden size. With --arch llama, it is at least 256 by default."""
    layers: int = 2
    """The number of blocks."""
    ctx: Annotated[int, arg(aliases=["--context"])] = 128
    """Tokens in a training window."""
    remat: Annotated[bool | None, arg(metavar="[{on,off}]")] = None
    """Recompute each block in the backward pass, to save memory. By default, only in arb-100m."""
    rule: Literal["orthogonal", "rms", "sign"] = "orthogonal"
    """How gradients become votes. sign is the classic rule."""
    accum_threshold: int | None = None
    """A weight moves when its count of votes passes this. By default 50, or 3 for the sign rule."""
    lr: float = 0.22
    """The peak size of a vote, as a fraction of the threshold. In finetune, AdamW's rate."""
    scale_gain: float = 0.0125
    """The learning rate of the scales, as a multiple of --lr. 0 keeps them fixed."""
    loss_steering: float = 0.0
    """Multiplies the rate by the ratio of the loss to the first loss, raised to this power."""
    weight_decay: float = 0.0
    """Weight decay on the scales, or in finetune on the adapters."""
    grad_clip: float = 1.0
    """The largest gradient norm in finetune. Votes are normalised, so they need no clipping."""
    warmup_steps: int = 3
    """Steps during which the learning rate rises to its peak."""
    decay_share: float = 0.85
    """The fraction of the run during which the linear schedule falls."""
    min_lr: float = 0.022
    """The rate at the end of the schedule. By default a tenth of --lr, or 0 in finetune."""
    backend: Literal["auto", "torch", "triton", "int8"] = "auto"
    """int8 multiplies 8-bit activations by the trits. triton reads the packed weights directly."""
    base: str | None = None
    """A ternary run or export that stays frozen while float adapters train. finetune sets it."""
    lora_rank: int = 8
    """The rank of those adapters."""
    optimizer: Suppress[Literal["muon", "adamw"]] = "adamw"
    muon_gain: Suppress[float] = 1.0
    muon_momentum: Suppress[float] = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, **self.flags("width", "layers", "ctx", "lora_rank"))
        for name in ("optimizer", "muon_gain", "muon_momentum"):
            if getattr(self, name) != getattr(TernaryOptions, name):
                raise ValueError(f"ternary takes no --{name}: --rule chooses how its weights move")
        if self.base and self.init_from:
            raise ValueError(
                "finetune trains adapters on a frozen run, and --init_from trains all of a run's "
                "weights further: choose one"
            )

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        rates = FINETUNING_RECIPE if given.get("base") else {"min_lr": given.get("lr", cls.lr) / 10}
        values = super().defaults(given) | rates
        return {"width": GGUF_BLOCK} | values if given.get("arch") else values

    @classmethod
    def inherited(cls, config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The shape is read from the config's `model`, since an export has no options."""
        shape = {name: config["model"][name] for name in ("width", "layers", "parts", "context")}
        if "parts" in given and chosen_parts(given["parts"]) != chosen_parts(shape["parts"]):
            raise ValueError(
                f"--init_from keeps the model of {given['init_from']}, whose --parts are "
                f"{' '.join(shape['parts']) or 'none'}: leave out --parts"
            )
        return super().inherited(config, given) | shape


@dataclass(frozen=True, kw_only=True)
class EvaluateTernary(EvaluateText):
    """Score a run's best weights, or an export, in nats per byte."""

    backend: Backend = "auto"
    """triton multiplies by the packed weights directly."""


@dataclass(frozen=True, kw_only=True)
class SampleTernary(SampleText):
    """Continue a prompt with a run's best weights, or an export."""

    backend: Backend = "auto"
    """auto keeps a large model in two bits a weight on a CPU. torch unpacks it to float32."""


@dataclass(frozen=True, kw_only=True)
class ExportTernary(Export):
    """Write a run's best weights, in the format that the suffix of --out names."""

    out: Path | None = None
    """A new .msgpack or .safetensors file. A Llama may be a .gguf file, or a folder for
    transformers. By default, export.msgpack in the run's folder."""
    gguf_type: Literal["TQ2_0", "TQ1_0"] | None = None
    """How a .gguf file holds trits: TQ2_0, the default, in 2.06 bits, or TQ1_0 in 1.69."""

    def execute(self, model: TernaryModel) -> None:
        path = model.export(**self.arguments())
        size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        print(f"Wrote {path}: {size:,} bytes, {8 * size / model.num_weights:.2f} bits per weight.")
