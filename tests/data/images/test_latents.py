import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from fnlab.data.images.latents import is_latents, load_latents, synthetic_latents

GOOD = {
    "latents": np.arange(48, dtype=np.float32).reshape(3, 4, 2, 2),
    "embeddings": np.arange(30, dtype=np.float16).reshape(3, 2, 5),
    "mask": np.array([[1, 1], [1, 0], [1, 1]]),
}


def save(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".safetensors":
        save_file(arrays, path)
    elif path.suffix == ".pt":
        torch.save({name: torch.tensor(x).bfloat16() for name, x in arrays.items()}, path)
    else:
        path.mkdir(exist_ok=True)
        for name, x in arrays.items():
            np.save(path / name, x)
    return path


def test_every_format_gives_the_same_set(tmp_path):
    paths = [save(tmp_path / name, GOOD) for name in ("a", "a.npz", "a.safetensors", "a.pt")]
    assert all(map(is_latents, paths)) and not is_latents(tmp_path)
    sets = [load_latents(path) for path in paths]
    assert len({data.digest for data in sets}) == 1
    for data in sets:
        assert (data.embeddings.dtype, data.mask.dtype) == (np.float32, bool)
        for name, expected in GOOD.items():
            np.testing.assert_array_equal(getattr(data, name), expected)
    assert sets[0].latents.filename == paths[0] / "latents.npy"  # Not copied.


def test_pooled_embeddings_are_one_token(tmp_path):
    arrays = {"latents": GOOD["latents"], "embeddings": np.ones((3, 5))}
    data = load_latents(save(tmp_path / "a", arrays))
    assert data.embeddings.shape == (3, 1, 5) and data.mask.tolist() == [[True]] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embeddings": None}, "no array named embeddings"),
        ({"latents": np.ones((3, 4))}, r"latents must be \[N, C, H, W\]"),
        ({"latents": np.ones((2, 4, 2, 2))}, "2 latents but 3 embeddings"),
        ({"latents": np.ones((3, 4, 2, 2), np.uint8)}, "must hold floats"),
        ({"latents": np.where(GOOD["latents"] == 40, np.nan, 0)}, r"latents\[2\] .* not finite"),
        ({"mask": np.ones((3, 3))}, r"mask must be \[3, 2\]"),
        ({"mask": GOOD["mask"] * 2}, "other than 0 and 1"),
    ],
)
def test_faults_are_named(tmp_path, change, message):
    arrays = {name: x for name, x in (GOOD | change).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        load_latents(save(tmp_path / "a.npz", arrays))


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.pt"])
def test_cut_file_is_named(tmp_path, name):
    path = save(tmp_path / name, GOOD)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"cannot read .*{name}: it is damaged"):
        load_latents(path)


def test_synthetic_text_predicts_the_latents_of_another_seed(tmp_path, monkeypatch):
    shape = {"size": 4, "tokens": 4, "dim": 16}
    train, val = synthetic_latents(1500, 0, **shape), synthetic_latents(200, 1, **shape)
    fit = np.linalg.lstsq(train.embeddings.reshape(1500, -1), train.latents.reshape(1500, -1))[0]
    error = val.embeddings.reshape(200, -1) @ fit - val.latents.reshape(200, -1)
    assert train.latents.var() == pytest.approx(1, abs=0.1) and 0.09 < error.var() < 0.15
    monkeypatch.setenv("FNLAB_CACHE", str(tmp_path))
    assert synthetic_latents(200, 1, **shape).digest == val.digest
