"""Each system's network in an ordinary loop, with autocast and fused AdamW."""

from functools import partial

import torch
import torch.nn.functional as F

import fnlab
from bench.commands import precision_of
from bench.plain import training_step
from bench.system_steps import job_of
from fnlab import models
from fnlab.train import saved_tokenizer
from fnlab.train.configs import stored_options
from fnlab.train.nova.options import NovaOptions
from fnlab.train.nova.sudoku import SudokuReasoner
from fnlab.train.nova.text import text_reasoner


def language(model, rows):
    return model.loss(rows)[0]


def flow(model, batch):
    x = batch["x"]
    t, target = torch.randn_like(x[:, 0, 0, 0]).sigmoid(), torch.randn_like(x) - x
    velocity = model(x + t[:, None, None, None] * target, t, batch["condition"])
    return (velocity - target).square().mean()


def likelihood(model, batch):
    return -model(batch["past"], batch["future"]).log_prob(batch["target"].nan_to_num()).mean()


def segments(config):
    """As many as one of fnlab's steps runs."""
    count = config["max_segments"] if config["update"] == "accumulate" else 1

    def loss(model, batch):
        carry, total, targets = (
            model.start(batch),
            0,
            batch["targets"] - int(config["task"] != "text"),
        )
        for _ in range(count):
            logits, carry, _ = model(fnlab.tree.map(torch.detach, carry), batch)
            total = total + F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        return total

    return loss


def network(config):
    """The model of a job's config, and `loss(model, batch)`."""
    match config["system"], config.get("model"):
        case "agent", shape:
            return models.Agent(models.AgentConfig(**shape)), language
        case "ternary", shape:
            return models.Arb(models.ArbConfig(**shape)), language
        case "iris", shape:
            return models.Iris(models.IrisConfig(**shape)), flow
        case "forecast", shape:
            return models.Mrpt(models.MrptConfig(**shape)), likelihood
    options = stored_options(NovaOptions, config)
    if options.task == "sudoku":
        return SudokuReasoner(options).model, segments(config)
    return text_reasoner(options, saved_tokenizer(config)).model, segments(config)


def plain_step(job, precision=None, compile=False):
    """A function that takes a step on a batch that is ready, by default in the job's precision."""
    (model, loss), batch = network(job.config), fnlab.tree.to(job.data(0), job.device)
    precision = precision or precision_of(job.config)
    step = training_step(model.to(job.device).train(), loss, precision, compile=compile)
    return partial(step, batch)


def fill_torch_compile_cache(words):
    plain_step(job_of(words), compile=True)()
