"""Train a byte language model with ternary weights and no float state."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Suppress, arg

import fnlab
from fnlab.core.files import to_json
from fnlab.train import cli, text_options
from fnlab.train.options import RunOptions
from fnlab.train.text_options import TextOptions

PRESETS: dict[str, dict[str, Any]] = {
    "arb-tiny": {},
    "arb-small": {"width": 256, "layers": 4, "num_steps": 5000},
    "arb-100m": {"width": 1024, "layers": 8, "num_steps": 50_000},
}
FINETUNING = {"lr": 3e-3, "min_lr": 0.0, "decay_share": 0.7, "warmup_steps": 20}
OF_THE_BASE = (
    "tokenizer",
    "vocab_size",
    "rule",
    "accum_threshold",
    "scale_gain",
    "loss_steering",
    "backend",
)

Backend = Literal["auto", "torch", "triton"]


@dataclass(frozen=True, kw_only=True)
class Options(TextOptions):
    """Train ARB. `evaluate`, `sample`, `export` and `finetune` take a run's folder or an export."""

    config: str = "arb-tiny"
    """arb-tiny, arb-small or arb-100m."""
    parts: tuple[str, ...] = ("attention",)
    """Any of vq, graph, moe and attention; or all, or none."""
    width: int = 128
    """Features of a position."""
    layers: int = 2
    """Blocks in the stack."""
    ctx: Annotated[int, arg(aliases=["--context"])] = 128
    """Bytes in a training window."""
    rule: Literal["orthogonal", "rms", "sign"] = "orthogonal"
    """How gradients become votes. sign is the classic rule."""
    accum_threshold: int | None = None
    """The count of votes past which a trit moves. Without it 50, or 3 for the sign rule."""
    lr: float = 0.22
    """The peak size of a vote, as a share of the threshold. In finetune, AdamW's rate."""
    scale_gain: float = 0.0125
    """How fast the scales move, as a multiple of --lr. 0 fixes them."""
    loss_steering: float = 0.0
    """The rate is multiplied by the loss over the first loss, to this power."""
    weight_decay: float = 0.0
    """Shrinks the scales, or in finetune the adapters."""
    grad_clip: float = 1.0
    """For finetune. Votes are normalised, so they need no clipping."""
    warmup_steps: int = 3
    """Steps over which the rate rises."""
    decay_share: float = 0.85
    """The part of the run over which the linear schedule falls."""
    min_lr: float = 0.022
    """Where the schedule ends. Without it a tenth of --lr, or in finetune 0."""
    backend: Backend = "auto"
    """triton multiplies straight from the packed trits. auto uses it on CUDA for a few rows."""
    base: str | None = None
    """A ternary run or export to keep frozen under float adapters: what finetune sets."""
    lora_rank: int = 8
    """Of those adapters."""
    optimizer: Suppress[Literal["muon", "adamw"]] = "adamw"
    muon_gain: Suppress[float] = 1.0
    muon_momentum: Suppress[float] = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "width", "layers", "ctx", "lora_rank")


def defaults(options: Options) -> dict[str, Any]:
    rates = FINETUNING if options.base else {"min_lr": options.lr / 10}
    return cli.preset(PRESETS, options.config) | rates


def chosen_parts(typed: Sequence[str]) -> tuple[str, ...]:
    names = {name for word in typed for name in word.lower().replace(",", " ").split()}
    return tuple(
        sorted((names | set(fnlab.models.Arb.PARTS if "all" in names else ())) - {"all", "none"})
    )


def build(model: dict[str, Any]) -> Any:
    return fnlab.functional(fnlab.models.Arb.without_weights(fnlab.models.ArbConfig(**model)))[1]


def train(options: Options) -> fnlab.Job:
    ternary = fnlab.methods.ternary
    ternary.check_backend(options.backend, fnlab.train.start(options))
    if options.base:
        return finetune(options, Path(options.base))
    task = fnlab.train.TextTask(options, options.ctx)
    options = task.sized(replace(options, parts=chosen_parts(options.parts)), 12, 1200, 4)
    model = {"vocab_size": task.tokenizer.vocab_size, "separator": task.tokenizer.separator}
    model |= {"context": options.ctx, **options.given("width", "layers", "parts")}
    apply = build(model)
    params = apply.module.ternary_params()
    updater = ternary.updater(
        fnlab.train.schedule(options),
        threshold=options.accum_threshold,
        is_table=apply.module.is_table,
        **options.given("rule", "scale_gain", "weight_decay", "loss_steering", "seed"),
    )
    init, step = ternary.make_step(
        lambda weights, rows, key: apply(weights, rows, method="loss"),
        updater,
        gradient=fnlab.accumulate(options.accum),
        **options.given("backend", "precision"),
    )
    audit = ternary.audit(params, init(params, fnlab.random.key(0)))
    fnlab.train.say(audit)
    sizes = {"ternary_weights": audit.ternary_weights, "state_bytes": audit.state_bytes}
    return fit(options, task, apply, init, step, params, sizes)


