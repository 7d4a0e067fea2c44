"""Splitting images or latents by content, so that no held-out picture is also trained on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
lazy from scipy.spatial import KDTree

from fnlab.data.batching import in_order
from fnlab.data.cache import CHUNK_BYTES, prepared
from fnlab.data.images.image_set import ImageSet
from fnlab.data.images.latents import LatentSet
from fnlab.data.images.vocabulary import split_words

FORMAT = 3  # Part of the cache key.
SPLIT_VERSION = 2  # Version 1 held out only 1% of a set of unique captions, or a single image.
MAX_HELD_OUT = 1024
ENOUGH_HELD_OUT = 64  # A set of unique captions holds out this many, if that is at most a tenth.
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # The brightness that JPEG keeps best.
# Two pictures can be copies only if their thumbnails are within this distance everywhere.
PIXEL_THUMBNAIL_TOLERANCE = 7.0  # In levels of 255.
LATENT_THUMBNAIL_TOLERANCE = 0.05  # As a fraction of the set's standard deviation.
# They are copies if their RMS difference is also below this fraction of their contrast.
TOLERANCE = 0.25
# A picture has seven mirrored or rotated forms, which are more likely to match by chance.
TURNED_TOLERANCE = 0.125
CANDIDATES = 8  # The nearest thumbnails that are compared in full.

type Source = ImageSet | LatentSet
type Groups = list[list[int]]  # Lists of rows that are held out together or not at all.


def split_rows(
    source: Source, val: Source | None = None, *, lossy: bool = True, version: int = SPLIT_VERSION
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `source` to train on, and those to validate on.

    Without `val`, about 5% are held out, and rows with equal pictures stay together. With `val`,
    none are. Either way, every copy of a validation picture is left out of training.

    Args:
        source: The images or latents to split.
        val: Separate validation data, or None.
        lossy: Also look for copies that were mirrored, rotated, resized or compressed, as by JPEG.
        version: The version of the split that a stored run was started with.
    """

    def build(entry: Path) -> None:
        pictures = _pictures(source)
        held = _choose_held_out(source, version) if val is None else np.arange(0)
        others = pictures[held] if val is None else _pictures(val)
        rows = np.setdiff1d(np.arange(len(source)), held)
        if (pictures.shape[1:], pictures.dtype) == (others.shape[1:], others.dtype):
            views = _orientations(others) if lossy else [others]
            hashes = {_hash(picture) for view in views for picture in view}
            rows = rows[[_hash(pictures[row]) not in hashes for row in rows]]
            if lossy and len(rows):
                rows = rows[~_are_lossy_copies(pictures, rows, views)]
        np.save(entry / "train.npy", rows)
        np.save(entry / "held.npy", held)

    settings: dict[str, object] = {
        "source": source.digest,
        "val": val and val.digest,
        "lossy": lossy,
    }
    settings["version"] = version
    entry = prepared("image_splits", [], build, format=FORMAT, **settings)
    return np.load(entry / "train.npy"), np.load(entry / "held.npy")


