"""IRIS's job."""

import math
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch

from fnlab import optim
from fnlab.core.devices import find_device
from fnlab.core.tree import Tree
from fnlab.data.batching import shuffled_groups
from fnlab.loop.console import say
from fnlab.loop.jobs import Job, Result
from fnlab.methods.flow import flow_matching_loss
from fnlab.methods.mean_flow import mean_flow_loss
from fnlab.models.iris import IrisConfig
from fnlab.step.gradients import accumulate
from fnlab.step.make_step import make_step
from fnlab.train.configs import base_config, resumed_config
from fnlab.train.iris.options import GUIDANCE, IrisOptions
from fnlab.train.iris.pipeline import MEAN_FLOW_STEPS, IrisPipeline
from fnlab.train.iris.previews import Previews
from fnlab.train.iris.task import ImageTask
from fnlab.train.jobs import job
from fnlab.train.optimizers import optimizer

QUICK_VALIDATION_EXAMPLES = 512
SPAN_FEATURES, TIME_FREQUENCY = 16, 10


def iris_job(options: IrisOptions) -> Job:
    """Read the images, and build IRIS and its job."""
    task = ImageTask(options, find_device(options.device))
    say(task)
    if options.flip and task.train.x.dtype != np.uint8:
        raise ValueError("--flip needs pixels, since mirrored latents are not a mirrored image's")
    encoders, batch_size = task.encoders, options.batch_for(32, len(task.train))
    options = replace(
        options, batch_size=batch_size, vae=encoders.vae, text_encoder=encoders.text_encoder
    )
    config = _model_config(options, task)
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
    previews = Previews(options, pipeline, task.train)

    def batch_at(step: int) -> Tree:
        batch = task.train.batch(order(step))
        if options.flip:
            generator = np.random.default_rng((options.seed, step))
            mirrored = torch.from_numpy(generator.random((len(batch["x"]), 1, 1, 1)) < 0.5)
            batch["x"] = torch.where(mirrored, batch["x"].flip(-1), batch["x"])
        return batch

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
        pipeline.initial_params,
        batch_at,
        {"model": asdict(config)} | task.described,
        evaluate=validate,
        finish=finish,
        predict=lambda params, batch: list(pipeline.latents(params, batch["condition"])),
    )
    return replace(described, estimate_validation=previews.estimate_seconds)


def _model_config(options: IrisOptions, task: ImageTask) -> IrisConfig:
    shape, text, learns_words = task.train.x.shape[1:], task.train.text, bool(task.encoders.words)
    patches_per_side = 8 if options.width <= 192 else 16
    time_frequency = TIME_FREQUENCY if options.convolutions or options.mean_flow else None
    if earlier := resumed_config(options) or base_config(options):
        time_frequency = earlier["model"].get("time_frequency")
    config = IrisConfig(
        shape=shape,
        text_length=text.shape[1],
        vocab_size=len(task.encoders.vocabulary) if learns_words else 0,
        text_dim=0 if learns_words else text.shape[2],
        patch_size=options.patch_size or math.ceil(max(shape[1:]) / patches_per_side),
        span_features=SPAN_FEATURES if options.mean_flow else None,
        time_frequency=time_frequency,
        **options.given("width", "depth", "heads", "num_iterations", "remat"),
    )
    if not options.convolutions:
        return config
    # There is room for each value of a cell twice, and CPU kernels work on 8 features at a time.
    cell_values = shape[0] * replace(config, conv_width=1).cell_size ** 2
    features = max(2 * cell_values, min(32, options.width), options.width // 4)
    return replace(config, conv_width=8 * math.ceil(features / 8))
