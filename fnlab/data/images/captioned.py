"""Loading captioned images or latents as the splits that flow matching trains and validates on."""

import dataclasses
from pathlib import Path

import numpy as np
import torch

from fnlab.data.images.encoders import Encoders
from fnlab.data.images.examples import Examples
from fnlab.data.images.image_set import ImageSet, ImageSource
from fnlab.data.images.latents import LatentSet, synthetic_latents
from fnlab.data.images.parts import find_parts, scored_part
from fnlab.data.images.splits import SPLIT_VERSION, split_rows, split_rows_by_position
from fnlab.data.shapes import draw_shapes

BUILT_IN_SHAPES = 8192


def load_captioned(
    data: str | None,
    val_data: str | None,
    encoders: Encoders,
    *,
    num_samples: int = 50_000,
    num_workers: int | None = None,
    device: torch.device | str = "cpu",
    max_aspect: float = 1.0,
    by_content: bool = True,
    split_version: int = SPLIT_VERSION,
    legacy: bool = False,
) -> tuple[Examples, Examples, Encoders]:
    """Load captioned images or latents, split them by content, and encode them for training.

    Args:
        data: Images as for `load_images`, precomputed latents, `"synthetic"` for generated latents,
            or None for drawn shapes.
        val_data: Separate validation data. By default it is what `find_splits` holds out, or
            else 5% of `data`. No copy of a validation picture is trained on.
        encoders: How pictures and captions become tensors. `Encoders()` fits them to the data.
        num_samples: The number of latents that `"synthetic"` generates.
        num_workers: The number of processes that read images, as for `load_images`.
        device: Where pretrained encoders run.
        max_aspect: Above 1, images keep their shapes, in buckets, as for `load_images`. A batch
            must then come from one of the examples' `groups()`.
        by_content: False gives the split of release 0.1.0, which the runs of that release keep.
        split_version: The version of the split by content that a stored run was started with.
        legacy: Find the captions as that release did, as for `load_images`.

    Returns:
        The training examples, the validation examples, and the encoders with every setting filled
            in.

    Raises:
        ValueError: If the data cannot be read, or nothing is left to train on.

    Example:
        >>> train, val, encoders = load_captioned("synthetic", None, Encoders(), num_samples=40)
        >>> len(train), len(val), train.batch(np.arange(8))["x"].shape
        (38, 2, torch.Size([8, 4, 16, 16]))
    """
    source: ImageSet | LatentSet
    held_out: ImageSource | None = None
    if data is None:
        source = draw_shapes(BUILT_IN_SHAPES, 0, encoders.image_size or 24)
    elif data == "synthetic":
        source = synthetic_latents(num_samples, 0)
    else:
        part, held_out = find_parts(Path(data), legacy)
        source = encoders.read(part, num_workers, legacy=legacy, max_aspect=max_aspect)
    if isinstance(source, ImageSet):
        encoders = dataclasses.replace(encoders, buckets=source.shapes or None)
    if val_data:
        held_out = Path(val_data) if legacy else scored_part(Path(val_data))
    val = encoders.read(held_out, num_workers, source, legacy) if held_out else None
    if not val_data and _has_captions(source) and not _has_captions(val):
        val = None  # A competition's test images have no labels, so they cannot validate.
    if by_content:
        # Generated examples were never compressed: two that look alike are separate draws.
        lossy = data not in (None, "synthetic")
        rows, held = split_rows(source, val, lossy=lossy, version=split_version)
    elif val is None:
        rows, held = split_rows_by_position(source)
    else:
        rows, held = np.arange(len(source)), np.arange(0)
    if val is not None and not len(rows):
        raise ValueError(
            f"every picture of {data} is in the validation data too, so nothing is left "
            "to train on: without separate validation data, a part is held out"
        )
    if not len(rows):
        raise ValueError(f"{data} needs at least 2 different examples, one of them to validate on")
    encoders = encoders if encoders.text_length else encoders.fitted(source, rows, device)
    train = encoders.examples(source, rows, device)
    if val is None:
        return train, dataclasses.replace(train, rows=held), encoders
    return train, _shuffled_examples(val, encoders, device), encoders


def load_examples(
    data: str | Path,
    encoders: Encoders,
    num_workers: int | None = None,
    device: torch.device | str = "cpu",
) -> Examples:
    """Load and encode a set with a run's encoders, in order to score the run on it.

    Args:
        data: Images or precomputed latents. If `find_splits` holds out a part, only that is read.
        encoders: The encoders that `load_captioned` returned for the training data.
        num_workers: The number of processes that read images, as for `load_images`.
        device: Where pretrained encoders run.

    Returns:
        All of the examples, in a fixed random order, so that the first few are a fair sample.

    Raises:
        ValueError: If the data cannot be read.

    Example:
        >>> test = load_examples("photos/test", encoders)  # doctest: +SKIP
    """
    source = encoders.read(scored_part(Path(data)), num_workers)
    return _shuffled_examples(source, encoders, device)


def _has_captions(source: ImageSet | LatentSet | None) -> bool:
    return isinstance(source, ImageSet) and any(source.captions)


def _shuffled_examples(
    source: ImageSet | LatentSet, encoders: Encoders, device: torch.device | str
) -> Examples:
    return encoders.examples(source, np.random.default_rng(0).permutation(len(source)), device)
