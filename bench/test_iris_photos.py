"""IRIS on CIFAR-10's photographs, and on large emoji through pretrained encoders.

These download a ResNet-50, Stable Diffusion's autoencoder and MiniLM.
"""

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
from fnlab.train.iris.previews import draw_grid

pytestmark = pytest.mark.long

# The options that are measured on photographs. Their lengths are meant to fit in 15 minutes.
RECIPE = ("--num_steps", 10_000)
FEW_STEPS_RECIPE = ("--num_steps", 7000, "--mean_flow")
NUM_SAMPLES, JUDGE_EXAMPLES, BASELINE_SECONDS = 2000, 10_000, 1200
# Each prompt with the emoji that it describes in other words.
PARAPHRASES = {
    "a smiling yellow head": "grinning face",
    "someone weeping": "crying face",
    "a crimson symbol of love": "red heart",
    "a kitten": "cat face",
    "a lady who is jogging": "woman running",
    "a timepiece": "three o\N{RIGHT SINGLE QUOTATION MARK}clock",
    "the French banner": "flag: France",
    "a small car": "automobile",
}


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


def test_quality_in_fifteen_minutes(first_run, report, photos, tmp_path):
    run, _ = first_run("iris", "--data", photos.folder, *RECIPE, target="<= 900")
    report("the judge's test accuracy", photos.judge.accuracy(photos.real, photos.test.caption_ids))
    default, _ = commands.train("iris", tmp_path / "default", "--data", photos.folder)
    _, default_distance = photos.score(photos.draw(default), report, "default options")
    pixels = photos.draw(run)
    _, distance = photos.score(pixels, report, "the recipe", (">= 0.63", "<= 0.03"))
    report("its distance over that of default options", distance / default_distance)
    # Samples are copies if they lie closer to the training set than unseen real images do.
    drawn, unseen = photos.nearest(pixels), photos.nearest(photos.test.pixels)
    report("median distance to training, samples", drawn.median().item())
    report("median distance to training, test images", unseen.median().item())
    copies = (drawn < unseen.quantile(0.01) / 2).sum().item()
    report("samples within half of the test images' first percentile", copies, "<= 0")


def test_a_quarter_of_the_time_of_a_unet(first_run, report, photos, tmp_path):
    run, seconds = first_run("iris", "--data", photos.folder)
    precision, folder = commands.precision_of(run.config()), tmp_path / "unet"
    theirs, their_seconds = commands.baseline(
        unet.train, photos.folder, BASELINE_SECONDS, precision, folder
    )
    report("the UNet's parameters", theirs["num_params"])
    report("the UNet's steps", theirs["steps"])
    report("whole process over the UNet's", seconds / their_seconds, "<= 0.25")
    accuracy, distance = photos.score(unet.sample(folder, photos.labels), report, "UNet")
    photos.score(photos.draw(run), report, "IRIS", (f">= {accuracy:.3f}", f"<= {distance:.4f}"))


def test_four_steps(first_run, report, photos):
    run, _ = first_run("iris", "--data", photos.folder, *FEW_STEPS_RECIPE, target="<= 900")
    samplers = {
        "full": {"sampler": "midpoint"},
        "4 Euler steps": {"sampler": "euler", "steps": 4},
        "4 mean steps": {"steps": 4},
    }
    distances, seconds = {}, dict.fromkeys(samplers, 0.0)
    for name, options in samplers.items():
        distances[name] = photos.score(photos.draw(run, **options), report, name)[1]
    for name in [*samplers] * 3:  # In rotation, and on so few pictures that none is compiled.
        start = time.perf_counter()
        photos.draw(run, 64, **samplers[name])
        seconds[name] += time.perf_counter() - start
    report(
        "distance over the full sampler's", distances["4 mean steps"] / distances["full"], "<= 1.15"
    )
    report("speed over the full sampler's", seconds["full"] / seconds["4 mean steps"], ">= 5")


def test_emoji_through_pretrained_encoders(first_run, report, real_data, tmp_path):
    """It leaves a grid of what reworded prompts draw, to look at."""
    folder = real_data("emoji")
    encoders = (
        "--vae",
        "stabilityai/sd-vae-ft-mse",
        "--text_encoder",
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    run, _ = first_run("iris", "--data", folder, *encoders)
    model = fnlab.load_model(run.folder)
    for name, value in model.evaluate(judge="facebook/dinov2-small").items():
        report(name, value)
    reworded, own = (
        model.pipeline.sample(model.params, [x for x in prompts for _ in range(2)])
        for prompts in (PARAPHRASES, PARAPHRASES.values())
    )
    distances = torch.cdist(*(torch.tensor(x).flatten(1).float() for x in (reworded, own)))
    matches = distances.argmin(1) // 2 == torch.arange(len(own)) // 2
    report("reworded prompts drawn most like their own caption", matches.float().mean().item())
    draw_grid(np.split(reworded, len(PARAPHRASES)), list(PARAPHRASES)).save(tmp_path / "emoji.png")
    report("the grid", str(tmp_path / "emoji.png"))
