"""The agent's optimizer, step and job."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from fnlab import optim
from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.functional import functional
from fnlab.loop.console import say
from fnlab.loop.jobs import Job, Result
from fnlab.loop.run import Run
from fnlab.models.agent import Agent, AgentConfig
from fnlab.step.gradients import accumulate
from fnlab.step.make_step import Init, Step, make_step
from fnlab.step.sparse import touched_rows
from fnlab.train.agent.options import AgentOptions
from fnlab.train.jobs import job
from fnlab.train.optimizers import optimizer, schedule
from fnlab.train.text.chat_task import text_task

LENGTHS = {
    "nano": {"batch_size": 12, "num_steps": 350, "max_epochs": 4},
    "micro": {"batch_size": 12, "num_steps": 1500, "max_epochs": 4},
    "mini": {"batch_size": 8, "num_steps": 4400, "max_epochs": 10},
}
# The larger presets train on this many tokens for each parameter of the backbone.
TOKENS_PER_PARAMETER, LARGE_BATCH = 20, 16


def agent_job(options: AgentOptions) -> Job:
    """Read the text, and build the agent and its job."""
    task = text_task(options, options.context)
    say(task)
    config = model_config(options, task.tokenizer.vocab_size, task.tokenizer.separator)
    model = Agent(config).eval()
    counts = model.param_counts()
    steps = max(1, TOKENS_PER_PARAMETER * counts["backbone"] // (LARGE_BATCH * options.context))
    large = {"batch_size": LARGE_BATCH, "num_steps": steps, "max_epochs": 4}
    options = task.with_length(options, **LENGTHS.get(options.config, large))
    params, apply = functional(model)
    init, step = training_step(options, model, apply)
    losses = partial(apply, method="losses")

    def finish(result: Result) -> dict[str, Any]:
        assert options.output_dir
        best = Run(options.output_dir).load_healthy(best=True)["params"]
        best = tree.to(best, find_device(options.device))
        task.show_sample(partial(apply, method="decode"), best)
        return task.final_scores(losses, best) | {f"{part}_params": n for part, n in counts.items()}

    return job(
        "agent",
        options,
        init,
        step,
        params,
        task.batches(options),
        {"model": asdict(config)} | task.described,
        evaluate=lambda params, opt_state: task.quick_scores(losses, params),
        finish=finish,
        predict=lambda params, rows: apply(params, rows[:, :-1], method="decode"),
    )


def model_config(options: AgentOptions, vocab_size: int, separator: int | None) -> AgentConfig:
    """The shape of the network that the options ask for."""
    engram_layers = options.engram_layers
    if engram_layers is None:
        engram_layers = (min(1, options.layers - 1),) if options.engram else ()
    return AgentConfig(
        vocab_size=vocab_size,
        separator=separator,
        engram_layers=engram_layers,
        engram_rows=options.engram_rows or 16 * vocab_size,
        swa_window=options.context if options.arch else options.swa_window,
        **options.given("width", "layers", "heads", "kv_heads", "context"),
        **options.given("dropout", "remat", "arch"),
    )


def training_step(
    options: AgentOptions, model: Agent, apply: Callable[..., Any]
) -> tuple[Init, Step]:
    """The agent's `init` and `step`. Only the rows of Engram that a batch reads are updated."""
    return make_step(
        lambda params, rows, key: apply(params, rows, key=key, method="loss"),
        agent_optimizer(options, model.group),
        gradient=touched_rows(model.engram_rows, accumulate(options.accum)),
        precision=options.precision,
    )


def agent_optimizer(options: AgentOptions, group: Callable[[str, Tensor], str]) -> optim.Transform:
    """One rule for each group of parameters: `"muon"`, `"head"` and `"table"`."""

    def rule(gain: float, weight_decay: float) -> optim.Transform:
        rate, (b1, b2) = schedule(options, gain), options.betas
        if options.table_optimizer == "sinkhorn":
            return optim.sinkhorn(rate, b1, weight_decay)
        return optim.adamw(rate, b1, b2, 1e-10, weight_decay)

    tables = optim.on_rows(rule(options.table_gain, 0))
    rest = optim.partition({"head": rule(1, options.weight_decay), "table": tables}, group)
    return optimizer(options, lambda name, param: group(name, param) == "muon", rest)
