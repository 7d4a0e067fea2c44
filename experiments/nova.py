"""Train a reasoner with deep supervision and halting, on text or Sudoku."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import fnlab
from fnlab.train import cli, text_options
from fnlab.train.options import RunOptions
from fnlab.train.text_options import SampleOptions, TextOptions

REFERENCE = {
    **{"rule": "hrm", "update": "accumulate", "halting": "none", "max_segments": 4},
    **{"h_cycles": 2, "l_cycles": 2, "layers": 1, "num_steps": 1000, "warmup_steps": 100},
    **{"optimizer": "adamw", "betas": (0.9, 0.95), "schedule": "cosine"},
    **{"lr": 6e-3, "min_lr": 1e-4, "weight_decay": 0.1},
}
SUDOKU = {
    **{"mixer": "units", "width": 32, "layers": 1, "l_cycles": 2, "update": "per_segment"},
    **{"max_segments": 16, "eval_segments": 256, "confidence": 0.99, "eval_every": 1000},
    **{"lr": 3e-3, "muon_gain": 3.0, "warmup_steps": 30, "betas": (0.9, 0.95)},
}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "text": {
        "nova-tiny": {},
        "nova-small": {"width": 256, "layers": 2, "context": 256, "num_steps": 5000, "lr": 5e-3},
        "reference": REFERENCE,
    },
    "sudoku": {
        "nova-tiny": SUDOKU,
        "nova-small": SUDOKU | {"width": 64, "layers": 2, "batch_size": 64, "num_steps": 40_000},
    },
}
CHECKED_PUZZLES = 256


@dataclass(frozen=True, kw_only=True)
class Options(TextOptions):
    """Train Nova. `evaluate DIR` scores a run, `sample DIR` writes and `solve DIR` answers puzzles.

    The defaults shown are for text. `--task sudoku` has its own.
    """

    task: Literal["text", "sudoku"] | None = None
    """Without it, sudoku if --data is a file of puzzles, and else text."""
    data: str | None = None
    """Text as for the agent, or a file of puzzles. Without it, built-in ones."""
    config: str = "nova-tiny"
    """nova-tiny or nova-small; or for text, reference, which is HRM with AdamW."""
    epochs: float | None = None
    """Passes over the data, in place of --num_steps."""
    lr: float = 0.01
    """AdamW's peak learning rate."""
    muon_gain: float = 2.0
    """Muon's rate, as a multiple of --lr."""
    muon_momentum: float = 0.9
    """Muon's decay rate."""
    weight_decay: float = 0.05
    """Decoupled, on every parameter with two axes or more."""
    warmup_steps: int = 10
    """Steps over which the rate rises."""
    width: int = 128
    """Features of a position."""
    layers: int = 1
    """Blocks in a level's network."""
    context: int = 64
    """Tokens in a window of text."""
    mixer: Literal["attention", "mlp", "units"] = "attention"
    """How positions read each other. mlp and units are for puzzles only."""
    rule: Literal["trm", "hrm"] = "trm"
    """trm has one network and differentiates the last cycle; hrm two, and their last calls."""
    h_cycles: int = 1
    """High-level cycles in a segment."""
    l_cycles: int = 1
    """Low-level calls in each of them."""
    max_segments: int = 2
    """The most that an example runs in training."""
    eval_segments: int | None = None
    """The most that it runs afterwards. Without it, as in training."""
    update: Literal["accumulate", "per_segment"] = "accumulate"
    """Once for all the segments of a batch, or after each, with halted slots refilled."""
    halting: Literal["logit", "q", "none"] = "logit"
    """TRM's single logit, HRM's Q-learning, or a fixed depth."""
    confidence: float = 0.5
    """How sure of being right a halt logit must be to halt."""
    exploration: float = 0.1
    """The share of examples that may not halt before a random segment."""
    stablemax: bool = False
    """In the place of softmax."""
    ema_decay: float | None = None
    """Score and answer with weights averaged at this rate, such as 0.99."""
    given_share: float = 0.3
    """The share of training puzzles that get no extra clues."""
    most_clues: int = 45
    """The others are revealed to a random count of clues, up to this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "width", "layers", "context", "h_cycles", "l_cycles")
        self.at_least(1, "max_segments", "eval_segments")
        self.positive("epochs", "confidence")
        self.fraction("confidence", "ema_decay")


def defaults(options: Options) -> dict[str, Any]:
    puzzles = options.data and not options.task and fnlab.data.sudoku.holds_puzzles(options.data)
    task = options.task or ("sudoku" if puzzles else "text")
    return {"task": task} | cli.preset(PRESETS[task], options.config)


def build(options: Options, config: dict[str, Any]) -> Any:
    """The reasoner of a run. `config` has what the data decided."""
    reasoning, models = fnlab.train.reasoning, fnlab.models
    shape = options.given("width", "layers", "mixer", "rule", "h_cycles", "l_cycles", "halting")
    model = models.NovaConfig(**shape)
    settings = options.eval_segments or options.max_segments, options.confidence, options.stablemax
    if options.task == "sudoku":
        key = fnlab.train.trace_key(options, shape | options.given("confidence"))
        return reasoning.SudokuReasoner(models.SudokuNova(model).eval(), *settings, key)
    tokenizer = fnlab.train.saved_tokenizer(config)
    text = models.TextNova(model, tokenizer.vocab_size, options.context, tokenizer.separator)
    return reasoning.TextReasoner(text.eval(), *settings)


def train(options: Options) -> fnlab.Job:
    fnlab.train.start(options)
    return train_sudoku(options) if options.task == "sudoku" else train_text(options)


def train_text(options: Options) -> fnlab.Job:
    task = fnlab.train.TextTask(options, options.context)
    options = with_epochs(task.sized(options, 12, 1200, 4), len(task.train) // options.context)
    described = task.described | {"model": options.given("context")}
    reasoner, rows = build(options, described), task.batches(options)

    def finish(result: fnlab.train.Result) -> dict[str, Any]:
        best = trained(options, options.output_dir, options.device)
        fnlab.train.show_sample(task.tokenizer, reasoner.decode, best)
        return task.final(reasoner.losses, best) | reasoner.depth_scores(best, task.sample())

    return fit(
        *(options, reasoner, lambda i: reasoner.batch(rows(i)), described),
        check=lambda weights: task.check(reasoner.losses, weights),
        finish=finish,
    )


def train_sudoku(options: Options) -> fnlab.Job:
    task = fnlab.train.reasoning.SudokuTask(options)
    steps = options.num_steps or (10_000 if options.data else 2000)
    options = replace(options, batch_size=options.batch_for(16, len(task.train)), num_steps=steps)
    options, reasoner = with_epochs(options, len(task.train)), build(options, {})
    mix = options.given("batch_size", "seed", "most_clues", "given_share")
    some = task.val[:CHECKED_PUZZLES]
    return fit(
        *(options, reasoner, fnlab.data.sudoku.puzzle_batches(task.train, **mix), task.described),
        check=lambda weights: reasoner.scores(weights, some, options.max_segments),
        finish=lambda result: reasoner.final(
            used(options, vars(result)), task.val, options.output_dir
        ),
    )


def with_epochs(options: Options, examples: int) -> Options:
    steps = options.epochs and max(1, round(options.epochs * examples / (options.batch_size or 1)))
    return replace(options, num_steps=steps or options.num_steps, epochs=None)


def fit(options: Options, reasoner: Any, data: Any, described: Any, check: Any, finish: Any) -> Any:
    optimizer = fnlab.train.optimizer(options, reasoner.model.is_hidden)
    if options.ema_decay is not None:
        optimizer = fnlab.optim.chain(optimizer, fnlab.optim.track_ema(options.ema_decay))
    init, step = fnlab.methods.deep_supervision.make_step(
        reasoner.recurrence,
        reasoner.score,
        optimizer,
        schedule=options.update,
        example=data(0),
        **options.given("max_segments", "exploration", "accum", "precision"),
    )
    return fnlab.train.job(
        *("nova", options, init, step, reasoner.initial_params, data, described),
        evaluate=lambda params, state: check(used(options, {"params": params, "opt_state": state})),
        finish=finish,
        predict=reasoner.predict,
    )


def used(options: Options, state: Any) -> Any:
    """The weights that score and answer."""
    averaged = options.ema_decay is not None
    return fnlab.optim.ema_params(state["opt_state"]) if averaged else state["params"]


def trained(options: Options, folder: Path | None, device: str) -> Any:
    """The best weights for text. On Sudoku a lower loss need not solve more, so the last."""
    saved = fnlab.Run(folder or "").load_healthy(best=options.task == "text")
    return fnlab.tree.to(used(options, saved), fnlab.find_device(device))


def restore(options: RunOptions, task: str | None, max_segments: int | None) -> tuple[Any, ...]:
    config = fnlab.train.stored_config(options.run, "nova")
    stored = cli.stored_options(Options, config)
    if task not in (None, stored.task):
        raise ValueError(f"{options.run} was trained on {stored.task}, and this is for {task}")
    reasoner = build(replace(stored, eval_segments=max_segments or stored.eval_segments), config)
    return config, reasoner, trained(stored, options.run, options.device)


@dataclass(frozen=True, kw_only=True)
class DepthOptions(RunOptions):
    max_segments: int | None = None
    """The most that an example runs. Without it, the run's --eval_segments."""

    def __post_init__(self) -> None:
        self.at_least(1, "max_segments")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(text_options.EvaluateOptions, DepthOptions):
    """Score a run: in nats a byte, or by the share of whole grids that are right."""

    data: Path | None = None
    """Text or puzzles, all of which are scored. Without it, the run's validation split."""


