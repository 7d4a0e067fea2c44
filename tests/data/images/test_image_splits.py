import numpy as np
import pytest
from PIL import Image

from fnlab.data import Encoders, load_captioned
from fnlab.data.images.image_set import image_set
from fnlab.data.images.splits import split_rows, split_rows_by_position


def pixels(values):
    return np.array(values, np.uint8).reshape(-1, 1, 1, 1)


def photo(seed):
    """A smooth picture, unlike that of any other seed."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((64, 64), Image.Resampling.BICUBIC)


def save_photos(folder, seeds, suffix=".png", size=64):
    folder.mkdir(parents=True)
    for seed in seeds:
        photo(seed).resize((size, size)).save(folder / f"{seed:03}{suffix}")


@pytest.mark.parametrize("split", [split_rows, split_rows_by_position])
def test_validation_spares_the_only_image_of_a_caption(split):
    captions = ["common"] * 40 + [f"rare {i}" for i in range(160)]
    _, held = split(image_set(pixels(range(200)), captions))
    assert len(held) == 10
    assert held.max() < 40


def test_an_image_is_held_out_with_its_other_captions_wherever_they_are():
    values = np.tile(np.arange(50), 4)
    train, held = split_rows(image_set(pixels(values), np.repeat(list("abcd"), 50).tolist()))
    assert set(np.bincount(values[held])) == {0, 4}
    assert sorted([*train, *held]) == list(range(200))


@pytest.mark.parametrize(("suffix", "size"), [(".bmp", 64), (".jpg", 64), (".webp", 48)])
def test_no_copy_in_another_format_is_trained_on(tmp_path, suffix, size):
    save_photos(tmp_path / "first", range(60))
    save_photos(tmp_path / "second", range(60), suffix, size)
    train, val, _ = load_captioned(str(tmp_path), None, Encoders())
    assert len(val) == 6
    assert set(train.rows % 60) == set(range(60)) - set(val.rows % 60)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("flip", Image.Transpose)
def test_no_mirrored_or_rotated_copy_is_trained_on(tmp_path, suffix, flip):
    save_photos(tmp_path / "first", range(40))
    (tmp_path / "second").mkdir()
    for seed in range(40):
        photo(seed).transpose(flip).save(tmp_path / f"second/{seed:03}{suffix}")
    train, val, _ = load_captioned(str(tmp_path), None, Encoders())
    assert len(val) == 4
    assert set(train.rows % 40) == set(range(40)) - set(val.rows % 40)


def test_copies_of_the_validation_data_are_not_trained_on(tmp_path):
    save_photos(tmp_path / "train/cat", range(20))
    save_photos(tmp_path / "test/dog", range(15, 25), ".jpg")
    train, val, _ = load_captioned(str(tmp_path), None, Encoders())
    assert (train.rows.tolist(), len(val)) == (list(range(15)), 10)
    assert len(load_captioned(str(tmp_path), None, Encoders(), by_content=False)[0]) == 20
    save_photos(tmp_path / "moved/bird", range(20))
    with pytest.raises(ValueError, match="nothing is left to train on"):
        load_captioned(str(tmp_path / "train"), str(tmp_path / "moved"), Encoders())


def test_latents_are_split_by_content(tmp_path):
    rng = np.random.default_rng(0)
    latents, text = np.tile(rng.normal(size=(40, 2, 4, 4)), (3, 1, 1, 1)), rng.normal(size=(120, 3))
    np.savez(tmp_path / "all.npz", latents=latents, embeddings=text)
    train, val, _ = load_captioned(str(tmp_path / "all.npz"), None, Encoders())
    assert (len(train), len(val)) == (114, 6)
    assert not set(train.rows % 40) & set(val.rows % 40)
    np.savez(tmp_path / "half.npz", latents=latents[:5].astype(np.float16), embeddings=text[5:10])
    train, _, _ = load_captioned(str(tmp_path / "all.npz"), str(tmp_path / "half.npz"), Encoders())
    assert set(train.rows % 40) == set(range(5, 40))


def test_unique_captions_hold_out_a_useful_number_and_lose_no_word():
    captions = [f"{i // 10} {i % 10}" for i in range(100)] + [f"rare{i}" for i in range(50)]
    images = image_set(pixels(range(150)), captions)
    train, held = split_rows(images)
    assert len(held) == 15
    assert {*" ".join(captions[i] for i in train).split()} == {*" ".join(captions).split()}
    assert len(split_rows(images, version=1)[1]) == 1
