"""A folder of captioned images as one memory-mapped array."""

import json
import logging
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path

import numpy as np

from fnlab.core.ranges import require_at_least
from fnlab.data.cache import digest, prepared, row_chunks
from fnlab.data.images.captions import find_images
from fnlab.data.images.files import ImageFile, read_images, short_side
from fnlab.data.images.packed import find_shards, read_shard
from fnlab.data.workers import parallel_map

FORMAT = 3  # Part of the cache key: raise it when the same files give other pixels.
LARGEST_DEFAULT_SIZE = 32
SIZE_SAMPLE = 1000  # The default size is measured on at most this many images.
PACKED_SAMPLE = 256  # Of shards, it is measured on the first images, which wait in memory.
FEW_FILES, FEW_BYTES = 2000, 2**24  # A set within both limits is read without workers.

type ImageSource = Path | list[Path]  # A folder, a table of captions, a shard, or several shards.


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
    folder: ImageSource | str,
    *,
    size: int | None = None,
    channels: int | None = None,
    multiple: int = 4,
    num_workers: int | None = None,
    legacy: bool = False,
) -> ImageSet:
    """Read every image under a folder with its caption, or load them from the cache.

    Captions come from tables that name the images, from files beside them, or else from the names
    of the folders. An image appears once for each caption. With no captions at all, each is empty.

    Args:
        folder: A folder, which is searched recursively; a table of captions; or Parquet or tar
            shards, as one file, a folder or a list.
        size: The side of the square that each image is cropped and resized to. By default it is the
            images' median short side, at most 32, rounded up to `multiple`.
        channels: 1 or 3. By default it is 1 if every image is grey.
        multiple: What the side must be divisible by, such as the model's patch size.
        num_workers: The number of processes that read files, where 0 reads in this process. By
            default there is one for each core, or none for a small set.
        legacy: Take captions only from `metadata.*`, text files and folder names, with no repeats,
            as the runs of release 0.1.0 did.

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
    shards = folder if isinstance(folder, list) else [] if legacy else find_shards(Path(folder))
    found = {} if shards or isinstance(folder, list) else find_images(folder, legacy=legacy)
    paths = shards or list(found)

    def build(entry: Path) -> None:
        images: Iterator[tuple[ImageFile, list[str]]] = iter(found.items())
        # Opening a small file costs as much as decoding it, so a large set is sampled.
        sample: list[ImageFile] = [path for path, texts in found.items() for _ in texts]
        if shards:
            images = chain.from_iterable(map(read_shard, shards))
            first = list(islice(images, PACKED_SAMPLE))
            images, sample = chain(first, images), [image for image, _ in first]
        if not sample:
            raise ValueError(f"{paths[0]} holds no images")
        side = size or _default_size(sample, multiple)
        is_quick = len(paths) <= FEW_FILES and sum(x.stat().st_size for x in paths) <= FEW_BYTES
        workers = 0 if num_workers is None and is_quick else num_workers
        _write_images(entry, images, side, channels, workers, min(len(sample) // 32, 128))

    settings = {"size": size, "channels": channels, "multiple": multiple, "format": FORMAT}
    listed = digest("\0".join(map("\n".join, found.values())))
    try:
        entry = prepared("images", paths, build, captions=listed, **settings)
    except OSError as error:  # Such as a broken link.
        if Path(error.filename or "").absolute() not in {path.absolute() for path in paths}:
            raise
        raise ValueError(f"cannot read the image {error.filename}: {error.strerror}") from None
    shape, captions, content = json.loads((entry / "images.json").read_bytes())
    if not any(captions):
        name = folder[0] if isinstance(folder, list) else folder
        logging.getLogger(__name__).warning("%s has no captions, so it is unconditional", name)
    return image_set(np.memmap(entry / "pixels", np.uint8, "r", shape=shape), captions, content)


def _default_size(files: list[ImageFile], multiple: int) -> int:
    sample = files[:: math.ceil(len(files) / SIZE_SAMPLE)]
    side = min(statistics.median_high(map(short_side, sample)), LARGEST_DEFAULT_SIZE)
    return math.ceil(side / multiple) * multiple


def _write_images(
    entry: Path,
    images: Iterable[tuple[ImageFile, list[str]]],
    size: int,
    channels: int | None,
    num_workers: int | None,
    per_job: int,
) -> None:
    """Decode each image once, and write its pixels once for each of its captions."""
    captions, counts, file = list[str](), deque[int](), entry / "pixels"

    def files() -> Iterator[ImageFile]:
        for image, texts in images:
            captions.extend(texts)
            counts.append(len(texts))
            yield image

    jobs = batched(files(), max(1, min(per_job, 2**20 // size**2)), strict=False)
    read = partial(read_images, size=size, channels=channels or 3)
    with file.open("wb") as out:
        for picture in chain.from_iterable(parallel_map(read, jobs, num_workers)):
            out.writelines([picture] * counts.popleft())
    pixels = np.memmap(file, np.uint8, "r").reshape(len(captions), -1, size, size)
    # Only the pixels can tell: grey pictures are often stored as RGB or with a palette.
    if channels is None and all((x[:, 1:] == x[:, :1]).all() for x in row_chunks(pixels)):
        with (entry / "grey").open("wb") as out:
            out.writelines(x[:, :1].tobytes() for x in row_chunks(pixels))
        (entry / "grey").replace(file)
        pixels = np.memmap(file, np.uint8, "r").reshape(len(captions), 1, size, size)
    described = pixels.shape, captions, digest(pixels, *captions)
    (entry / "images.json").write_text(json.dumps(described))
