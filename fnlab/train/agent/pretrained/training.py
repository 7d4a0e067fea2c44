"""The job that fine-tunes a pretrained model."""

import dataclasses
import math
from typing import Any

import numpy as np
from torch import Tensor

from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.tree import Tree
from fnlab.data.batching import require_batch
from fnlab.data.images.pretrained import full_name
from fnlab.loop.console import say
from fnlab.loop.health import FAULT
from fnlab.loop.jobs import Job, Result
from fnlab.loop.run import Run
from fnlab.methods.language import mean_loss
from fnlab.step.gradients import accumulate
from fnlab.step.make_step import make_step
from fnlab.train.agent.options import AgentOptions
from fnlab.train.agent.pretrained.base import Base
from fnlab.train.agent.pretrained.examples import Examples, chat_examples, text_examples
from fnlab.train.agent.pretrained.network import Network
from fnlab.train.agent.pretrained.packing import Batch, training_batches
from fnlab.train.configs import Config, base_config, resumed_config
from fnlab.train.jobs import job
from fnlab.train.optimizers import optimizer
from fnlab.train.text.chats import ChatSplit, trains_on_chats
from fnlab.train.text.options import TextOptions
from fnlab.train.text.task import TextTask

BATCH_SIZE, BATCH_TOKENS = 8, 2048  # Long examples get a smaller batch.
EPOCHS, MIN_STEPS = 3, 30
CPU_FLOPS = 2e13  # A default run on a CPU ends after this much work: minutes on a laptop.
CPU_VALIDATION_TOKENS, ACCELERATOR_VALIDATION_TOKENS = 2**12, 2**16


def tuning_job(options: AgentOptions) -> Job:
    """Load the pretrained model, read the data, and build the job."""
    assert options.pretrained
    name, stored = full_name(options.pretrained), resumed_config(options)
    # A mistake in the chats shows before a download does.
    split = ChatSplit(options) if trains_on_chats(options, stored) else None
    base = Base(name, (stored or base_config(options) or {}).get("base"))
    context = min(options.context, base.max_length or options.context)
    options = dataclasses.replace(options, pretrained=name, context=context)
    train, val, described = _read(options, base, split)
    if options.remat:
        base.model.activation_checkpointing_enable()
    device, size = find_device(options.device), base.model.num_parameters()
    network = Network(base, options.lora_rank, device)
    options = _with_length(options, train, size)
    budget = CPU_VALIDATION_TOKENS if device.type == "cpu" else ACCELERATOR_VALIDATION_TOKENS
    sample = _sample(val, budget)

    def loss_fn(params: Tree, batch: Batch, key: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return mean_loss(network.losses(params, batch, key), batch["targets"])

    def validate(params: Tree, opt_state: Tree = None) -> dict[str, float]:
        return {name: x for name, x in network.scores(params, sample).items() if name != "tokens"}

    def finish(result: Result) -> dict[str, Any]:
        assert options.output_dir
        is_last_best = result.summary.get("best_step") == result.summary["step"]
        if is_last_best and FAULT not in result.summary:
            return {}
        best = Run(options.output_dir).load_healthy(best=True)["params"]
        return validate(tree.to(best, device))

    init, step = make_step(
        loss_fn,
        optimizer(options, network.is_hidden),
        gradient=accumulate(options.accum),
        precision=options.precision,
    )
    assert options.batch_size
    parts = dataclasses.replace(options, batch_size=None).batch_for(1, 1)  # The smallest batch.
    built = job(
        "agent",
        options,
        init,
        step,
        network.initial_params(options.seed),
        training_batches(train, options.batch_size, options.seed, network.max_packed, parts),
        {"base": base.described, **described},
        evaluate=validate,
        finish=finish,
        predict=network.losses,
    )
    return dataclasses.replace(built, cache_key=None)  # No key vouches for transformers' code.


def text_split(options: TextOptions, base: Base, stored: Config | None = None) -> TextTask:
    """The plain text of a run. Its examples may have any length, so no window has to fit."""
    task = TextTask(options, 1, base.tokenizer, stored)
    del task.described["saved_tokenizer"]  # The pretrained model has it.
    return task


def _read(
    options: AgentOptions, base: Base, split: ChatSplit | None
) -> tuple[Examples, Examples, Config]:
    """The examples to train and to validate on, and their entries for the config."""
    template, context = base.template, options.context
    if split is None:
        say(task := text_split(options, base))
        train, val = (text_examples(x, template, context) for x in (task.train, task.val))
        return train, val, task.described
    say(split)
    if not template.is_own:
        say(f"{options.pretrained} has no chat template, so it learns a plain one.")
    train, val = (chat_examples(x, template, context) for x in (split.train, split.val))
    return train, val, split.described


def _with_length(options: AgentOptions, train: Examples, model_size: int) -> AgentOptions:
    """The options with a batch size and a number of steps that suit the data and the device."""
    length = float(train.lengths.mean())
    batch_size = options.batch_for(min(BATCH_SIZE, round(BATCH_TOKENS / length)), len(train))
    require_batch(batch_size, len(train))
    steps = EPOCHS * len(train) / batch_size
    if find_device(options.device).type == "cpu":
        flops_per_token = (4 if options.lora_rank else 6) * model_size
        steps = min(steps, CPU_FLOPS / (flops_per_token * length * batch_size))
    num_steps = options.num_steps or max(MIN_STEPS, math.ceil(steps))
    epochs = num_steps * batch_size / len(train)
    say(f"{num_steps:,} steps of {batch_size} examples make {epochs:.2g} passes over the data.")
    return dataclasses.replace(options, batch_size=batch_size, num_steps=num_steps)


def _sample(examples: Examples, tokens: int) -> list[np.ndarray]:
    """Evenly spaced examples with about this many tokens in all."""
    count = min(len(examples), math.ceil(tokens / examples.lengths.mean()))
    return [examples[i * len(examples) // count] for i in range(count)]