def finetune(options: Options, base: Path) -> fnlab.Job:
    if options.origin and (earlier := fnlab.Run(options.origin)).has_checkpoint():
        config, saved = earlier.config(), earlier.load(best=True)
    else:
        config, saved = fnlab.train.open_trained(base, "ternary")
        if "adapters" in stored(saved):
            raise ValueError(f"{base} has adapters already: finetune the ternary run it came from")
    model, frozen = config["model"], stored(saved)["params"]
    task = fnlab.train.TextTask(options, model["context"], fnlab.train.saved_tokenizer(config))
    shape = {name: model[name] for name in ("width", "layers", "parts")} | {"ctx": model["context"]}
    for name, value in options.given(*shape, *OF_THE_BASE).items():
        if value != getattr(Options, name) and to_json(value) != to_json(shape.get(name)):
            raise ValueError(f"finetune keeps the base as it is, so it takes no --{name}")
    options = task.sized(replace(options, base=str(base.absolute()), **shape), 12, 400, 4)
    apply, weights = build(model), fnlab.methods.ternary.unpack(frozen)
    adapters = fnlab.methods.lora_adapters(
        weights, options.lora_rank, fnlab.random.key(options.seed)
    )

    def loss_fn(adapters: Any, rows: Any, key: Any, frozen: Any) -> Any:
        return *apply(floats({"params": frozen, "adapters": adapters}), rows, method="loss"), frozen

    init, step = fnlab.make_step(
        loss_fn,
        fnlab.train.optimizer(options, lambda name, p: False),
        model_state=frozen,  # So each checkpoint holds the base, and the run stands alone.
        gradient=fnlab.accumulate(options.accum),
        precision=options.precision,
    )
    sizes = {"ternary_weights": fnlab.methods.ternary.count(frozen)}
    return fit(options, task, apply, init, step, adapters, sizes)


def fit(
    options: Options, task: Any, apply: Any, init: Any, step: Any, params: Any, sizes: Any
) -> Any:
    losses, decode = (reading(apply, method, "auto") for method in ("losses", "decode"))

    def validate(params: Any, opt_state: Any) -> dict[str, float]:
        weights = floats(stored({"params": params, "opt_state": opt_state}), sparing=True)
        return task.final(losses, weights)

    def predict(params: Any, rows: Any) -> Any:
        return decode(floats({"params": params}), rows[:, :-1])

    def finish(result: fnlab.train.Result) -> dict[str, Any]:
        best = fnlab.Run(options.output_dir or "").load_healthy(best=True)
        best = fnlab.tree.to(best, fnlab.find_device(options.device))
        if sizes["ternary_weights"] < 10**7:  # Sampling unpacks every weight at once.
            fnlab.train.show_sample(task.tokenizer, decode, floats(stored(best)))
        validated = best["step"] == result.summary.get("best_step")
        scores = best["scores"] if validated else validate(best["params"], best["opt_state"])
        return scores | sizes

    described = {"model": asdict(apply.module.config)} | task.described
    return fnlab.train.job(
        *("ternary", options, init, step, params, task.batches(options), described),
        num_params=None if options.base else sizes["ternary_weights"],
        evaluate=validate,
        finish=finish,
        predict=None if options.base else predict,
    )


def stored(saved: Any) -> dict[str, Any]:
    """The packed `params` of a checkpoint or an export, and the `adapters` of a fine-tuned one."""
    if frozen := saved.get("opt_state", {}).get("model"):
        return {"params": frozen, "adapters": saved["params"]}
    return {name: saved[name] for name in ("params", "adapters") if name in saved}


def floats(weights: dict[str, Any], sparing: bool = False) -> Any:
    """With `sparing`, large layers stay packed until they are used."""
    sparing, is_table = sparing and "adapters" not in weights, fnlab.models.Arb.is_table
    unpacked = fnlab.methods.ternary.unpack(
        weights["params"], lambda n: sparing and not is_table(n)
    )
    return fnlab.methods.with_lora(unpacked, weights.get("adapters", {}))


def reading(apply: Any, method: str, backend: str) -> Any:
    return fnlab.methods.ternary.with_packed_matmuls(partial(apply, method=method), backend)


def restore(options: EvaluateOptions | SampleOptions, method: str) -> tuple[Any, Any, Any]:
    config, saved = fnlab.train.open_trained(options.run, "ternary")
    weights = floats(fnlab.tree.to(stored(saved), fnlab.find_device(options.device)))
    return config, reading(build(config["model"]), method, options.backend), weights


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(text_options.EvaluateOptions):
    """Score a run's best weights, or an export, in nats a byte."""

    backend: Backend = "auto"
    """triton multiplies straight from the packed trits."""


def evaluate(options: EvaluateOptions) -> None:
    fnlab.train.report(fnlab.train.evaluate_text(options, *restore(options, "losses")))


@dataclass(frozen=True, kw_only=True)
class SampleOptions(text_options.SampleOptions):
    """Continue a prompt with a run's best weights, or an export."""

    backend: Backend = "auto"
    """triton multiplies straight from the packed trits."""


def sample(options: SampleOptions) -> None:
    config, decode, weights = restore(options, "decode")
    fnlab.train.sample_text(options, fnlab.train.saved_tokenizer(config), decode, weights)


@dataclass(frozen=True, kw_only=True)
class ExportOptions(RunOptions):
    """Write a run's best packed weights alone, with any adapters."""

    out: Path | None = None
    """A new file. Without it, export.msgpack in the run."""


def export(options: ExportOptions) -> None:
    config, saved = fnlab.train.open_trained(options.run, "ternary")
    path, weights = options.out or options.run / "export.msgpack", stored(saved)
    fnlab.train.export_weights(path, config, weights)
    bits = 8 * path.stat().st_size / fnlab.methods.ternary.count(weights["params"])
    print(f"Wrote {path}: {path.stat().st_size:,} bytes, {bits:.2f} bits a weight.")


def main(argv: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if argv is None else argv)
    if args[:1] == ["finetune"]:
        names_base = args[1:] and not args[1].startswith("-")
        if not (names_base or {"-h", "--help", "--resume"} & {*args}):
            sys.exit("error: finetune takes a run's folder or an export first, and then options")
        args = ["--base", *args[1:]] if names_base else args[1:]
    cli.main("ternary", train, defaults, evaluate, sample, export, argv=args)


if __name__ == "__main__":
    main()
