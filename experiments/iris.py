"""Train a text-to-image flow-matching model, and draw what a prompt asks for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import fnlab
from fnlab.train import cli
from fnlab.train.options import RunOptions, TrainOptions
from fnlab.train.splitting import describe_split, resumed_config, splits_by_content

PRESETS: dict[str, dict[str, Any]] = {
    "iris-tiny": {},
    "iris-small": {"width": 192, "depth": 2, "heads": 6, "num_steps": 20_000, "lr": 2e-3},
    "iris-medium": {"width": 384, "depth": 4, "heads": 6, "num_steps": 50_000, "lr": 1e-3},
    "iris-large": {"width": 768, "depth": 6, "heads": 12, "num_steps": 100_000, "lr": 5e-4},
}
REFERENCE_RECIPE = {
    **{"num_steps": 5000, "optimizer": "adamw", "lr": 2e-4, "betas": (0.9, 0.999)},
    **{"weight_decay": 0.01, "schedule": "cosine", "warmup_steps": 500, "remat": True},
    "time_shift": 1.0,
}
CHECKED_EXAMPLES = 512
GRID = 12, 4  # Captions, and samples of each.


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Train IRIS. `evaluate DIR` scores a run, and `sample DIR --prompt TEXT` draws with it."""

    data: str | None = None
    """A folder of captioned images, precomputed latents, or synthetic. Without it, drawn shapes."""
    config: str = "iris-tiny"
    """iris-tiny, iris-small, iris-medium or iris-large."""
    num_steps: int = 3600
    """Updates in all. On a resume, more stretches the schedule."""
    eval_every: int = 600
    """Steps between validations, each of which draws a grid of samples."""
    lr: float = 5e-3
    """AdamW's peak learning rate."""
    muon_gain: float = 2.0
    """Muon's rate, as a multiple of --lr."""
    weight_decay: float = 0.03
    """Decoupled, on every parameter with two axes or more."""
    width: int = 96
    """Features of a patch."""
    depth: int = 1
    """Blocks in the shared stack."""
    heads: int = 3
    """Attention heads."""
    num_iterations: int = 4
    """Times that the stack is applied."""
    patch_size: int | None = None
    """Without it, the least that leaves 8 patches a side, or 16 at widths above 192."""
    remat: bool = False
    """Compute each block again in the backward pass, to save memory."""
    image_size: int | None = None
    """The side that images are scaled to. Without it their own, up to 32, or 128 with --vae."""
    vae: str = "pixels"
    """A diffusers autoencoder's name or folder. pixels is lossless, and needs no download."""
    text_encoder: str | None = None
    """A transformers encoder's name or folder. Without it, a small one is learned."""
    times: Literal["logit_normal", "uniform"] = "logit_normal"
    """How training times are drawn."""
    time_shift: float = 1.5
    """Above 1, training and sampling spend more on noisy times."""
    caption_dropout: float = 0.1
    """The share of captions hidden in training, which guidance relies on."""
    ema_decay: float = 0.995
    """Of the averaged weights that validate and sample."""
    num_samples: int = 50_000
    """Examples in --data synthetic."""
    num_workers: int | None = None
    """Processes that prepare images. Without it, one a core."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "width", "depth", "heads", "num_iterations", "patch_size", "image_size")
        self.at_least(0, "num_workers")
        self.positive("time_shift")
        self.fraction("caption_dropout", "ema_decay")


def defaults(options: Options) -> dict[str, Any]:
    values = cli.preset(PRESETS, options.config)
    if options.data is None:
        return {"num_steps": 1800, "patch_size": 4} | values
    return values | (REFERENCE_RECIPE if options.data == "synthetic" else {})


def load_data(options: Any, encoders: fnlab.data.Encoders, device: Any, by_content: bool) -> Any:
    settings = options.given("num_samples", "num_workers")
    return fnlab.data.load_captioned(
        options.data, options.val_data, encoders, device=device, by_content=by_content, **settings
    )


def train(options: Options) -> fnlab.Job:
    device = fnlab.train.start(options)
    named = options.given("vae", "text_encoder", "image_size")
    stored = resumed_config(options)
    if stored and "encoders" in stored:
        named["version"] = stored["encoders"].get("version")
    by_content = splits_by_content(stored)
    examples, val, encoders = load_data(options, fnlab.data.Encoders(**named), device, by_content)
    options = replace(options, batch_size=options.batch_for(32, len(examples)))
    options = replace(options, vae=encoders.vae, text_encoder=encoders.text_encoder)
    shape, learned = examples.x.shape[1:], bool(encoders.words)
    model = fnlab.models.IrisConfig(
        shape=shape,
        text_length=examples.text.shape[1],
        vocab_size=len(encoders.vocabulary) if learned else 0,
        text_dim=0 if learned else examples.text.shape[2],
        patch_size=options.patch_size or -(-max(shape[1:]) // (8 if options.width <= 192 else 16)),
        **options.given("width", "depth", "heads", "num_iterations", "remat"),
    )
    pipeline = fnlab.models.IrisPipeline(model, encoders, options.time_shift)
    pipeline.require_fit(val, "the validation data")

    loss_fn = fnlab.methods.flow_matching_loss(
        pipeline.apply,
        times=options.times,
        shift=options.time_shift,
        condition_dropout=options.caption_dropout,
    )
    optimizer = fnlab.optim.chain(
        fnlab.train.optimizer(options, pipeline.model.is_hidden),
        fnlab.optim.track_ema(options.ema_decay),
    )
    init, step = fnlab.make_step(
        loss_fn, optimizer, gradient=fnlab.accumulate(options.accum), precision=options.precision
    )
    draw = fnlab.data.shuffled(len(examples), options.batch_size or 0, options.seed)
    captions = examples.some_captions(GRID[0])

    def validate(params: Any, opt_state: Any) -> dict[str, float]:
        weights, count = fnlab.optim.ema_params(opt_state), int(opt_state["step"])
        if captions:
            pixels = pipeline.sample(
                weights, [c for c in captions for _ in range(GRID[1])], steps=6
            )
            path = Path(options.output_dir or "", f"samples_{count:06}.png")
            fnlab.train.plot_samples(path, pixels.reshape(-1, GRID[1], *pixels.shape[1:]), captions)
        return fnlab.train.average(pipeline.losses(weights, val, CHECKED_EXAMPLES))

    def finish(result: fnlab.train.Result) -> dict[str, float]:
        return scores(pipeline, fnlab.optim.ema_params(result.opt_state), val, options.data is None)

    described = {"model": asdict(model), "encoders": asdict(encoders), **describe_split(by_content)}
    return fnlab.train.job(
        "iris",
        options,
        init,
        step,
        pipeline.initial_params,
        lambda i: examples.batch(draw(i)[0]),
        described | {"data_digest": examples.digest, "val_digest": val.digest},
        evaluate=validate,
        finish=finish,
        predict=lambda params, batch: list(pipeline.latents(params, batch["condition"])),
    )


def scores(pipeline: Any, weights: Any, val: Any, built_in: bool) -> dict[str, float]:
    loss = fnlab.train.average(pipeline.losses(weights, val))
    return loss | (pipeline.score_shapes(weights) if built_in else {})


def restore(options: RunOptions, **encoders: str) -> tuple[dict[str, Any], Any, Any]:
    config = fnlab.train.stored_config(options.run, "iris")
    weights = fnlab.optim.ema_params(fnlab.Run(options.run).load_healthy()["opt_state"])
    pipeline = fnlab.models.IrisPipeline.from_config(config, **encoders)
    return config, pipeline, fnlab.tree.to(weights, fnlab.find_device(options.device))


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(RunOptions):
    """Score a run's averaged weights, with fixed noise."""

    data: Path | None = None
    """Images or latents, all of which are scored. Without it, the run's validation set."""


