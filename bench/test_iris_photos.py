"""IRIS on CIFAR-10's photographs. These download a ResNet-50, which judges the samples."""

import time
from functools import cached_property

import numpy as np
import pytest
import torch

import fnlab
from bench import commands
from bench.baselines import unet
from bench.image_judge import nearest_distances
from bench.photo_judge import PhotoJudge
from fnlab.data import find_splits, load_images

pytestmark = pytest.mark.long

PRESET = ("--config", "iris-photo")
SHORT_PRESET = (*PRESET, "--num_steps", 3200, "--mean_flow", "off")
PLAIN_TRANSFORMER = ("--convolutions", "off")
NUM_SAMPLES, JUDGE_EXAMPLES, BASELINE_SECONDS = 1000, 10_000, 1200


class Photos:
    """The data set, its judge, and the labels that samples are drawn for."""

    def __init__(self, folder):
        self.folder = folder
        self.train, self.test = map(load_images, find_splits(folder))
        rows = np.random.default_rng(0).permutation(len(self.train))[:JUDGE_EXAMPLES]
        self.judge = PhotoJudge(self.train.pixels[rows], self.train.caption_ids[rows])
        self.labels = np.arange(NUM_SAMPLES) % len(self.train.captions)

    @cached_property
    def real(self):
        return self.judge.features(self.test.pixels)

    def score(self, pixels, report, name, targets=("", "")):
        accuracy, distance = self.judge.score(pixels, self.labels, self.real)
        report(f"{name}: share of the prompted class", accuracy, targets[0])
        report(f"{name}: kernel distance", distance, targets[1])
        return accuracy, distance

    def draw(self, run, count=None, **options):
        model = fnlab.load_model(run.folder)
        prompts = [self.train.captions[i] for i in self.labels[:count]]
        return model.pipeline.sample(model.params, prompts, **options)

    def nearest(self, pixels):
        """Each picture's distance from the nearest training image or its mirror image."""
        pixels, training = torch.tensor(pixels), torch.tensor(self.train.pixels)
        return torch.minimum(*(nearest_distances(x, training) for x in (pixels, pixels.flip(-1))))


@pytest.fixture(scope="module")
def photos(real_data):
    return Photos(real_data("cifar10"))


def judge_four_steps(run, full_distance, photos, report):
    photos.score(photos.draw(run, steps=4, sampler="euler"), report, "4 Euler steps")
    _, distance = photos.score(photos.draw(run, steps=4), report, "4 mean steps")
    report("distance over the full sampler's", distance / full_distance, "<= 1.15")
    model, seconds = fnlab.load_model(run.folder), {None: 0.0, 4: 0.0}
    for steps in [*seconds] * 5:  # In rotation, and on so few pictures that none is compiled.
        start = time.perf_counter()
        model.sample("horse", 32, steps=steps)
        seconds[steps] += time.perf_counter() - start
    report("speed over the full sampler's", seconds[None] / seconds[4], ">= 5")


def test_the_photo_preset(first_run, report, photos, tmp_path):
    run, _ = first_run("iris", "--data", photos.folder, *PRESET, target="<= 900")
    report("the judge's test accuracy", photos.judge.accuracy(photos.real, photos.test.caption_ids))
    pixels = photos.draw(run)
    _, distance = photos.score(pixels, report, "iris-photo", (">= 0.63", "<= 0.03"))
    judge_four_steps(run, distance, photos, report)
    plain, _ = commands.train(
        "iris", tmp_path / "plain", "--data", photos.folder, *PLAIN_TRANSFORMER
    )
    _, plain_distance = photos.score(photos.draw(plain), report, "a plain transformer")
    report("distance over the plain transformer's", distance / plain_distance, "<= 0.333")
    # Samples are copies if they lie closer to the training set than unseen real images do.
    drawn, unseen = photos.nearest(pixels), photos.nearest(photos.test.pixels)
    report("median distance to training, samples", drawn.median().item())
    report("median distance to training, test images", unseen.median().item())
    copies = (drawn < unseen.quantile(0.01) / 2).sum().item()
    report("samples within half of the test images' first percentile", copies, "<= 0")


def test_a_quarter_of_the_time_of_a_unet(first_run, report, photos, tmp_path):
    run, seconds = first_run("iris", "--data", photos.folder, *SHORT_PRESET)
    precision, folder = commands.precision_of(run.config()), tmp_path / "unet"
    theirs, their_seconds = commands.baseline(
        unet.train, photos.folder, BASELINE_SECONDS, precision, folder
    )
    report("the UNet's parameters", theirs["num_params"])
    report("the UNet's steps", theirs["steps"])
    report("whole process over the UNet's", seconds / their_seconds, "<= 0.25")
    accuracy, distance = photos.score(unet.sample(folder, photos.labels), report, "UNet")
    photos.score(photos.draw(run), report, "IRIS", (f">= {accuracy:.3f}", f"<= {distance:.4f}"))
