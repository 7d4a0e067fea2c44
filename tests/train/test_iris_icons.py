"""The preset iris-icons, on precomputed pairs in which each picture has a caption of its own."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fnlab
from fnlab.train.iris.options import IrisOptions
from fnlab.train.iris.training import iris_job

SMALL = {"width": 8, "heads": 1, "num_iterations": 1, "convolutions": False, "patch_size": 2}
OFFSET, SPREAD = 50.0, 0.5  # Pretrained embeddings share much more than they differ by.


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("FNLAB_JIT", "off")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("pairs") / "pairs.npz"
    embeddings = OFFSET + SPREAD * rng.standard_normal((64, 1, 32)).repeat(2, 1)
    np.savez(path, latents=rng.standard_normal((64, 1, 4, 4)), embeddings=embeddings)
    return path


def test_the_memory_learns_what_each_caption_looks_like(pairs, tmp_path):
    options = SMALL | {"config": "iris-icons", "num_steps": 100, "warmup_steps": 5, "lr": 0.02}
    latents, recalled = torch.tensor(np.load(pairs)["latents"]).float().flatten(1), {}
    for size in (0, 128):
        model = fnlab.train_model(
            "iris",
            pairs,
            output_dir=tmp_path / f"{size}",
            caption_memory=size,
            ema_decay=0.8,
            **options,
        )
        drawn = torch.cat(list(model.draw(num=64, embeddings=pairs)[1])).flatten(1)
        recalled[size] = (torch.cdist(drawn, latents).argmin(1) == torch.arange(64)).sum()
    assert recalled[128] > 48 and recalled[0] < 16


def test_caption_noise_is_shared_by_the_tokens_and_follows_the_captions_spread(pairs):
    clean, noisy = (
        iris_job(IrisOptions(data=str(pairs), caption_noise=level, **SMALL)).data
        for level in (0, 2)
    )
    noise = torch.cat(
        [noisy(i)["condition"]["text"] - clean(i)["condition"]["text"] for i in range(30)]
    )
    assert_close(noise[:, 0], noise[:, 1])
    assert noise.std() == pytest.approx(2 * SPREAD / 3**0.5, rel=0.05)  # A uniform level's RMS.
    assert torch.equal(noisy(3)["x"], clean(3)["x"])
    assert torch.equal(noisy(3)["condition"]["text"], noisy(3)["condition"]["text"])


def test_a_run_that_starts_from_another_keeps_its_memory(pairs, tmp_path):
    options = SMALL | {"config": "iris-icons", "caption_memory": 4, "num_steps": 2}
    first = fnlab.train_model("iris", pairs, output_dir=tmp_path / "first", **options)
    second = fnlab.train_model(
        "iris", pairs, output_dir=tmp_path / "second", init_from=first.path, num_steps=1, lr=1e-9
    )
    assert second.config["caption_noise"] == first.config["caption_noise"]
    assert_close(second.params, first.params)
