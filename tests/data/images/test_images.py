import shutil

import numpy as np
import pytest
from PIL import Image

from fnlab.data.images.image_set import load_images


@pytest.fixture
def folder(tmp_path):
    for i in range(6):
        path = tmp_path / "data" / ("cat" if i < 4 else "dog") / f"{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB" if i % 2 else "L", (10, 14), f"rgb({i},{i},{i})").save(path)
    return tmp_path / "data"


@pytest.mark.parametrize("num_workers", [0, 2])
def test_defaults_fit_the_data(folder, num_workers):
    images = load_images(folder, num_workers=num_workers)
    assert isinstance(images.pixels, np.memmap) and images.pixels.shape == (6, 1, 12, 12)
    assert images.pixels[:, 0, 0, 0].tolist() == list(range(6))
    assert images.captions == ["cat", "dog"] and images.caption_ids.tolist() == [0, 0, 0, 0, 1, 1]


def test_cache_follows_files_and_settings(folder):
    first = load_images(folder)
    assert load_images(folder).pixels.filename == first.pixels.filename
    assert load_images(folder, size=8, channels=3).pixels.shape == (6, 3, 8, 8)
    Image.new("RGB", (10, 14), "red").save(folder / "dog/5.png")
    colour = load_images(folder)
    assert colour.pixels[4:, :, 0, 0].tolist() == [[4, 4, 4], [255, 0, 0]]
    assert load_images(folder, channels=1).pixels[5, :, 0, 0] == [76]
    assert colour.digest != first.digest


def test_digest_follows_captions_but_not_location(folder):
    for path in list(folder.rglob("*.png")):
        path.with_suffix(".txt").write_text("pet")
    before = load_images(folder).digest
    assert load_images(shutil.copytree(folder, folder.with_name("copy"))).digest == before
    (folder / "cat/0.txt").write_text("kitten")
    assert load_images(folder).digest != before


@pytest.mark.parametrize("num_workers", [0, 2])
def test_unreadable_images_are_named(folder, num_workers):
    (folder / "dog/5.png").write_bytes(b"")
    with pytest.raises(ValueError, match=r"cannot read the image .*5\.png"):
        load_images(folder, size=8, num_workers=num_workers)
    (folder / "cat/link.png").symlink_to(folder / "gone.png")
    with pytest.raises(ValueError, match=r"cannot read the image .*link\.png"):
        load_images(folder, num_workers=num_workers)


@pytest.mark.parametrize(
    "options", [{"size": 10}, {"size": 0}, {"channels": 2}, {"num_workers": -1}]
)
def test_bad_settings_are_named(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load_images(folder, **options)
