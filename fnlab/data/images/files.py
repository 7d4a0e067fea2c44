"""Reading an image file as 8-bit pixels of a given shape."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fnlab.data.images.buckets import Shape, nearest_shape

TURNED_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap height and width.


@dataclass(frozen=True)
class PackedImage:
    """The bytes of an image file that lies within a shard, and its place there."""

    place: str
    data: bytes

    def __str__(self) -> str:
        return self.place


type ImageFile = Path | PackedImage


def upright_size(path: ImageFile) -> Shape:
    """The height and width of an image once it is turned upright, from the header alone."""
    with _opened(path) as image:
        # PNG's own `getexif` decodes all the pixels, and TIFF reports its upright size already.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        is_turned = orientation in TURNED_SIDEWAYS and image.format != "TIFF"
        return image.size if is_turned else (image.height, image.width)


def read_image(path: ImageFile, size: int | Shape, grey: bool = False) -> np.ndarray:
    """Read uint8 `[1 or 3, height, width]`: the image's centre, upright and laid on white."""
    shape = (size, size) if isinstance(size, int) else size
    with _upright(path, min(shape)) as image:
        return _centre(image, shape, grey)


def read_images(
    paths: Iterable[ImageFile], size: int, channels: int, shapes: Sequence[Shape] = ()
) -> list[list[np.ndarray]]:
    """Each image's centre square, and then the image in the nearest of `shapes`, if there are any.

    Grey is spread over all channels.
    """

    def read(path: ImageFile) -> list[np.ndarray]:
        with _upright(path, size) as image:
            nearest = [nearest_shape((image.height, image.width), shapes)] if shapes else []
            forms = (_centre(image, shape, channels == 1) for shape in [(size, size), *nearest])
            return [np.broadcast_to(x, (channels, *x.shape[1:])) for x in forms]

    return [read(path) for path in paths]


def to_image(pixels: np.ndarray) -> Image.Image:
    """uint8 [1 or 3, height, width] as a picture."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


@contextmanager
def _opened(path: ImageFile) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(path.data) if isinstance(path, PackedImage) else path) as image:
            yield image
    except Image.UnidentifiedImageError:
        raise ValueError(f"cannot read the image {path}: damaged, or an unknown format") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ValueError(f"cannot read the image {path}: {error}") from None


@contextmanager
def _upright(path: ImageFile, short_side: int) -> Iterator[Image.Image]:
    with _opened(path) as image:
        image.draft(None, (2 * short_side, 2 * short_side))  # A JPEG decodes at down to 1/8 scale.
        ImageOps.exif_transpose(image, in_place=True)
        yield _opaque(_eight_bit(image))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit and float grey images, which Pillow's own conversion would clip at 255."""
    if image.mode[0] not in "IF":
        return image
    white = 1 if image.mode == "F" else 65535
    values = np.asarray(image, dtype=np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not between 0 and {white}")
    scaled = np.rint(values * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        scaled[values == image.info["transparency"]] = 255
    return Image.fromarray(scaled)


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        image = Image.new("RGB", rgba.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _centre(image: Image.Image, shape: Shape, grey: bool) -> np.ndarray:
    """Crop the largest centre that has the aspect ratio of `shape`, and resize it to that."""
    if image.size != shape[::-1]:
        scale = min(image.height / shape[0], image.width / shape[1])
        # Whole-pixel corners keep an image that needs only cropping sharp.
        height, width = (max(1, round(scale * side)) for side in shape)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
        image = image.resize(shape[::-1], Image.Resampling.BICUBIC, reducing_gap=3)
    pixels = np.asarray(image.convert("L") if grey else image)
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
