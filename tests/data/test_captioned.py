import numpy as np

from fnlab.data.captioned import _held_out
from fnlab.data.images import image_set


def pictures(values):
    return np.array(values, np.uint8).reshape(-1, 1, 1, 1)


def test_validation_spares_the_only_image_of_a_caption():
    captions = ["common"] * 40 + [f"rare {i}" for i in range(160)]
    held = _held_out(image_set(pictures(range(200)), captions))
    assert len(held) == 10
    assert held.max() < 40


def test_an_image_with_several_captions_is_held_out_whole():
    values = np.repeat(np.arange(50), 4)
    held = _held_out(image_set(pictures(values), list("abcd") * 50))
    assert set(np.bincount(values[held])) == {0, 4}
