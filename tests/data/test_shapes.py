from itertools import combinations

import numpy as np
import pytest

from fnlab.data.shapes import HELD_OUT, SEEN, describe, draw, draw_shapes


def test_training_shows_every_pair_of_parts_but_no_held_out_caption():
    def pairs(captions):
        return {pair for text in captions for pair in combinations(text.split(" ", 2), 2)}

    images = draw_shapes(2 * len(SEEN), 0)
    assert not set(images.captions) & set(HELD_OUT) and pairs(HELD_OUT) <= pairs(images.captions)
    assert set(np.bincount(images.caption_ids)) == {2}
    assert describe(images.pixels) == [images.captions[i] for i in images.caption_ids]


def test_drawings_follow_the_seed():
    assert draw_shapes(5, 1).digest == draw_shapes(5, 1).digest != draw_shapes(5, 2).digest


@pytest.mark.parametrize("size", [16, 24, 32])
def test_describe_reads_noisy_drawings(size):
    rng, captions = np.random.default_rng(0), [*SEEN, *HELD_OUT]
    pixels = np.concatenate([draw(caption, 1, rng, size) for caption in captions])
    assert describe(np.clip(pixels + rng.normal(0, 6, pixels.shape), 0, 255)) == captions


def test_describe_refuses_what_is_not_one_shape():
    rng = np.random.default_rng(0)
    left, right = (draw(f"red circle top {side}", 1, rng)[0] for side in ("left", "right"))
    flat = [np.full_like(left, value) for value in (0, 24, 240)]
    pictures = [*flat, np.maximum(left, right), rng.integers(0, 256, left.shape)]
    assert describe(np.stack(pictures)) == [""] * 5
