import shutil

import numpy as np
import pytest
from PIL import Image

import fnlab

SMALL = ("--width", 24, "--heads", 2, "--num_iterations", 2, "--patch-size", 4)
COLOURS = {"red": (230, 20, 20), "blue $x^$ [b]": (20, 20, 230)}


@pytest.fixture
def folder(tmp_path):
    for name, colour in COLOURS.items():
        (tmp_path / "día 1" / name).mkdir(parents=True)
        for i in range(10):
            Image.new("RGB", (8, 8), tuple(c + i for c in colour)).save(
                tmp_path / "día 1" / name / f"{i}.png"
            )
    return tmp_path / "día 1"


def test_it_learns_a_folder_and_a_moved_run_draws_what_is_asked(command, folder, tmp_path):
    command(
        "iris", "--data", folder, "--output_dir", "run", "--num_steps", 150, "--lr", 0.01, *SMALL
    )
    summary = fnlab.Run("run").summary()
    assert command("iris", "evaluate", "run")["val_loss"] == summary["val_loss"]
    assert command("iris", "evaluate", "run", "--data", folder)["examples"] == 20
    assert (tmp_path / "run/samples_000150.png").exists()
    shutil.rmtree(folder)
    shutil.move("run", "moved")
    for prompt in ("Red", "blue $x^$ [b]"):
        command("iris", "sample", "moved", "--prompt", prompt, "--num", 3, "--out", "pictures")
    means = [np.asarray(Image.open(p)).mean((0, 1)) for p in sorted(tmp_path.glob("pictures/*"))]
    assert [mean.argmax() for mean in means] == [0, 0, 0, 2, 2, 2]
    with pytest.raises(SystemExit, match="no word of 'green' was in the captions"):
        command("iris", "sample", "moved", "--prompt", "green")


def test_resuming_takes_the_stored_options_and_refuses_other_data(command, folder):
    command("iris", "--data", folder, "--output_dir", "run", "--num_steps", 2, *SMALL)
    assert "stretches" in command("iris", "--output_dir", "run", "--resume", "--num_steps", 3)
    assert fnlab.Run("run").summary()["step"] == 3
    with pytest.raises(SystemExit, match="width was 24 and is now 48"):
        command("iris", "--output_dir", "run", "--resume", "--width", 48)
    Image.new("RGB", (8, 8)).save(folder / "red/0.png")
    with pytest.raises(SystemExit, match="data is not the same"):
        command("iris", "--output_dir", "run", "--resume")


def test_the_reference_recipe_on_synthetic_latents(command, tmp_path):
    recipe = ("--config", "iris-small", "--data", "synthetic", "--num_samples", 40)
    printed = command("iris", *recipe, "--num_steps", 2, *SMALL)
    assert all(word in printed for word in ("parameters", "grad_norm", "lr", "last_100_loss"))
    config = fnlab.Run("runs/iris-1").config()
    expected = {"lr": 2e-4, "betas": [0.9, 0.999], "warmup_steps": 500, "batch_size": 32}
    assert (expected | {"remat": True, "optimizer": "adamw"}).items() <= config.items()
    np.savez("text.npz", latents=np.ones((1, 4, 16, 16)), embeddings=np.ones((1, 32, 64)))
    command("iris", "sample", "runs/iris-1", "--num", 1, "--steps", 1, "--embeddings", "text.npz")
    assert np.load(tmp_path / "runs/iris-1/samples/sample_0000.npy").shape == (4, 16, 16)
    with pytest.raises(SystemExit, match="cannot read words"):
        command("iris", "sample", "runs/iris-1", "--prompt", "a cat")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--num_steps", 0], "--num_steps must be at least 1"),
        (["--lr", -1], "--lr must be above 0"),
        (["--lr", "nan"], "--lr must be above 0"),
        (["--config", "huge"], "there is no preset huge"),
        (["--device", "cuda:7"], "there is no device cuda:7"),
        (["--data", "absent"], "absent does not exist"),
        (["--batch_size", 10**6], "there are only"),
        (["--output_dir", "absent", "--resume"], "absent holds no run"),
        (["sample", "absent"], "absent holds no run"),
    ],
)
def test_bad_options_end_with_their_cause_and_write_nothing(command, tmp_path, args, message):
    with pytest.raises(SystemExit, match=message):
        command("iris", *args)
    assert not list(tmp_path.iterdir())


def test_a_run_inside_its_data_resumes_and_sampling_replaces_nothing(command, folder):
    run, link = folder / "run", folder / "run/samples/sample_0001.png"
    command("iris", "--data", folder, "--output_dir", run, "--num_steps", 1, *SMALL)
    link.parent.mkdir()
    link.with_name("sample_0000.png").write_text("mine")
    link.symlink_to(folder / "absent.png")
    command("iris", "sample", run, "--num", 1, "--steps", 1)
    assert link.with_name("sample_0000.png").read_text() == "mine" and not link.exists()
    assert Image.open(link.with_name("sample_0002.png")).size == (8, 8)
    with pytest.raises(SystemExit, match="would add the samples to the run's data"):
        command("iris", "sample", run, "--out", folder / "drawn")
    command("iris", "sample", run, "--num", 1, "--steps", 1, "--out", run / "mine")
    command("iris", "--output_dir", run, "--resume", "--num_steps", 2)
    assert fnlab.Run(run).config()["split_by"] == "content"
    with pytest.raises(SystemExit, match="nothing is left to train on"):
        command(
            "iris", "--data", folder, "--val_data", shutil.copytree(folder, "copy", symlinks=True)
        )