def split_rows_by_position(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The split of release 0.1.0, which its runs keep. It sees only copies in adjacent rows."""
    order = np.random.default_rng(0).permutation(len(source))
    if isinstance(source, LatentSet):
        held = order[: _held_out_count(source)]
    else:
        ranked, count = _rare_captions_last(source, [[row] for row in order.tolist()], 1)
        found: dict[int, None] = {}
        for (row,) in ranked[:count]:
            for rows in (range(row, len(source)), range(row, -1, -1)):
                for other in rows:
                    if not np.array_equal(source.pixels[other], source.pixels[row]):
                        break
                    found[other] = None
            if len(found) >= count:
                break
        held = np.array(list(found))
    return np.setdiff1d(np.arange(len(source)), held), held


def _pictures(source: Source) -> np.ndarray:
    return np.asarray(source.latents if isinstance(source, LatentSet) else source.pixels)


def _hash(picture: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(picture.tobytes())


def _held_out_count(source: Source) -> int:
    return min(MAX_HELD_OUT, max(1, len(source) // 20))


def _choose_held_out(source: Source, version: int) -> np.ndarray:
    """Rows to hold out, in the order of their pictures' hashes. Equal pictures go together."""
    by_hash = defaultdict[int, list[int]](list)
    for row, picture in enumerate(_pictures(source)):
        by_hash[_hash(picture)].append(row)
    groups, room = [by_hash[key] for key in sorted(by_hash)], _held_out_count(source)
    if isinstance(source, ImageSet):
        groups, room = _rare_captions_last(source, groups, version)
    held: list[int] = []
    for group in groups:
        if len(held) + len(group) <= room:
            held += group
    return np.array(held or min(groups, key=len))


def _rare_captions_last(images: ImageSet, groups: Groups, version: int) -> tuple[Groups, int]:
    """Order groups of rows for holding out, and return them with the number of rows to hold out.

    A caption whose last image is held out cannot be learned, so such groups come last. If they are
    needed, few are taken, and first those whose words are all in other captions too.
    """
    ids, count = images.caption_ids.tolist(), _held_out_count(images)
    spare, last = _spare_groups(groups, lambda row: [ids[row]])
    num_spare = sum(map(len, spare))
    least = min(count, max(1, num_spare, len(images) // 100))
    if version == 1 or num_spare >= count:
        return spare + last, least
    words = [split_words(caption) for caption in images.captions]
    common, rare = _spare_groups(last, lambda row: words[ids[row]])
    return spare + common + rare, max(least, min(ENOUGH_HELD_OUT, len(images) // 10))


def _spare_groups(
    groups: Groups, keys_of: Callable[[int], Iterable[Hashable]]
) -> tuple[Groups, Groups]:
    """The groups whose rows' keys all occur in a later group too, and the other groups."""
    keys = [{key for row in group for key in keys_of(row)} for group in groups]
    left = Counter(key for own in keys for key in own)
    spare, last = list[list[int]](), list[list[int]]()
    for group, own in zip(groups, keys, strict=True):
        left.subtract(own)
        (spare if all(left[key] for key in own) else last).append(group)
    return spare, last


def _orientations(pictures: np.ndarray) -> list[np.ndarray]:
    """Views of square images: first as they are, then in their seven mirrored or rotated forms.

    Latents are not turned, since the latent of a mirrored image is not the mirrored latent.
    """
    if pictures.dtype != np.uint8:
        return [pictures]
    flips = [pictures, pictures[..., ::-1], pictures[..., ::-1, :], pictures[..., ::-1, ::-1]]
    return flips + [view.swapaxes(-1, -2) for view in flips]


def _are_lossy_copies(
    pictures: np.ndarray, rows: np.ndarray, views: list[np.ndarray]
) -> np.ndarray:
    """Whether the picture in each of `rows` is nearly equal to a picture in one of `views`."""
    size, count = max(1, CHUNK_BYTES // (4 * pictures[0].size)), len(views[0])
    thumbnails = [_thumbnails(view[part]) for view in views for part in in_order(count, size)]
    index = KDTree(np.concatenate(thumbnails))
    radius = PIXEL_THUMBNAIL_TOLERANCE
    if pictures.dtype != np.uint8:
        radius = LATENT_THUMBNAIL_TOLERANCE * views[0][:size].std()
    found = []
    for part in in_order(len(rows), size):
        batch = pictures[rows[part]]
        is_copy = np.zeros(len(batch), bool)
        _, nearest = index.query(
            _thumbnails(batch), CANDIDATES, p=np.inf, distance_upper_bound=radius
        )
        for candidates in nearest.T:
            # A missing neighbour has the tree's size as its index, which is in no view.
            view_numbers, view_rows = np.divmod(candidates, count)
            for number, view in enumerate(views):
                if (close := view_numbers == number).any():
                    tolerance = TURNED_TOLERANCE if number else TOLERANCE
                    is_copy[close] |= _are_alike(batch[close], view[view_rows[close]], tolerance)
        found.append(is_copy)
    return np.concatenate(found)


def _brightness(pictures: np.ndarray) -> np.ndarray:
    """float32 [N, C, H, W]: the brightness of colour pixels, and anything else as it is."""
    values = pictures.astype(np.float32)
    if pictures.dtype == np.uint8 and pictures.shape[1] == 3:
        return np.einsum("nchw,c->nhw", values, LUMA)[:, None]
    return values


def _thumbnails(pictures: np.ndarray) -> np.ndarray:
    """[N, features]: a 4x4 grid of the brightness or first channel, and each channel's mean."""
    grid = F.adaptive_avg_pool2d(torch.from_numpy(_brightness(pictures)[:, :1]), 4).flatten(1)
    return np.concatenate([grid.numpy(), pictures.mean((2, 3), np.float32)], 1)


def _are_alike(first: np.ndarray, second: np.ndarray, tolerance: float) -> np.ndarray:
    a, b = (_brightness(pictures).reshape(len(pictures), -1) for pictures in (first, second))
    contrast = np.minimum(a.std(1), b.std(1))
    return np.sqrt(np.square(a - b).mean(1)) < tolerance * contrast
