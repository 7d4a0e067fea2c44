import numpy as np
import pytest
from PIL import Image, ImageOps

from fnlab.data.images.files import read_image


@pytest.mark.parametrize(
    ("mode", "fill", "suffix", "options", "expected"),
    [
        ("1", 1, "png", {}, 255),
        ("L", 90, "png", {}, 90),
        ("LA", (0, 0), "png", {}, 255),
        ("P", (10, 20, 30), "gif", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "png", {"transparency": 0}, 255),
        ("RGB", (10, 20, 30), "webp", {"lossless": True}, (10, 20, 30)),
        ("RGBA", (255, 0, 0, 128), "png", {}, (255, 127, 127)),
        ("CMYK", (0, 255, 255, 0), "jpg", {}, (255, 0, 0)),
        ("I;16", 100 * 257, "png", {}, 100),
        ("I;16", 100 * 257, "png", {"transparency": 100 * 257}, 255),
        ("I;16B", 100 * 257, "tif", {}, 100),
        ("F", 0.2, "tif", {}, 51),
    ],
)
def test_modes(tmp_path, mode, fill, suffix, options, expected):
    path = tmp_path / f"a.{suffix}"
    Image.new(mode, (40, 21), fill).save(path, **options)
    pixels = read_image(path, 8)
    assert pixels.dtype == np.uint8 and pixels.shape[1:] == (8, 8)
    assert (pixels.transpose(1, 2, 0) == expected).all()


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_exif_rotation(tmp_path, suffix):
    upright = ImageOps.expand(Image.new("L", (64, 32), 255), (0, 0, 0, 64))  # White on top.
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / f"a.{suffix}", exif=exif)
    pixels = read_image(tmp_path / f"a.{suffix}", 8)[0]
    assert pixels[0].min() > 240 and pixels[3:].max() < 15


def test_cropping_is_central_and_exact(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (8, 13, 3), dtype=np.uint8)
    Image.fromarray(x).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", 8), x[:, 2:10].transpose(2, 0, 1))


def test_faults_are_named(tmp_path):
    Image.effect_noise((32, 32), 50).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:200])
    (tmp_path / "page.jpg").write_text("<html>")
    Image.new("F", (4, 4), 300).save(tmp_path / "bright.tif")
    for name, cause in [
        ("cut.png", "truncated"),
        ("page.jpg", "damaged"),
        ("bright.tif", "0 and 1"),
    ]:
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            read_image(tmp_path / name, 8)
