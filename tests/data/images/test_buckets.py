import numpy as np
import pytest
from PIL import Image

from fnlab.data import Encoders, load_captioned, load_images
from fnlab.data.batching import shuffled, shuffled_groups
from fnlab.data.images.buckets import MAX_BUCKETS, choose_shapes
from fnlab.data.images.files import upright_size


def noise(seed, height, width):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("grey", [False, True])
def test_images_keep_their_pixels_and_their_captions(tmp_path, grey):
    shapes = [(8, 16), (12, 8), (8, 16), (8, 8), (8, 16)]
    pictures = [noise(i, *shape)[..., : 1 if grey else 3] for i, shape in enumerate(shapes)]
    for i, picture in enumerate(pictures):
        Image.fromarray(picture.squeeze()).convert("RGB").save(tmp_path / f"{i}.png")
        (tmp_path / f"{i}.txt").write_text(str(i))
    images = load_images(tmp_path, max_aspect=3)
    assert images.shapes[0] == (8, 16)
    for row, picture in enumerate(pictures):
        assert images.captions[images.caption_ids[row]] == str(row)
        np.testing.assert_array_equal(images.buckets[[row]][0], picture.transpose(2, 0, 1))
    squares = load_images(tmp_path)
    assert squares.buckets is None and squares.digest != images.digest
    np.testing.assert_array_equal(images.pixels, squares.pixels)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
def test_a_shape_is_that_of_the_upright_image(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(0, 8, 16)).save(tmp_path / f"a.{suffix}", exif=exif)
    assert upright_size(tmp_path / f"a.{suffix}") == (16, 8)
    assert load_images(tmp_path, max_aspect=3).buckets.arrays[0].shape[2:] == (16, 8)


def test_buckets_are_few_and_close_to_most_images():
    ratios = np.exp(np.random.default_rng(0).normal(0, 0.3, 1000))
    shapes = choose_shapes([(1000, round(1000 * x)) for x in ratios], 128, 8, 3)
    assert len(shapes) <= MAX_BUCKETS and all(min(x) == 128 and max(x) % 8 == 0 for x in shapes)
    errors = np.abs(np.log(ratios[:, None] * [height / width for height, width in shapes])).min(1)
    assert np.quantile(errors, 0.9) < 0.1
    assert choose_shapes([(30, 40)] * 99 + [(10, 500)], 30, 1, 3) == [(30, 40)]
    assert choose_shapes([(10, 500)], 10, 1, 3) == [(10, 30)]


def test_a_batch_is_from_one_bucket_and_all_examples_are_seen_equally_often():
    groups = np.split(np.arange(26), [17, 19])
    batches = list(map(shuffled_groups(groups, 4, seed=3), range(52)))
    assert all(any(set(batch) <= set(group) for group in groups) for batch in batches)
    assert set(np.bincount(np.concatenate(batches))) == {8}
    one, plain = shuffled_groups([np.arange(26)], 4, 3), shuffled(26, 4, 3)
    assert all(np.array_equal(one(step), plain(step)[0]) for step in range(60))


def test_a_copy_in_another_bucket_is_not_trained_on(tmp_path):
    for seed in range(20):
        image = Image.fromarray(noise(seed, 8, 16))
        image.save(tmp_path / f"a{seed:02}.png")
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"b{seed:02}.png")
    train, val, encoders = load_captioned(str(tmp_path), None, Encoders(), max_aspect=2)
    assert set(encoders.shapes) == {(8, 16), (16, 8)}
    assert set(train.rows % 20) == set(range(20)) - set(val.rows % 20)
    with pytest.raises(ValueError, match="one shape"):
        train.batch(np.arange(len(train)))
