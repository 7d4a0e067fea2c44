"""The shape of the network that a run's options and data ask for."""

import math
from dataclasses import replace

from fnlab.models.iris import IrisConfig
from fnlab.train.configs import base_config, resumed_config
from fnlab.train.iris.options import IrisOptions
from fnlab.train.iris.task import ImageTask

SPAN_FEATURES, TIME_FREQUENCY, MIN_CONV_WIDTH = 16, 10, 32


def model_config(options: IrisOptions, task: ImageTask) -> IrisConfig:
    """The config of IRIS. A run that starts from stored weights keeps what they depend on."""
    shape, text, learns_words = task.train.x.shape[1:], task.train.text, bool(task.encoders.words)
    patches_per_side = 8 if options.width <= 192 else 16
    conv_width = max(MIN_CONV_WIDTH, options.width // 4)
    config = IrisConfig(
        shape=shape,
        text_length=text.shape[1],
        vocab_size=len(task.encoders.vocabulary) if learns_words else 0,
        text_dim=0 if learns_words else text.shape[2],
        patch_size=options.patch_size or math.ceil(max(shape[1:]) / patches_per_side),
        span_features=SPAN_FEATURES if options.mean_flow else None,
        conv_width=conv_width,
        memory_size=options.caption_memory or None,
        **options.given("width", "depth", "heads", "remat"),
    )
    earlier = resumed_config(options) or base_config(options)
    # Each value of a cell needs a feature. For large cells, that would make convolutions slow.
    cell_values = shape[0] * config.cell_size**2
    convolves = options.convolutions
    if convolves is None:
        convolves = bool(earlier.get("convolutions")) if earlier else cell_values <= conv_width
    frequency = TIME_FREQUENCY if convolves or options.mean_flow else None
    return replace(
        config,
        conv_width=max(conv_width, cell_values) if convolves else None,
        num_iterations=options.num_iterations or (2 if convolves else 4),
        time_frequency=earlier["model"].get("time_frequency") if earlier else frequency,
    )
