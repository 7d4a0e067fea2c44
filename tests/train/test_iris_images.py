"""Shapes, edits, previews and distances, on one run that has learned wide red and tall blue."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import fnlab
from fnlab.loop.tracker import Tracker
from fnlab.train.iris.options import IrisOptions
from fnlab.train.iris.previews import CAPTION_HEIGHT, GAP
from fnlab.train.iris.scores import judge_features
from fnlab.train.iris.training import iris_job
from tests.data.images.test_image_codecs import save_vae

SMALL = {"width": 16, "heads": 1, "num_iterations": 1, "patch_size": 4, "batch_size": 8}
KINDS = {"red": ((230, 20, 20), (16, 8)), "blue": ((20, 20, 230), (8, 12))}
PAIRS = [
    (Image.new("RGB", size, tuple(c + i for c in colour)), name)
    for name, (colour, size) in KINDS.items()
    for i in range(12 if name == "red" else 8)
]
GREEN = Image.new("RGB", (16, 24), (0, 200, 0))
TOP = np.repeat(np.arange(24)[:, None] < 8, 16, 1)


@pytest.fixture(scope="module", autouse=True)
def eager():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FNLAB_JIT", "off")
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, previews = tmp_path_factory.mktemp("run"), {"preview_prompts": "blue"}
    return fnlab.train_model(
        "iris", PAIRS, output_dir=folder, num_steps=80, lr=0.03, ema_decay=0.8, **SMALL | previews
    )


def colours(pictures):
    return [np.asarray(picture).mean((0, 1)).argmax() for picture in pictures]


def test_samples_have_the_shapes_of_the_data(model):
    assert model.sample("red", 1)[0].size == (16, 8)
    tall = model.sample("blue", 2, size=(8, 12))
    assert tall[0].size == (8, 12) and colours(tall) == [2, 2]


def test_a_file_of_prompts_gives_what_a_list_does(model, command, tmp_path):
    (tmp_path / "p.txt").write_text("\ufeffred\r\n\r\n red blue \n")
    printed = command("iris", "sample", model.path, "--prompts", "p.txt", "--num", 2, "--out", "o")
    assert "sample_0002.png  red blue" in printed
    files = [Image.open(path) for path in sorted(tmp_path.glob("o/*"))]
    assert [x.text["Description"] for x in files] == ["red", "red", "red blue", "red blue"]
    np.testing.assert_array_equal(files, model.sample(prompts=["red", "red blue"], num=2))


def test_a_negative_prompt_steers_away(model):
    drawn = [model.sample(num=8, negative_prompt=x, guide_below=1) for x in ("red", "", "blue")]
    not_red, anything, not_blue = (np.mean(x, (0, 1, 2)) @ (1, 0, -1) for x in drawn)
    assert not_red < anything < not_blue


def test_strength_and_mask_decide_what_is_kept(model, command):
    GREEN.save("green.png")
    Image.fromarray(TOP).save("top.png")
    green = np.asarray(GREEN.resize((8, 12)), float)
    edits = [model.sample("blue", 1, image=GREEN, strength=x)[0] for x in (0, 0.1, 0.9)]
    none, little, much = (np.abs(np.asarray(x) - green).mean() for x in edits)
    assert 0 == none < little < much
    edit = "--prompt", "blue", "--image", "green.png", "--mask", "top.png"
    command("iris", "sample", model.path, *edit, "--num", 1, "--out", "o")
    drawn = np.asarray(Image.open("o/sample_0000.png"))
    assert (drawn[4:] == green[4:]).all() and colours([drawn[:4]]) == [2]
    np.testing.assert_array_equal(drawn, model.sample("blue", 1, image=GREEN, mask=TOP)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "red", "prompts": ["red"]}, "not both"),
        ({"prompts": []}, "one or more strings"),
        ({"prompts": "absent.txt"}, "cannot read absent.txt"),
        ({"negative_prompt": "red", "guidance": 1}, "no step is guided"),
        ({"negative_prompt": "green"}, "no word of 'green'"),
        ({"size": "9x9"}, "16x8, 8x12: got 9x9"),
        ({"mask": TOP}, "needs an image"),
        ({"image": "absent.png"}, "cannot read the image absent.png"),
        ({"image": GREEN, "strength": 1.5}, "strength must be from 0 to 1"),
        ({"image": GREEN, "mask": TOP.T}, "the same proportions"),
        ({"image": GREEN, "mask": TOP & False}, "marks none"),
    ],
)
def test_bad_requests_name_their_cause(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.sample(**options)


def test_the_grid_holds_the_samples_pixel_for_pixel(model):
    grid = np.asarray(Image.open(model.path / "samples_000080.png"))[GAP + CAPTION_HEIGHT :, GAP:]
    for i, picture in enumerate(model.sample("blue", 4, steps=6)):
        np.testing.assert_array_equal(grid[:8, 17 * i : 17 * i + 16], picture)


def test_training_lowers_the_distance_and_a_judge_reads_the_classes(model, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 16}).save_pretrained(tmp_path)
    trained, untrained = model.evaluate(PAIRS, judge=tmp_path), fnlab.load_model(model.path)
    untrained.params = untrained.pipeline.initial_params
    before = untrained.evaluate(PAIRS, judge=tmp_path)
    assert all(trained[x] < before[x] / 2 for x in ("sliced_wasserstein", "kernel_distance"))
    assert (trained["samples"], trained["prompt_accuracy"], trained["real_accuracy"]) == (20, 1, 1)
    assert model.evaluate(num=0).keys() == {"val_loss", "examples"}


def test_the_judge_does_not_score_real_pictures_on_what_it_has_memorised():
    scores = judge_features(*torch.randn(2, 100, 300), np.arange(100) % 2)
    assert scores["real_accuracy"] < 0.7


def test_buckets_of_latents_resume_exactly_and_inpainting_keeps_the_pixels(tmp_path):
    save_vae(tmp_path / "vae")
    options = SMALL | {"vae": tmp_path / "vae", "image_size": 8, "num_steps": 4, "save_every": 2}
    whole = fnlab.train_model("iris", PAIRS, output_dir=tmp_path / "a", **options)
    resumed = fnlab.train_model(
        "iris", output_dir=tmp_path / "b", resume=fnlab.Run(whole.path).path(2)
    )
    torch.testing.assert_close(resumed.params, whole.params, atol=0, rtol=0)
    drawn = np.asarray(whole.sample("blue", 1, image=GREEN, mask=TOP, steps=1)[0])
    assert (drawn[4:] == (0, 200, 0)).all() and (drawn[:4] != (0, 200, 0)).any()


def test_a_run_from_before_buckets_resumes_on_its_squares_and_its_split(
    tmp_path, tmp_path_factory, monkeypatch
):
    pairs = [(image, f"{name} {i}") for i, (image, name) in enumerate(PAIRS)]
    with monkeypatch.context() as patch:
        patch.setattr("fnlab.train.iris.task.SPLIT_VERSION", 1)
        options = SMALL | {"max_aspect": 1, "num_steps": 1, "preview_count": 0}
        old = fnlab.train_model("iris", pairs, output_dir=tmp_path, **options)
    assert not list(tmp_path.glob("samples_*"))
    for name in ("max_aspect", "preview_prompts", "preview_count"):
        del old.config[name]
    del old.config["encoders"]["buckets"]
    (tmp_path / "config.json").write_text(json.dumps(old.config))
    new = fnlab.train_model("iris", output_dir=tmp_path, resume=True, num_steps=2)
    assert new.evaluate(num=0)["examples"] == 1 and new.sample(num=1, steps=1)[0].size == (8, 8)
    options = {"init_from": tmp_path, "num_steps": 1, "preview_count": 0}
    further = fnlab.train_model(
        "iris", pairs, output_dir=tmp_path_factory.mktemp("more"), **options
    )
    assert further.evaluate(num=0)["examples"] == 1  # The weights have trained on all the others.


def test_the_estimate_of_time_counts_every_validation_that_is_left():
    init, step = fnlab.make_step(lambda w, x, key: (w * x, {}), fnlab.optim.sgd(0.1))
    options = {"num_steps": 250, "eval_every": 100, "estimate_validation": lambda: 7.0}
    tracker = Tracker(fnlab.Job(init, step, torch.ones(()), lambda i: torch.ones(()), **options))
    assert tracker.validation_seconds_left() == 21
    tracker.step = 100
    assert tracker.validation_seconds_left() == 14


def test_a_trained_run_goes_on_to_learn_few_steps(model, command):
    with pytest.raises(ValueError, match="trained with --mean_flow"):
        model.sample(sampler="mean")
    data = "--data", model.config["data"], "--num_steps", 3, "--precision", "bf16"
    command("iris", "--init_from", model.path, *data, "--mean_flow", "--output_dir", "few")
    few = fnlab.load_model("few")
    assert few.params["span.weight"].any()
    with pytest.raises(ValueError, match="4 steps or more"):
        few.sample(steps=1)
    np.testing.assert_array_equal(few.sample("red", steps=4), few.sample("red", sampler="mean"))
    np.testing.assert_array_equal(few.sample("red"), few.sample("red", sampler="midpoint"))
    assert colours(few.sample("red", 2, steps=4) + few.sample("red", 2)) == [0] * 4


def test_a_run_from_before_convolutions_stays_plain_however_it_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = SMALL | {"data": PAIRS, "num_steps": 1, "preview_count": 0}
    fnlab.train_model("iris", output_dir="all", convolutions=False, sweep={"seed": [0]}, **options)
    old = fnlab.load_model("all/seed=0")
    expected = dict(old.config["model"])
    del old.config["convolutions"], old.config["flip"], old.config["model"]["conv_width"]
    (old.path / "config.json").write_text(json.dumps(old.config))
    sweep = fnlab.Run("all").config()
    del sweep["options"]["convolutions"]
    (tmp_path / "all/config.json").write_text(json.dumps(sweep))

    fnlab.train_model("iris", output_dir="all", resume=True, sweep={"seed": [0, 1]})
    assert fnlab.Run("all/seed=1").config()["model"] == expected
    off = {"convolutions": False, "flip": False}
    resumed = fnlab.train_model("iris", output_dir=old.path, resume=True, num_steps=2, **off)
    assert resumed.config["model"] == expected
    few = fnlab.train_model("iris", init_from=old.path, mean_flow=True, **options)
    assert few.config["model"] == expected | {"span_features": 16}


@pytest.mark.parametrize(("side", "conv_width"), [(24, 32), (32, 32), (56, None), (120, None)])
def test_large_patches_get_no_convolutions_by_default(tmp_path, side, conv_width):
    for i in range(4):
        Image.new("RGB", (side, side), (60 * i, 0, 0)).save(tmp_path / f"{i}.png")
    job = iris_job(IrisOptions(data=str(tmp_path), image_size=side, num_workers=0))
    assert job.config["model"]["conv_width"] == conv_width and job.num_params < 600_000


def test_the_photo_preset_samples_with_its_own_guidance(tmp_path):
    options = SMALL | {"config": "iris-photo", "num_steps": 2, "batch_size": None}
    photo = fnlab.train_model("iris", PAIRS, output_dir=tmp_path, **options)
    photo.params = fnlab.tree.map(lambda p: p + 0.1 * torch.randn_like(p), photo.params)
    own = {name: photo.config[name] for name in ("guidance", "guide_below")}
    drawn = np.array(photo.sample("red", steps=4))
    np.testing.assert_array_equal(drawn, photo.sample("red", sampler="mean", **own))
    assert (drawn != np.array(photo.sample("red", steps=4, guide_below=0.6))).any()


def test_flips_mirror_half_of_the_images_and_depend_on_the_step_alone(tmp_path):
    ramp = np.broadcast_to(np.arange(8, dtype=np.uint8)[:, None], (8, 8, 3))
    for i in range(12):
        Image.fromarray(ramp * 9 + i * 9).save(tmp_path / f"{i}.png")
    options = IrisOptions(data=str(tmp_path), flip=True, **SMALL)
    plain, flipped = iris_job(replace(options, flip=None)).data, iris_job(options).data
    before, after = (torch.cat([data(i)["x"] for i in range(25)]) for data in (plain, flipped))
    mirrored = (after != before).flatten(1).any(1)
    assert 70 < mirrored.sum() < 130
    assert torch.equal(after[mirrored], before[mirrored].flip(-1))
    assert torch.equal(flipped(0)["x"], after[:8])
    with pytest.raises(ValueError, match="--flip needs pixels"):
        iris_job(replace(options, data="synthetic", num_samples=64))
