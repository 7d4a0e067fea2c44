"""Reading an image file as a square of 8-bit pixels."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


@dataclass(frozen=True)
class PackedImage:
    """The bytes of an image file that lies within a shard, and its place there."""

    place: str
    data: bytes

    def __str__(self) -> str:
        return self.place


type ImageFile = Path | PackedImage


def short_side(path: ImageFile) -> int:
    """The smaller of width and height, from the header alone."""
    with _opened(path) as image:
        return min(image.size)


def read_image(path: ImageFile, size: int, grey: bool = False) -> np.ndarray:
    """Read uint8 `[1 or 3, size, size]`: the centre square, turned upright and laid on white."""
    with _opened(path) as image:
        image.draft(None, (2 * size, 2 * size))  # A JPEG decodes at down to 1/8 scale.
        ImageOps.exif_transpose(image, in_place=True)
        square = _centre_square(_opaque(_eight_bit(image)), size)
        pixels = np.asarray(square.convert("L") if grey else square)
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def read_images(paths: Iterable[ImageFile], size: int, channels: int) -> list[bytes]:
    """The pixels of each image as `read_image` gives them, with grey spread over all channels."""
    shape = channels, size, size
    return [np.broadcast_to(read_image(x, size, channels == 1), shape).tobytes() for x in paths]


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


def _centre_square(image: Image.Image, size: int) -> Image.Image:
    if image.size == (size, size):
        return image
    side = min(image.size)
    # Whole-pixel corners keep an image that needs only cropping sharp.
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = image.crop((left, top, left + side, top + side))
    return square.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=3)
