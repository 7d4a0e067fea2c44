"""IRIS against the same network in an ordinary loop, with the reference recipe."""

import math
from functools import cache

import numpy as np
import pytest
import torch

import fnlab
from bench import commands, image_judge as judge
from bench.baselines import iris as baseline
from bench.memory import peak_mib
from fnlab import optim, random
from fnlab.data import load_images
from fnlab.models import Iris, IrisConfig
from fnlab.train.iris.pipeline import IrisPipeline

DEEP = {"shape": (1, 28, 28), "text_length": 3, "vocab_size": 14, "num_iterations": 12}
DEEP_BATCH = 256


def fnlab_step(model, compile):
    params, apply = fnlab.functional(model)
    init, step = fnlab.make_step(
        fnlab.methods.flow_matching_loss(apply),
        optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(baseline.LR)),
        precision="fp32",
    )
    state = [params, init(params, random.key(0))]
    step = fnlab.jit(step, donate=(0, 1)) if compile else step

    def advance(x, text):
        state[:] = step(*state, {"x": x, "condition": {"text": text, "mask": text > 0}})[:2]

    return advance


def deep_steps(kind, remat):
    config = IrisConfig(**DEEP, remat=remat)
    model = Iris(config)
    step = (
        baseline.step_of(model, "fp32") if kind == "autograd" else fnlab_step(model, kind == "jit")
    )
    for _ in range(2):
        text = torch.randint(config.vocab_size, (DEEP_BATCH, config.text_length))
        step(torch.randn(DEEP_BATCH, *config.shape), text)


@cache
def autograd_mib():
    return peak_mib(deep_steps, "autograd", False)


@pytest.mark.long
@pytest.mark.parametrize("remat", [False, True], ids=["stored", "remat"])
@pytest.mark.parametrize("kind", ["eager", "jit"])
def test_iris_memory(once, report, kind, remat):
    """Both sides compute in float32."""
    report("autograd, MiB", autograd_mib())
    ours = once(lambda: peak_mib(deep_steps, kind, remat, compiles=kind == "jit"))
    report("over autograd", ours / autograd_mib(), "< 0.5" if remat else "<= 1.1")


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
def test_iris_on_fashion_mnist(first_run, report, real_data):
    folder = real_data("fashion")
    run, seconds = first_run("iris", "--data", folder / "train", target="<= 180")
    checks = [row for row in run.metrics() if "val_loss" in row]
    report("val_loss", checks[-1]["val_loss"])
    judge_run(run, folder, report)

    precision = commands.precision_of(run.config())
    theirs, their_seconds = commands.baseline(baseline.train, run.folder, precision)
    report("baseline's val_loss", theirs["val_loss"])
    report("baseline's training, s", theirs["train_seconds"])
    report("baseline's whole process, s", their_seconds)
    report("whole process over the baseline's", seconds / their_seconds)
    # The whole process, less the training that came after the first check that was as good.
    passed = (row["seconds"] for row in checks if row["val_loss"] <= theirs["val_loss"])
    to_pass = seconds - run.summary()["train_seconds"] + next(passed, math.inf)
    report("whole process up to the baseline's val_loss, s", to_pass)
    report("that over the baseline's whole process", to_pass / their_seconds, "<= 0.25")
