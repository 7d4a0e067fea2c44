"""Train, score and sample a small language model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

import fnlab
from fnlab.models.agent_presets import SHAPES
from fnlab.train import cli
from fnlab.train.text_options import EvaluateOptions, SampleOptions, TextOptions

ON_A_GPU = {"lr": 4e-3, "muon_gain": 2.5, "muon_momentum": 0.95, "warmup_steps": 100}
RECIPES: dict[str, dict[str, Any]] = {
    "nano": {"lr": 0.015, "muon_momentum": 0.85, "weight_decay": 0.0, "engram": True},
    "micro": {},
    "mini": {"lr": 0.005, "muon_gain": 2.5, "weight_decay": 0.15, "dropout": 0.1},
    **dict.fromkeys(["XS", "S", "M", "L", "XL"], ON_A_GPU),
}
# The batch, the steps, and the most passes over a small corpus.
LENGTHS = {"nano": (12, 350, 4), "micro": (12, 1500, 4), "mini": (8, 4400, 10)}
TOKENS_A_PARAMETER = 20  # The length of the large presets, for each parameter of the backbone.


@dataclass(frozen=True, kw_only=True)
class Options(TextOptions):
    """Train the agent. `evaluate DIR` scores a run, and `sample DIR --prompt TEXT` writes."""

    config: str = "micro"
    """nano, micro, mini or XS for a CPU; S, M, L or XL for a GPU."""
    lr: float = 0.01
    """The head's peak learning rate. The tables' is --table_gain times this."""
    muon_gain: float = 2.0
    """Muon's rate, as a multiple of --lr."""
    muon_momentum: float = 0.9
    """Muon's decay rate."""
    table_optimizer: Literal["adamw", "sinkhorn"] = "adamw"
    """For the embedding, Engram's tables and the head."""
    table_gain: float = 3.0
    """The tables' rate, as a multiple of --lr."""
    betas: tuple[float, float] = (0.8, 0.99)
    """AdamW's decay rates. Sinkhorn's momentum is the first."""
    weight_decay: float = 0.05
    """Decoupled, on the matrices and the head."""
    warmup_steps: int = 10
    """Steps over which the rate rises."""
    width: int = SHAPES["micro"]["width"]
    """Features of a position."""
    layers: int = SHAPES["micro"]["layers"]
    """Blocks of attention and MLP."""
    heads: int = SHAPES["micro"]["heads"]
    """Of the queries."""
    kv_heads: int = SHAPES["micro"]["kv_heads"]
    """Of the keys and values."""
    context: int = SHAPES["micro"]["context"]
    """Tokens in a training window, and how far back the model looks."""
    swa_window: int = 128
    """Tokens that each layer reads through its own keys."""
    engram: bool = False
    """Add a memory of hashed 2- and 3-grams. --engram_layers turns it on too."""
    engram_layers: tuple[int, ...] | None = None
    """The layers that read it, counted from 0. Without it, layer 1 if --engram is on."""
    engram_rows: int | None = None
    """Of each of its tables. Without it, 16 for each token of the vocabulary."""
    dropout: float = 0.0
    """Of what each attention and MLP adds. It helps over many passes of a small corpus."""
    remat: bool = False
    """Compute each block again in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "width", "layers", "heads", "kv_heads", "context", "swa_window")
        self.at_least(1, "engram_rows")
        self.positive("table_gain")
        self.fraction("dropout")


def defaults(options: Options) -> dict[str, Any]:
    values = cli.preset(SHAPES, options.config) | RECIPES[options.config]
    if options.tokenizer != "bpe" or values["vocab_size"] == 256:
        del values["vocab_size"]  # The tokenizer decides.
    return values


def optimizer(options: Options, group: Any) -> fnlab.optim.Transform:
    def rule(gain: float, decay: float) -> fnlab.optim.Transform:
        rate, (b1, b2) = fnlab.train.schedule(options, gain), options.betas
        if options.table_optimizer == "sinkhorn":
            return fnlab.optim.sinkhorn(rate, b1, decay)
        return fnlab.optim.adamw(rate, b1, b2, 1e-10, decay)

    tables = fnlab.optim.on_rows(rule(options.table_gain, 0))
    rest = fnlab.optim.partition({"head": rule(1, options.weight_decay), "table": tables}, group)
    return fnlab.train.optimizer(options, lambda name, p: group(name, p) == "muon", rest)


def model_config(options: Options, vocab_size: int, separator: int | None) -> Any:
    memory = (min(1, options.layers - 1),) * options.engram
    return fnlab.models.AgentConfig(
        vocab_size=vocab_size,
        separator=separator,
        engram_layers=memory if options.engram_layers is None else options.engram_layers,
        engram_rows=options.engram_rows or 16 * vocab_size,
        **options.given("width", "layers", "heads", "kv_heads", "context", "swa_window"),
        **options.given("dropout", "remat"),
    )


def training_step(options: Options, model: Any, apply: Any) -> tuple[Any, Any]:
    return fnlab.make_step(
        lambda params, rows, key: apply(params, rows, key=key, method="loss"),
        optimizer(options, model.group),
        gradient=fnlab.touched_rows(model.engram_rows, fnlab.accumulate(options.accum)),
        precision=options.precision,
    )


def train(options: Options) -> fnlab.Job:
    fnlab.train.start(options)
    task = fnlab.train.TextTask(options, options.context)
    config = model_config(options, task.tokenizer.vocab_size, task.tokenizer.separator)
    model = fnlab.models.Agent(config).eval()
    counts = model.param_counts()
    enough = max(1, TOKENS_A_PARAMETER * counts["backbone"] // (16 * options.context))
    options = task.sized(options, *LENGTHS.get(options.config, (16, enough, 4)))
    params, apply = fnlab.functional(model)
    init, step = training_step(options, model, apply)
    losses = partial(apply, method="losses")

    def finish(result: fnlab.train.Result) -> dict[str, Any]:
        best = fnlab.train.best_params(options.output_dir, options.device)
        fnlab.train.show_sample(task.tokenizer, partial(apply, method="decode"), best)
        return task.final(losses, best) | {f"{part}_params": n for part, n in counts.items()}

    return fnlab.train.job(
        "agent",
        options,
        init,
        step,
        params,
        task.batches(options),
        {"model": asdict(config)} | task.described,
        evaluate=lambda params, opt_state: task.check(losses, params),
        finish=finish,
        predict=lambda params, rows: apply(params, rows[:, :-1], method="decode"),
    )


def restore(options: EvaluateOptions | SampleOptions) -> tuple[dict[str, Any], Any, Any]:
    config = fnlab.train.stored_config(options.run, "agent")
    model = fnlab.models.Agent(fnlab.models.AgentConfig(**config["model"])).eval()
    return config, fnlab.functional(model)[1], fnlab.train.best_params(options.run, options.device)


def evaluate(options: EvaluateOptions) -> None:
    config, apply, params = restore(options)
    losses = partial(apply, method="losses")
    fnlab.train.report(fnlab.train.evaluate_text(options, config, losses, params))


def sample(options: SampleOptions) -> None:
    config, apply, params = restore(options)
    decode = partial(apply, method="decode")
    fnlab.train.sample_text(options, fnlab.train.saved_tokenizer(config), decode, params)


def main(argv: Sequence[str] | None = None) -> None:
    cli.main("agent", train, defaults, evaluate, sample, argv=argv)


if __name__ == "__main__":
    main()
