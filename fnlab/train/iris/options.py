"""IRIS's options, presets and commands. This module loads without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from fnlab.core import ranges
from fnlab.train.options import TrainOptions
from fnlab.train.system import Command, Evaluate
lazy from fnlab.train.iris.inputs import list_prompts
lazy from fnlab.train.iris.trained import IrisModel

GUIDANCE: dict[str, Any] = {"guidance": 3.5, "guide_below": 0.6}
SYNTHETIC_RECIPE = {
    "num_steps": 5000,
    "optimizer": "adamw",
    "lr": 2e-4,
    "betas": (0.9, 0.999),
    "weight_decay": 0.01,
    "schedule": "cosine",
    "warmup_steps": 500,
    "remat": True,
    "time_shift": 1.0,
}
BUILT_IN_SHAPES_RECIPE = {"num_steps": 1800, "patch_size": 4}
PHOTO_RECIPE = {
    "mean_flow": True,
    "width": 128,
    "heads": 4,
    "num_steps": 7800,
    "eval_every": 1950,
    "time_shift": 1.2,
    "guidance": 4.0,
    "guide_below": 0.8,
}
ICON_RECIPE = {
    "caption_memory": 1024,
    "caption_noise": 1.5,
    "num_steps": 6000,
    "eval_every": 1500,
    "time_shift": 4.0,  # Which of many pictures is drawn is decided at the noisiest times.
    "guidance": 1.5,
    "guide_below": 1.0,
}


def _larger(**options: float) -> dict[str, Any]:
    """The larger presets are plain transformers: convolutions were tried at small sizes only."""
    return {"convolutions": False, **options}


@dataclass(frozen=True, kw_only=True)
class IrisOptions(TrainOptions):
    """Train IRIS. `evaluate DIR` scores a run, and `sample DIR --prompt TEXT` draws with it."""

    PRESETS = frozendict(
        {
            "iris-tiny": {},
            "iris-photo": PHOTO_RECIPE,
            "iris-icons": ICON_RECIPE,
            "iris-small": _larger(width=192, depth=2, heads=6, num_steps=20_000, lr=2e-3),
            "iris-medium": _larger(width=384, depth=4, heads=6, num_steps=50_000, lr=1e-3),
            "iris-large": _larger(width=768, depth=6, heads=12, num_steps=100_000, lr=5e-4),
        }
    )
    SHAPE_OPTIONS = (
        *("width", "depth", "heads", "patch_size", "convolutions", "caption_memory"),
        *("image_size", "vae", "text_encoder"),
    )
    INHERITED_OPTIONS = (
        *("num_iterations", "times", "time_shift", "mean_flow", "caption_noise"),
        *GUIDANCE,
    )
    MAY_CHANGE = (
        *TrainOptions.MAY_CHANGE,
        *("num_workers", "preview_prompts", "preview_count", *GUIDANCE),
    )
    VAL_LOSS_OPTIONS = ("vae", "image_size", "max_aspect", "num_samples")

    data: str | None = None
    """Images in a folder, Parquet or tars, latents, or synthetic. By default, drawn shapes."""
    config: str = "iris-tiny"
    """The preset: iris-tiny, iris-photo, iris-icons, iris-small, iris-medium or iris-large."""
    num_steps: int = 3600
    """The number of updates. A resumed run may be given more."""
    eval_every: int = 600
    """Steps between validations, each of which draws a grid of samples."""
    lr: float = 5e-3
    """AdamW's peak learning rate."""
    muon_gain: float = 2.0
    """Muon's learning rate, as a multiple of --lr."""
    weight_decay: float = 0.03
    """Decoupled weight decay, on every parameter with two or more dimensions."""
    width: int = 96
    """The hidden size."""
    depth: int = 1
    """The number of blocks in the shared stack."""
    heads: int = 3
    """The number of attention heads."""
    num_iterations: int | None = None
    """How many times the shared stack is applied: by default 2 with convolutions, else 4."""
    convolutions: Annotated[bool | None, tyro.conf.arg(metavar="[{on,off,auto}]")] = None
    """Convolutions around the stack. The three smallest presets have them if patches are small."""
    patch_size: int | None = None
    """The side of a patch. By default it gives 8 patches per side, or 16 at widths above 192."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""
    image_size: int | None = None
    """The short side that images get. By default their own, up to 32, or 128 with --vae."""
    max_aspect: float | None = None
    """Images keep their shape up to this ratio of sides, by default 3. 1 crops them to squares."""
    flip: Annotated[bool | None, tyro.conf.arg(metavar="[{on,off}]")] = None
    """Mirror half of the training images. Not for writing, or captions that say left or right."""
    vae: str = "pixels"
    """The name or folder of a diffusers autoencoder. pixels means none, and needs no download."""
    text_encoder: str | None = None
    """The name or folder of a transformers encoder. By default a small one is trained."""
    times: Literal["logit_normal", "uniform"] = "logit_normal"
    """The distribution of the flow's time in training."""
    time_shift: float = 1.5
    """Above 1, training and sampling spend more of their effort at high noise."""
    mean_flow: Annotated[bool | None, tyro.conf.arg(metavar="[{on,off}]")] = None
    """Also learn to sample in 4 steps, by MeanFlow. That makes each training step slower."""
    caption_dropout: float = 0.1
    """The fraction of captions that are hidden in training. Guidance needs some."""
    caption_memory: int | None = None
    """The width of a layer that learns what each of many captions looks like. 0 means none."""
    caption_noise: float | None = None
    """Noise on pretrained text embeddings, for robustness to wording. 1 is the captions' spread."""
    ema_decay: float = 0.995
    """The decay of the moving average of the weights, which validates and samples."""
    guidance: float = GUIDANCE["guidance"]
    """The guidance of the previews, which is also the run's default for `sample`."""
    guide_below: float = GUIDANCE["guide_below"]
    """The time up to which that guidance acts. Pure noise is at time 1."""
    preview_prompts: tuple[str, ...] = ()
    """The prompts that each validation draws. By default 12 of the captions, or 4 with --vae."""
    preview_count: int | None = None
    """Pictures for each of those prompts, by default 4, or 1 with --vae. 0 draws no grid."""
    num_samples: int = 50_000
    """The number of examples in --data synthetic."""
    num_workers: int | None = None
    """Processes that prepare images. By default, one for each core."""

    def __post_init__(self) -> None:
        super().__post_init__()
        ranges.require_at_least(1, **self.flags("width", "depth", "heads", "num_iterations"))
        ranges.require_at_least(1, **self.flags("patch_size", "image_size", "max_aspect"))
        ranges.require_at_least(0, **self.flags("num_workers", "preview_count", *GUIDANCE))
        ranges.require_at_least(0, **self.flags("caption_memory", "caption_noise"))
        ranges.require_positive(**self.flags("time_shift"))
        ranges.require_fraction(**self.flags("caption_dropout", "ema_decay"))
        if self.flip and self.data is None:
            raise ValueError("--flip needs --data: the built-in captions say left and right")

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        values = super().defaults(given)
        if given.get("data") is None:
            return BUILT_IN_SHAPES_RECIPE | values
        return values | SYNTHETIC_RECIPE if given["data"] == "synthetic" else values

    @classmethod
    def inherited(cls, config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The sizes that the earlier run's data decided are taken over too."""
        return super().inherited(config, given) | {
            "patch_size": config["model"]["patch_size"],
            "convolutions": bool(config.get("convolutions")),
            "caption_memory": config.get("caption_memory") or 0,
            "image_size": config["encoders"]["image_size"],
        }

    @classmethod
    def defaults_beside(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {} if "conv_width" in config["model"] else {"convolutions": False}


@dataclass(frozen=True, kw_only=True)
class EvaluateImages(Evaluate):
    """Score a run's averaged weights with fixed noise, and compare its samples with the data."""

    data: Path | None = None
    """Images or latents to score, all of them. By default, the run's validation set."""
    num: int | None = None
    """Samples to compare with the data, by default up to 256, or 32 with a VAE. 0 draws none."""
    judge: str | None = None
    """A transformers image model that also judges the samples, such as microsoft/resnet-50."""


@dataclass(frozen=True, kw_only=True)
class SampleImages(Command):
    """Draw pictures with a run's averaged weights, and write a PNG for each."""

    prompt: str = ""
    """What to draw. By default, anything."""
    prompts: Path | None = None
    """A text file with one prompt on each line, in place of --prompt."""
    negative_prompt: str = ""
    """What the pictures should not show."""
    num: int = 4
    """The number of pictures for each prompt."""
    image: Path | None = None
    """A picture to start from."""
    strength: float | None = None
    """How much of --image is replaced by noise, from 0 to 1. By default 0.6, or 1 with --mask."""
    mask: Path | None = None
    """A picture that is white where --image is to be redrawn, and black where it is kept."""
    size: str | None = None
    """WIDTHxHEIGHT, one of the sizes in training. By default the commonest, or that of --image."""
    out: Path | None = None
    """The folder for them, where nothing is overwritten. By default, samples/ in the run."""
    seed: int = 0
    """The seed of the noise."""
    guidance: float | None = None
    """Classifier-free guidance, by default the run's. 1 is none. More follows the prompt more."""
    guide_below: float | None = None
    """Guidance acts at times up to this, by default the run's. Pure noise is at time 1."""
    steps: int | None = None
    """The number of the sampler's steps, by default 12. A run with --mean_flow needs only 4."""
    sampler: Literal["euler", "midpoint", "heun", "mean"] | None = None
    """The ODE solver: by default midpoint, or mean for under 12 steps of a --mean_flow run."""
    num_iterations: int | None = None
    """How many times the shared stack is applied. By default, the same as in training."""
    vae: str | None = None
    """The autoencoder, if it has moved or if the run learned from precomputed latents."""
    text_encoder: str | None = None
    """The text encoder, if it has moved or if the run learned from precomputed embeddings."""
    embeddings: Path | None = None
    """Precomputed data whose embeddings are used in turn, in place of the prompt."""

    def execute(self, model: IrisModel) -> None:
        folder = self.out or self.run / "samples"
        if not folder.resolve().is_relative_to(self.run.resolve()):  # Readers skip a run's files.
            for data in filter(None, (model.config["data"], model.config["val_data"])):
                if Path(data).is_dir() and folder.resolve().is_relative_to(Path(data).resolve()):
                    raise ValueError(
                        f"--out {folder} would add the samples to the run's data in {data}: "
                        "choose a folder outside it"
                    )
        prompts = list_prompts(self.prompt, self.prompts)
        options: dict[str, Any] = self.arguments("out", "prompt") | {"prompts": prompts}
        encoders, batches = model.draw(**options)
        paths = encoders.save(batches, folder, (x for x in prompts for _ in range(self.num)))
        if self.prompts:
            for path, prompt in zip(paths[:: self.num], prompts, strict=True):
                print(f"{path.name}  {prompt}")
        print(f"Wrote {len(paths)} to {folder}.")
