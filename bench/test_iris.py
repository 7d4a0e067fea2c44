"""IRIS against the same network in an ordinary loop, with the reference recipe."""

import math
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fnlab
from bench import image_judge as judge
from bench.memory import peak_mib
from experiments import iris
from fnlab import optim, random
from fnlab.data import Encoders, load_captioned, load_images
from fnlab.models import Iris, IrisConfig, IrisPipeline

STEPS, BATCH = 5000, 32
FASHION = IrisConfig(shape=(1, 28, 28), text_length=3, vocab_size=14)


def ordinary_step(model, compiled=False):
    optimizer = torch.optim.AdamW(
        model.parameters(), 2e-4, weight_decay=0.01, fused=compiled or None
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda i: (i + 1) / 500 if i < 500 else (1 + math.cos(math.pi * (i - 500) / 4500)) / 2,
    )

    def loss_fn(x, text):
        t, target = torch.randn(len(x)).sigmoid(), torch.randn_like(x) - x
        text = text * (torch.rand(len(x), 1) >= 0.1)
        velocity = model(x + t[:, None, None, None] * target, t, {"text": text, "mask": text > 0})
        return (velocity - target).square().mean()

    loss_fn = torch.compile(loss_fn) if compiled else loss_fn

    def step(x, text):
        optimizer.zero_grad()
        loss_fn(x, text).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    return step


def fnlab_step(model, wrap=lambda step: fnlab.jit(step, donate=(0, 1))):
    params, apply = fnlab.functional(model)
    rule = optim.adamw(optim.warmup_cosine(2e-4, 500, STEPS))
    init, step = fnlab.make_step(
        fnlab.methods.flow_matching_loss(apply), optim.chain(optim.clip_by_global_norm(1.0), rule)
    )
    state, fast = [params, init(params, random.key(0))], wrap(step)

    def advance(x, text):
        state[:] = fast(*state, {"x": x, "condition": {"text": text, "mask": text > 0}})[:2]

    return advance


def inputs(config, count):
    return torch.randn(count, *config.shape), torch.randint(14, (count, config.text_length))


@pytest.mark.long
def test_iris_step(race, report):
    batch = inputs(FASHION, BATCH)
    steps = {
        "fnlab": fnlab_step(Iris(FASHION)),
        "eager": ordinary_step(Iris(FASHION)),
        "torch.compile": ordinary_step(Iris(FASHION), compiled=True),
    }
    seconds = race({name: lambda step=step: step(*batch) for name, step in steps.items()})
    report("speed over eager", seconds["eager"] / seconds["fnlab"], ">= 1.5")
    report("speed over torch.compile", seconds["torch.compile"] / seconds["fnlab"], ">= 1")


def deep_steps(kind, remat):
    config = IrisConfig(**vars(FASHION) | {"num_iterations": 12, "remat": remat})
    makers = {
        "autograd": ordinary_step,
        "jit": fnlab_step,
        "eager": lambda m: fnlab_step(m, lambda f: f),
    }
    step = makers[kind](Iris(config))
    for _ in range(2):
        step(*inputs(config, 256))


@pytest.mark.long
def test_iris_memory(once, report):
    autograd = once(peak_mib, deep_steps, "autograd", False)
    report("autograd, MiB", autograd)
    for kind in ("eager", "jit"):
        report(f"{kind} over autograd", peak_mib(deep_steps, kind, False) / autograd, "<= 1.1")
        report(f"{kind} with remat", peak_mib(deep_steps, kind, True) / autograd, "< 0.5")


def train_default(data, folder):
    iris.main(["--data", str(data), "--output_dir", str(folder)])
    return fnlab.Run(folder)


def judge_run(run, folder, report):
    sets = [load_images(folder / split) for split in ("train", "test")]
    (x, y), (test_x, test_y) = ((torch.tensor(s.pixels), torch.tensor(s.caption_ids)) for s in sets)
    classifier = judge.train_classifier(x, y)
    report("the classifier's test accuracy", judge.accuracy(classifier, test_x, test_y), ">= 0.88")
    prompted, weights = torch.arange(1000) % 10, optim.ema_params(run.load()["opt_state"])
    prompts = [sets[0].captions[i] for i in prompted]
    samples = torch.tensor(IrisPipeline.from_config(run.config()).sample(weights, prompts))
    report(
        "samples of the prompted class", judge.accuracy(classifier, samples, prompted), ">= 0.92"
    )
    report("spread, worst class", min(judge.spread_ratios(samples, prompted, x, y)), ">= 0.7")
    real = test_x[np.random.default_rng(0).permutation(len(test_x))[:1000]]
    for name, pixels in {"samples": samples, "test images": real}.items():
        nearest = judge.nearest_distances(pixels, x)
        report(f"{name}: least distance to training", nearest.min().item())
        report(f"{name}: median distance to training", nearest.median().item())
        report(f"{name}: Frechet distance", judge.frechet_distance(classifier, pixels, x))


@pytest.mark.long
def test_iris_on_fashion_mnist(once, report, real_data, tmp_path):
    folder = real_data("fashion")
    run = once(train_default, folder / "train", tmp_path)
    report("training, s", run.summary()["train_seconds"], "<= 180")
    judge_run(run, folder, report)

    examples, val, _ = load_captioned(str(folder / "train"), None, Encoders())
    pipeline, everything = IrisPipeline.from_config(run.config()), np.arange(len(examples))
    whole = examples.batch(everything)
    loader = DataLoader(TensorDataset(whole["x"], whole["condition"]["text"]), BATCH, shuffle=True)
    step, start = ordinary_step(pipeline.model), time.perf_counter()
    for _, batch in zip(range(STEPS), (b for _ in range(STEPS) for b in loader), strict=False):
        step(*batch)
    seconds, params = time.perf_counter() - start, fnlab.functional(pipeline.model)[0]
    loss = fnlab.train.average(pipeline.losses(params, val, iris.CHECKED_EXAMPLES))["val_loss"]
    reached = next(row for row in run.metrics() if row.get("val_loss", math.inf) <= loss)
    report("baseline, s", seconds)
    report("baseline's final val_loss", loss)
    report("fnlab's final val_loss", run.metrics()[-1]["val_loss"])
    report("share of its time to reach it", reached["seconds"] / seconds, "<= 0.25")
