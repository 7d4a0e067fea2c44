"""A folder of captioned images as one memory-mapped array."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fnlab.core.ranges import require_at_least
from fnlab.data.cache import digest, prepared, row_chunks, save_rows
from fnlab.data.images.captions import find_images
from fnlab.data.images.files import read_images, short_side
from fnlab.data.workers import parallel_map

FORMAT = 1  # Part of the cache key: raise it when the same files give other pixels.
LARGEST_DEFAULT_SIZE = 32
SIZE_SAMPLE = 1000  # The default size is measured on at most this many images.
FEW_FILES, FEW_BYTES = 2000, 2**24  # A set within both limits is read without workers.


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Square images with captions. Image `i` has the caption `captions[caption_ids[i]]`.

    Attributes:
        pixels: uint8 `[N, C, size, size]`.
        caption_ids: int64 `[N]`.
        captions: The distinct captions, sorted.
        digest: A hash of the pixels and the captions, which does not depend on the files' paths.
    """

    pixels: np.ndarray
    caption_ids: np.ndarray
    captions: list[str]
    digest: str

    def __len__(self) -> int:
        return len(self.pixels)


def image_set(pixels: np.ndarray, captions: list[str], known_digest: str = "") -> ImageSet:
    """An `ImageSet` from pixels and one caption for each image."""
    ids = {caption: i for i, caption in enumerate(sorted(set(captions)))}
    caption_ids = np.array([ids[caption] for caption in captions], dtype=np.int64)
    return ImageSet(pixels, caption_ids, list(ids), known_digest or digest(pixels, *captions))


def load_images(
    folder: Path | str,
    *,
    size: int | None = None,
    channels: int | None = None,
    multiple: int = 4,
    num_workers: int | None = None,
) -> ImageSet:
    """Read every image under a folder with its caption, or load them from the cache.

    Captions come from `metadata.jsonl` or `metadata.csv`, from text files beside the images, or
    else from the names of the folders. An image with several captions appears once for each.

    Args:
        folder: The folder, which is searched recursively.
        size: The side of the square that each image is cropped and resized to. By default it is the
            images' median short side, at most 32, rounded up to `multiple`.
        channels: 1 or 3. By default it is 1 if every image is grey.
        multiple: What the side must be divisible by, such as the model's patch size.
        num_workers: The number of processes that read files, where 0 reads in this process. By
            default there is one for each core, or none for a small set.

    Returns:
        The images, with `pixels` as memory-mapped uint8 `[N, channels, size, size]`.

    Raises:
        ValueError: If an image cannot be read or has no caption. The message names the file.

    Example:
        >>> images = load_images("photos", size=32)  # doctest: +SKIP
        >>> images.captions[images.caption_ids[0]]  # doctest: +SKIP
        'red fox'
    """
    if multiple < 1 or (size is not None and (size < 1 or size % multiple)):
        raise ValueError(f"the image size must be a positive multiple of {multiple}, got {size}")
    if channels not in (None, 1, 3):
        raise ValueError(f"channels must be 1 or 3, got {channels}")
    require_at_least(0, num_workers=num_workers)
    pairs = find_images(folder)
    paths, captions = [path for path, _ in pairs], [caption for _, caption in pairs]

    def build(entry: Path) -> None:
        file = entry / "pixels.npy"
        _write_pixels(file, paths, size or _default_size(paths, multiple), channels, num_workers)
        (entry / "digest").write_text(digest(np.load(file, mmap_mode="r"), *captions))

    settings = {"size": size, "channels": channels, "multiple": multiple, "format": FORMAT}
    try:
        entry = prepared("images", paths, build, captions=captions, **settings)
    except OSError as error:  # Such as a broken link.
        if error.filename not in {str(path.absolute()) for path in paths}:
            raise
        raise ValueError(f"cannot read the image {error.filename}: {error.strerror}") from None
    pixels = np.load(entry / "pixels.npy", mmap_mode="r")
    return image_set(pixels, captions, (entry / "digest").read_text())


def _default_size(paths: list[Path], multiple: int) -> int:
    # Opening a small file costs as much as decoding it, so a large set is sampled.
    sample = paths[:: math.ceil(len(paths) / SIZE_SAMPLE)]
    side = min(statistics.median_high(map(short_side, sample)), LARGEST_DEFAULT_SIZE)
    return math.ceil(side / multiple) * multiple


def _write_pixels(
    file: Path, paths: list[Path], size: int, channels: int | None, num_workers: int | None
) -> None:
    count = max(1, min(128, len(paths) // 32, 2**20 // size**2))  # A few megabytes a job at most.
    jobs = [paths[start : start + count] for start in range(0, len(paths), count)]
    read = partial(read_images, size=size, channels=channels or 3)
    if num_workers is None and _is_quick_to_read(paths):
        num_workers = 0
    save_rows(file, len(paths), parallel_map(read, jobs, num_workers))
    # Only the pixels can tell: grey pictures are often stored as RGB or with a palette.
    if channels is None and all((x[:, 1:] == x[:, :1]).all() for x in _chunks(file)):
        colour = file.rename(file.with_name("colour.npy"))
        save_rows(file, len(paths), (x[:, :1] for x in _chunks(colour)))
        colour.unlink()


def _is_quick_to_read(paths: list[Path]) -> bool:
    """Whether reading the files takes about as long as starting workers would."""
    return len(paths) <= FEW_FILES and sum(path.stat().st_size for path in paths) <= FEW_BYTES


def _chunks(file: Path) -> Iterator[np.ndarray]:
    return row_chunks(np.load(file, mmap_mode="r"))
