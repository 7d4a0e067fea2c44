"""The baseline for photographs: diffusers' `UNet2DModel` in an ordinary loop, for a fixed time.

It has IRIS's objective, moving average, guidance and sampler, so the network and the loop differ.
"""

import itertools
import time

import numpy as np
import torch
from diffusers import UNet2DModel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from bench.plain import training_step
from fnlab.data import find_splits, load_codec, load_images
from fnlab.methods import flow_sample
from fnlab.methods.flow import shift_times
from fnlab.train.iris.options import GUIDANCE, PHOTO_RECIPE
from fnlab.train.iris.pipeline import SOLVER_STEPS

BATCH, LR, WARMUP, SHIFT, EMA_DECAY = 32, 2e-3, 100, PHOTO_RECIPE["time_shift"], 0.995
NETWORK = {
    "block_out_channels": (32, 64, 64),
    "down_block_types": ("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "attention_head_dim": 32,
    "norm_num_groups": 8,
}


def velocity(model, x, t, labels):
    """Label 0 means no class."""
    return model(x, 1000 * t, class_labels=labels).sample


def batch_loss(model, pixels, labels):
    x = load_codec("pixels").encode(pixels)
    t, target = shift_times(torch.randn(len(x)).sigmoid(), SHIFT), torch.randn_like(x) - x
    labels = (labels + 1) * (torch.rand(len(x)) >= 0.1)
    return (
        (velocity(model, x + t[:, None, None, None] * target, t, labels) - target).square().mean()
    )


def train(data, seconds, precision, out):
    """Train for this long, with a rate that falls with the clock, and save the averaged network."""
    torch.manual_seed(0)
    images = load_images(find_splits(data)[0])
    model = UNet2DModel(**NETWORK, num_class_embeds=len(images.captions) + 1)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY))
    dataset = TensorDataset(torch.tensor(images.pixels), torch.tensor(images.caption_ids))
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(dataset, BATCH, True)))
    end = time.perf_counter() + seconds

    def rate(i):
        left = max(0, end - time.perf_counter()) / seconds
        return LR * min((i + 1) / WARMUP, 1, left / 0.7)

    step = training_step(model, batch_loss, precision, rates=rate, weight_decay=0.01)
    while time.perf_counter() < end:
        step(*next(batches))
        average.update_parameters(model)
    average.module.save_pretrained(out)
    return {"steps": int(average.n_averaged), "num_params": model.num_parameters()}


@torch.no_grad()
def sample(folder, labels):
    """uint8 pictures of these classes."""
    model, generator = UNet2DModel.from_pretrained(folder), torch.Generator().manual_seed(0)
    options = {name: PHOTO_RECIPE[name] for name in GUIDANCE}
    options |= {"steps": SOLVER_STEPS, "sampler": "midpoint", "shift": SHIFT}
    pictures = []
    for part in torch.tensor(labels).split(50):
        noise = torch.randn(len(part), 3, 32, 32, generator=generator)
        x = flow_sample(velocity, model, noise, part + 1, **options)
        pictures.append(load_codec("pixels").decode(x).numpy())
    return np.concatenate(pictures)
