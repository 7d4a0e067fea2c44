"""Reading what a user gives `sample`: prompts, a size, and a picture to edit with its mask."""

import io
import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fnlab.data.images.buckets import Shape, nearest_shape
from fnlab.data.images.encoders import Encoders
from fnlab.data.images.files import ImageFile, PackedImage, read_image, upright_size
from fnlab.data.tables.files import naming_errors, open_text
from fnlab.train.iris.in_memory import as_picture
from fnlab.train.values import checked_path

DEFAULT_STRENGTH = 0.6


def list_prompts(prompt: object, prompts: object) -> list[str]:
    """The one prompt, or else those in a list or on the lines of a file that are not blank."""
    if not isinstance(prompt, str):
        kind = type(prompt).__name__
        raise ValueError(f"the prompt must be one string, got a {kind}: give several as prompts=")
    if prompts is None:
        return [prompt]
    if prompt:
        raise ValueError("give either a prompt or prompts, not both")
    if isinstance(prompts, str | os.PathLike):
        path = Path(checked_path("prompts", prompts))
        with naming_errors(path), open_text(path) as file:
            listed = [line.strip() for line in file if line.strip()]
        if not listed:
            raise ValueError(f"{path} holds no prompts")
        return listed
    listed = list(prompts) if isinstance(prompts, Iterable) else []
    if not listed or not all(isinstance(x, str) for x in listed):
        raise ValueError("prompts must be a file, or a list of one or more strings")
    return listed


def parse_size(size: str | tuple[int, int] | None, encoders: Encoders) -> Shape | None:
    """The height and width that `"WIDTHxHEIGHT"` or `(width, height)` asks for."""
    if size is None:
        return None
    if not encoders.shapes:
        raise ValueError("this run learned from precomputed latents, so it has only one size")
    known = {f"{width}x{height}": (height, width) for height, width in encoders.shapes}
    name = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size).lower()
    if name not in known:
        raise ValueError(
            f"the size must be one that the run learned, {', '.join(known)}: got {name}"
        )
    return known[name]


@dataclass(frozen=True, kw_only=True)
class InpaintingEncoders(Encoders):
    """Decodes samples with the kept pixels put back, since an autoencoder would change them."""

    original: np.ndarray
    redrawn: np.ndarray

    def pictures(self, x: Tensor) -> np.ndarray:
        return np.where(self.redrawn, super().pictures(x), self.original)


@dataclass(frozen=True)
class Edit:
    """A picture to start from.

    Attributes:
        encoders: The encoders that decode the edited samples.
        options: The arguments that `IrisPipeline.latents` needs for the edit.
    """

    encoders: Encoders
    options: dict[str, Any]

    @classmethod
    def read(
        cls, image: Any, mask: Any, strength: float | None, encoders: Encoders, shape: Shape | None
    ) -> Self:
        """Crop and scale a picture and its mask to `shape`, or to the run's nearest one."""
        if not encoders.shapes:
            raise ValueError("this run learned from precomputed latents, so it cannot edit images")
        file = _as_file(image, "the image")
        shape = shape or nearest_shape(upright_size(file), encoders.shapes)
        pixels = read_image(file, shape, grey=encoders.channels == 1)
        pixels = np.broadcast_to(pixels, (encoders.channels or 3, *shape))
        start = encoders.codec.encode(torch.tensor(pixels)[None]) / encoders.scale
        if strength is None:
            strength = DEFAULT_STRENGTH if mask is None else 1.0
        options = {"shape": start.shape[1:], "start": start, "strength": strength}
        if mask is None:
            return cls(encoders, options)
        redrawn = _read_mask(_as_file(mask, "the mask"), upright_size(file), shape)
        covered = F.max_pool2d(torch.tensor(redrawn)[None].float(), encoders.codec.factor)
        pasting = InpaintingEncoders(**asdict(encoders), original=pixels, redrawn=redrawn)
        return cls(pasting, options | {"mask": covered.bool()})


def _as_file(image: Any, name: str) -> ImageFile:
    """A picture in memory becomes a PNG, so that it is read exactly as a file is."""
    if isinstance(image, str | os.PathLike):
        return Path(checked_path(name, image))
    file = io.BytesIO()
    as_picture(image, name).save(file, "PNG", compress_level=0)
    return PackedImage("in memory", file.getvalue())


def _read_mask(file: ImageFile, image_size: Shape, shape: Shape) -> np.ndarray:
    """bool `[1, height, width]`, which is true where the mask is light or transparent."""
    height, width = upright_size(file)
    if not math.isclose(width / height, image_size[1] / image_size[0], rel_tol=0.02):
        raise ValueError(
            f"the mask is {width}x{height} and the image is {image_size[1]}x{image_size[0]}: "
            "they must have the same proportions"
        )
    redrawn = read_image(file, shape, grey=True) >= 128
    if redrawn.all() or not redrawn.any():
        raise ValueError(
            f"at {shape[1]}x{shape[0]} pixels, the mask marks {'all' if redrawn.any() else 'none'} "
            "of the image: make it white where to redraw, and black elsewhere"
        )
    return redrawn