def evaluate(options: EvaluateOptions) -> None:
    config, reasoner, weights = restore(options, None, options.max_segments)
    if config["task"] == "text":
        return fnlab.train.report(
            fnlab.train.evaluate_text(options, config, reasoner.losses, weights)
        )
    if options.data:
        puzzles = fnlab.data.sudoku.load_puzzles(options.data)
    else:
        task = fnlab.train.reasoning.SudokuTask(cli.stored_options(Options, config), config)
        fnlab.train.require_same_data(config, task.described)
        puzzles = task.val
    fnlab.train.report(reasoner.final(weights, puzzles) | {"puzzles": len(puzzles)})


def sample(options: SampleOptions) -> None:
    config, reasoner, weights = restore(options, "text", None)
    tokenizer = fnlab.train.saved_tokenizer(config)
    fnlab.train.sample_text(options, tokenizer, reasoner.decode, weights, compiles=False)


@dataclass(frozen=True, kw_only=True)
class SolveOptions(DepthOptions):
    """Answer puzzles with the network alone, and say which answers break the rules."""

    data: Path
    """The puzzles. Any solutions in the file are not read."""
    out: Path | None = None
    """A new file for the answers, in place of standard output."""


def solve(options: SolveOptions) -> None:
    _, reasoner, weights = restore(options, "sudoku", options.max_segments)
    fnlab.train.reasoning.solve_file(reasoner, weights, options.data, options.out)


def main(argv: Sequence[str] | None = None) -> None:
    cli.main("nova", train, defaults, evaluate, sample, solve, argv=argv)


if __name__ == "__main__":
    main()
