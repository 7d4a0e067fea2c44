"""IRIS on emoji of 128 pixels, with prompts that are worded unlike the captions.

This downloads Stable Diffusion's autoencoder and MiniLM.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fnlab
from bench import commands
from fnlab.data.images.codecs import encode_images
from fnlab.train.iris.options import ICON_RECIPE
from fnlab.train.iris.previews import draw_grid

pytestmark = pytest.mark.long

VAE = ("--vae", "stabilityai/sd-vae-ft-mse")
TEXT_ENCODER = ("--text_encoder", "sentence-transformers/all-MiniLM-L6-v2")
SAMPLES_PER_PROMPT, NEIGHBOURS, SHOWN = 4, 20, 12
# Each prompt with the caption that it rewords. A language model wrote them, and the preset was
# tuned on others.
REWORDINGS = {
    "a smiling yellow head": "grinning face",
    "someone weeping": "crying face",
    "a crimson symbol of love": "red heart",
    "a kitten": "cat face",
    "a lady who is jogging": "woman running",
    "a timepiece": "three o\N{RIGHT SINGLE QUOTATION MARK}clock",
    "the French banner": "flag: France",
    "a small car": "automobile",
    "a male painter": "man artist",
    "a fir with ornaments": "Christmas tree",
    "a spaceship taking off": "rocket",
    "a chimpanzee's head": "monkey face",
    "an extraterrestrial": "alien",
    "a slice with pepperoni": "pizza",
    "a winner's cup": "trophy",
    "a desktop PC": "desktop computer",
    "a female instructor": "woman teacher",
    "somebody pondering": "thinking face",
    "a tortoise": "turtle",
    "a yacht": "sailboat",
    "a figure built of snow": "snowman without snow",
    "a precious diamond": "gem stone",
    "the Canadian maple leaf banner": "flag: Canada",
    "a sack of cash": "money bag",
}


def copy_without_skin_tones(source, folder):
    """Half of the emoji differ from another one in their skin tone alone."""
    folder.mkdir()
    for row in map(json.loads, (source / "metadata.jsonl").read_text().splitlines()):
        if "skin tone" not in row["text"]:
            path = Path(shutil.copy(source / row["file_name"], folder))
            path.with_suffix(".txt").write_text(row["text"])


def score(run, folder, report, name):
    """Rank all emoji by their distance from each sample, in the autoencoder's latents."""
    model = fnlab.load_model(run.folder)
    encoders = model.pipeline.encoders
    images = encoders.read(folder)
    latents = torch.tensor(encode_images(images, encoders.codec)).flatten(1)
    captions = [images.captions[i] for i in images.caption_ids]
    meant = torch.tensor([captions.index(caption) for caption in REWORDINGS.values()])
    meant = meant.repeat_interleave(SAMPLES_PER_PROMPT)[:, None]
    pictures = []
    for kind, prompts in {"captions": REWORDINGS.values(), "rewordings": REWORDINGS}.items():
        samples = torch.cat(list(model.draw(prompts=list(prompts), num=SAMPLES_PER_PROMPT)[1]))
        found = torch.cdist(samples.flatten(1), latents).argsort(1) == meant
        for count in (1, NEIGHBOURS):
            share = found[:, :count].any(1).float().mean().item()
            report(f"{name}, {kind}: the emoji meant is in the nearest {count}", share)
        pictures.append(encoders.pictures(samples[::SAMPLES_PER_PROMPT][:SHOWN]))
    report(f"{name}: val_loss", run.summary()["val_loss"])
    labels = [f"{caption} | {prompt}" for prompt, caption in REWORDINGS.items()]
    draw_grid(list(np.stack(pictures, 1)), labels[:SHOWN]).save(run.folder / "reworded.png")
    report(f"{name}: the grid", str(run.folder / "reworded.png"))


def test_emoji_through_pretrained_encoders(first_run, report, real_data, tmp_path):
    folder = tmp_path / "emoji"
    copy_without_skin_tones(real_data("emoji"), folder)
    options = "--data", folder, *VAE, *TEXT_ENCODER
    icons, _ = first_run("iris", "--config", "iris-icons", *options)
    score(icons, folder, report, "iris-icons")
    steps = "--num_steps", ICON_RECIPE["num_steps"]
    tiny, _ = commands.train("iris", tmp_path / "tiny", *steps, *options)
    score(tiny, folder, report, "iris-tiny")