def evaluate(options: EvaluateOptions) -> None:
    config, pipeline, weights = restore(options)
    if options.data:
        val = fnlab.data.load_examples(options.data, pipeline.encoders)
    else:
        trained = cli.stored_options(Options, config)
        val = load_data(trained, pipeline.encoders, "cpu", splits_by_content(config))[1]
        fnlab.train.require_same_data(config, {"val_digest": val.digest})
    pipeline.require_fit(val, options.data or "the validation data")
    built_in = not (options.data or config["data"])
    fnlab.train.report(scores(pipeline, weights, val, built_in) | {"examples": len(val)})


@dataclass(frozen=True, kw_only=True)
class SampleOptions(RunOptions):
    """Draw pictures with a run's averaged weights, one PNG a sample."""

    prompt: str = ""
    """What to draw. Without it, anything."""
    num: int = 4
    """How many."""
    out: Path | None = None
    """The folder for them, where nothing is overwritten. Without it, samples/ in the run."""
    seed: int = 0
    """For the noise."""
    guidance: float | None = None
    """1 is none, and the default 3.5. More follows the prompt more closely, with less variety."""
    guide_below: float | None = None
    """Guidance acts at times up to this, by default 0.6. Pure noise is at 1."""
    steps: int | None = None
    """Of the sampler, by default 12."""
    sampler: Literal["euler", "midpoint", "heun"] | None = None
    """By default midpoint, which like heun calls the model twice a step."""
    num_iterations: int | None = None
    """Times that the stack is applied. Without it, as in training."""
    vae: str | None = None
    """The autoencoder, if it has moved or the run learned from precomputed latents."""
    text_encoder: str | None = None
    """The text encoder, likewise."""
    embeddings: Path | None = None
    """Precomputed data whose embeddings, in turn, stand in for the prompt."""

    def __post_init__(self) -> None:
        self.at_least(1, "num", "steps", "num_iterations")
        self.at_least(0, "guidance", "guide_below", "seed")


def sample(options: SampleOptions) -> None:
    _, pipeline, weights = restore(options, **options.given("vae", "text_encoder"))
    if options.embeddings:
        condition = pipeline.embedded(options.embeddings, options.num)
    else:
        condition = pipeline.condition([options.prompt] * options.num)
    chosen = options.given("seed", "guidance", "guide_below", "steps", "sampler", "num_iterations")
    parts = pipeline.latents(weights, condition, **chosen)
    folder = options.out or options.run / "samples"
    pipeline.encoders.save(parts, folder)
    print(f"Wrote {options.num} to {folder}.")


def main(argv: Sequence[str] | None = None) -> None:
    cli.main("iris", train, defaults, evaluate, sample, argv=argv)


if __name__ == "__main__":
    main()
