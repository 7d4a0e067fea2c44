"""IRIS's job."""

from dataclasses import asdict, replace
from functools import partial

import torch

from fnlab import optim
from fnlab.core.devices import find_device
from fnlab.core.tree import Tree
from fnlab.data.batching import shuffled_groups
from fnlab.loop.console import say
from fnlab.loop.jobs import Job, Result
from fnlab.methods.flow import flow_matching_loss
from fnlab.methods.mean_flow import mean_flow_loss
from fnlab.step.gradients import accumulate
from fnlab.step.make_step import make_step
from fnlab.train.iris.augmentation import Augmentation
from fnlab.train.iris.network import model_config
from fnlab.train.iris.options import GUIDANCE, IrisOptions
from fnlab.train.iris.pipeline import MEAN_FLOW_STEPS, IrisPipeline
from fnlab.train.iris.previews import Previews
from fnlab.train.iris.task import ImageTask
from fnlab.train.jobs import job
from fnlab.train.optimizers import optimizer

QUICK_VALIDATION_EXAMPLES = 512


def iris_job(options: IrisOptions) -> Job:
    """Read the images, and build IRIS and its job."""
    task = ImageTask(options, find_device(options.device))
    say(task)
    encoders, config = task.encoders, model_config(options, task)
    batch_size = options.batch_for(24 if options.config == "iris-photo" else 32, len(task.train))
    options = replace(
        options,
        batch_size=batch_size,
        vae=encoders.vae,
        text_encoder=encoders.text_encoder,
        num_iterations=config.num_iterations,
        # Off is recorded as unset, so a resume takes the two for the same.
        convolutions=bool(config.conv_width) or None,
        flip=options.flip or None,
    )
    pipeline = IrisPipeline(config, encoders, shift=options.time_shift, **options.given(*GUIDANCE))
    pipeline.require_fit(task.val, "the validation data")

    make_loss = (
        partial(mean_flow_loss, steps=MEAN_FLOW_STEPS) if options.mean_flow else flow_matching_loss
    )
    loss_fn = make_loss(
        pipeline.apply,
        times=options.times,
        shift=options.time_shift,
        condition_dropout=options.caption_dropout,
    )
    rule = optim.chain(
        optimizer(options, pipeline.model.is_hidden), optim.track_ema(options.ema_decay)
    )
    init, step = make_step(
        loss_fn, rule, gradient=accumulate(options.accum), precision=options.precision
    )
    order = shuffled_groups(task.train.groups(), batch_size, options.seed)
    augment, previews = Augmentation(options, task.train), Previews(options, pipeline, task.train)
    params = pipeline.initial_params
    if config.memory_size and config.text_dim:  # Stored weights replace this, as they do the rest.
        params = params | {"memory.centre": torch.tensor(task.train.mean_embeddings().mean(0))}

    def validate(params: Tree, opt_state: Tree) -> dict[str, float]:
        weights = optim.ema_params(opt_state)
        previews.write(weights, int(opt_state["step"]))
        return pipeline.score(weights, task.val, QUICK_VALIDATION_EXAMPLES)

    def finish(result: Result) -> dict[str, float]:
        weights = optim.ema_params(result.opt_state)
        accuracies = pipeline.score_shapes(weights) if options.data is None else {}
        return pipeline.score(weights, task.val) | accuracies

    described = job(
        "iris",
        options,
        init,
        step,
        params,
        lambda step: augment(task.train.batch(order(step)), step),
        {"model": asdict(config)} | task.described,
        evaluate=validate,
        finish=finish,
        predict=lambda params, batch: list(pipeline.latents(params, batch["condition"])),
    )
    return replace(described, estimate_validation=previews.estimate_seconds)
