"""A folder of captioned images as one memory-mapped array."""

import json
import logging
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path

import numpy as np

from fnlab.core.ranges import require_at_least
from fnlab.data.cache import digest, prepared, row_chunks
from fnlab.data.images.buckets import Buckets, Shape, choose_shapes
from fnlab.data.images.captions import find_images
from fnlab.data.images.files import ImageFile, read_images, upright_size
from fnlab.data.images.packed import find_shards, read_shard
from fnlab.data.workers import parallel_map

FORMAT = 4  # Part of the cache key: raise it when the same files give other pixels.
LARGEST_DEFAULT_SIZE = 32
SIZE_SAMPLE = 1000  # The default size and the shapes are measured on at most this many images.
PACKED_SAMPLE = 256  # Of shards, it is measured on the first images, which wait in memory.
FEW_FILES, FEW_BYTES = 2000, 2**24  # A set within both limits is read without workers.

type ImageSource = Path | list[Path]  # A folder, a table of captions, a shard, or several shards.


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images with captions. Image `i` has the caption `captions[caption_ids[i]]`.

    Attributes:
        pixels: The images' centre squares, uint8 `[N, C, size, size]`.
        caption_ids: int64 `[N]`.
        captions: The distinct captions, sorted.
        digest: A hash of the pixels and the captions, which does not depend on the files' paths.
        shapes: The height and width of each bucket. It is empty if all images are square.
        buckets: The same images, each in the nearest of those shapes.
    """

    pixels: np.ndarray
    caption_ids: np.ndarray
    captions: list[str]
    digest: str
    shapes: Sequence[Shape] = ()
    buckets: Buckets | None = None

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
    max_aspect: float = 1.0,
    shapes: Sequence[Shape] = (),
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
        max_aspect: Above 1, images that are not square are also read in their own shapes, as
            `buckets`. The short side is `size`, and the long one is at most this many times that.
        shapes: The heights and widths of those buckets, if they are not to be chosen from the data.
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
    require_at_least(1, max_aspect=max_aspect)
    shapes = [(height, width) for height, width in shapes]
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
        measured = sample[:: math.ceil(len(sample) / SIZE_SAMPLE)]
        sizes = [upright_size(image) for image in measured]
        side = size or _default_size(sizes, multiple)
        chosen = shapes or choose_shapes(sizes, side, multiple, max_aspect)
        is_quick = len(paths) <= FEW_FILES and sum(x.stat().st_size for x in paths) <= FEW_BYTES
        workers = 0 if num_workers is None and is_quick else num_workers
        buckets, per_job = [] if chosen == [(side, side)] else chosen, min(len(sample) // 32, 128)
        _write_images(entry, images, side, buckets, channels, workers, per_job)

    settings: dict[str, object] = {
        "size": size,
        "channels": channels,
        "multiple": multiple,
        "format": FORMAT,
    }
    settings |= {"max_aspect": max_aspect, "shapes": shapes}
    listed = digest("\0".join(map("\n".join, found.values())))
    try:
        entry = prepared("images", paths, build, captions=listed, **settings)
    except OSError as error:  # Such as a broken link.
        if Path(error.filename or "").absolute() not in {path.absolute() for path in paths}:
            raise
        raise ValueError(f"cannot read the image {error.filename}: {error.strerror}") from None
    described = json.loads((entry / "images.json").read_bytes())
    if not any(described["captions"]):
        name = folder[0] if isinstance(folder, list) else folder
        logging.getLogger(__name__).warning("%s has no captions, so it is unconditional", name)
    squares, *arrays = _mapped(entry, described["files"], described["channels"]).values()
    images = image_set(squares, described["captions"], described["digest"])
    buckets = Buckets(arrays, np.array(described["bucket_ids"])) if arrays else None
    return replace(images, shapes=[tuple(x) for x in described["shapes"]], buckets=buckets)


def _default_size(sizes: list[Shape], multiple: int) -> int:
    side = min(statistics.median_high(map(min, sizes)), LARGEST_DEFAULT_SIZE)
    return math.ceil(side / multiple) * multiple


def _write_images(
    entry: Path,
    images: Iterable[tuple[ImageFile, list[str]]],
    size: int,
    shapes: list[Shape],
    channels: int | None,
    num_workers: int | None,
    per_job: int,
) -> None:
    """Decode each image once, and write its pixels once for each of its captions.

    The file `0` gets the centre squares. Each bucket that is used gets the next number.
    """
    captions, counts = list[str](), deque[int]()
    numbers, bucket_ids = dict[Shape, int](), list[int]()

    def sources() -> Iterator[ImageFile]:
        for image, texts in images:
            captions.extend(texts)
            counts.append(len(texts))
            yield image

    jobs = batched(sources(), max(1, min(per_job, 2**20 // size**2)), strict=False)
    read = partial(read_images, size=size, channels=channels or 3, shapes=shapes)
    with ExitStack() as stack:
        outs = [stack.enter_context((entry / str(i)).open("wb")) for i in range(1 + len(shapes))]
        for square, *shaped in chain.from_iterable(parallel_map(read, jobs, num_workers)):
            count = counts.popleft()
            outs[0].writelines([square.tobytes()] * count)
            for picture in shaped:
                bucket = numbers.setdefault(picture.shape[1:], len(numbers))
                outs[1 + bucket].writelines([picture.tobytes()] * count)
                bucket_ids += [bucket] * count
    files = [(size, size), *numbers]
    channels = channels or _drop_unused_colour(entry, files)
    described = {"files": files, "channels": channels, "shapes": shapes, "captions": captions}
    content = digest(*_mapped(entry, files, channels).values(), *captions)
    described |= {"bucket_ids": bucket_ids, "digest": content}
    (entry / "images.json").write_text(json.dumps(described))


def _drop_unused_colour(entry: Path, files: list[Shape]) -> int:
    """Rewrite RGB files with one channel if all are grey, and return the number of channels.

    Only the pixels can tell: grey pictures are often stored as RGB or with a palette.
    """
    arrays = _mapped(entry, files, 3)
    if any((x[:, 1:] != x[:, :1]).any() for array in arrays.values() for x in row_chunks(array)):
        return 3
    for file, array in arrays.items():
        with (entry / "grey").open("wb") as out:
            out.writelines(x[:, :1].tobytes() for x in row_chunks(array))
        (entry / "grey").replace(file)
    return 1


def _mapped(entry: Path, files: list[Shape], channels: int) -> dict[Path, np.ndarray]:
    """Memory-map the numbered files of pictures, whose heights and widths are listed."""
    paths = {entry / str(i): shape for i, shape in enumerate(files)}
    return {x: np.memmap(x, np.uint8, "r").reshape(-1, channels, *paths[x]) for x in paths}
