"""Images or latents that are given in memory, as files that `--data` reads."""

import json
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file
from torch.utils.data import Subset

EXPECTED = "give images as (image, caption) pairs, or latents as a dict of latents and embeddings"


def write_images(data: Any, folder: Path) -> Path:
    """Write `(image, caption)` pairs as a captioned folder, or a dict of arrays as latents.

    A torchvision dataset is such a sequence of pairs, and its `classes` name its labels.
    """
    if isinstance(data, Mapping):
        try:
            arrays = {name: torch.as_tensor(x).detach().cpu().clone() for name, x in data.items()}
        except ValueError, TypeError, RuntimeError:
            raise ValueError(f"{EXPECTED}: this dict holds more than arrays of numbers") from None
        save_file(
            {name: x.contiguous() for name, x in arrays.items()},
            path := folder / "latents.safetensors",
        )
        return path
    if isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise ValueError(f"{EXPECTED}, not a {type(data).__name__}")
    (path := folder / "images").mkdir()
    pairs = data if isinstance(data, Iterable) else (data[i] for i in range(len(data)))
    classes = _classes(data)
    with (path / "metadata.jsonl").open("w", encoding="ascii") as metadata:
        for i, pair in enumerate(pairs):
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise ValueError(f"{EXPECTED}: item {i} is a {type(pair).__name__}")
            as_picture(pair[0], f"image {i}").save(path / f"{i:08}.png", compress_level=1)
            caption = _caption(pair[1], classes)
            print(json.dumps({"file_name": f"{i:08}.png", "text": caption}), file=metadata)
    return path


def _classes(dataset: Any) -> Any:
    """The names of a dataset's labels. A `Subset`, as from `random_split`, has its parent's."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return getattr(dataset, "classes", None)


def _caption(label: Any, classes: Any) -> Any:
    label = label.tolist() if isinstance(label, torch.Tensor | np.ndarray | np.generic) else label
    return classes[label] if classes is not None and isinstance(label, Integral) else label


def as_picture(image: Any, name: str) -> Image.Image:
    """A PIL image or a file as it is. An array has channels last or first, as bytes or 0 to 1."""
    if isinstance(image, str | os.PathLike):
        with Image.open(Path(image).expanduser()) as opened:
            return as_picture(opened, name)
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        if image.mode == "F":  # PNG has no floats, so these are checked as an array's are.
            return as_picture(np.asarray(upright), name)
        return upright.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV") else upright
    if isinstance(image, torch.Tensor):
        pixels = (image.float() if image.is_floating_point() else image).numpy(force=True)
        channels_first = pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4)
    else:
        pixels = np.asarray(image)
        channels_first = pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4)
    pixels = np.moveaxis(pixels, 0, -1) if channels_first else pixels
    is_picture = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in (1, 3, 4))
    if not (is_picture and pixels.size and pixels.dtype.kind in "biuf"):
        raise ValueError(f"{name} is not a PIL image, or an array with 1, 3 or 4 channels")
    white = 255 if pixels.dtype.kind in "iu" else 1
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise ValueError(
            f"{name} has values from {pixels.min():.3g} to {pixels.max():.3g}: give "
            "integers from 0 to 255, or floats from 0 to 1"
        )
    pixels = np.rint(pixels * (255 / white)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
