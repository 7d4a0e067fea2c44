"""Captioned images or latents as flow-matching batches, and the encoders that make them."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from fnlab.data.folders import SAMPLE_MARK
from fnlab.data.images.caption_embeddings import embed_captions
from fnlab.data.images.codecs import Codec, encode_images, load_codec
from fnlab.data.images.files import to_image
from fnlab.data.images.image_set import ImageSet, ImageSource, load_images
from fnlab.data.images.latents import LatentSet, is_latents, load_latents, synthetic_latents
from fnlab.data.images.parts import find_parts, scored_part
from fnlab.data.images.pretrained import full_name
from fnlab.data.images.splits import split_rows, split_rows_by_position
from fnlab.data.images.vocabulary import NO_WORDS, Vocabulary
from fnlab.data.shapes import draw_shapes

SCALE_SAMPLE = 1024  # The scale of precomputed latents is measured on this many.
BUILT_IN_SHAPES = 8192
VAE_IMAGE_SIZE = 128


@dataclass(frozen=True, eq=False)
class Examples:
    """One split of a set of captioned images or latents, encoded for training.

    The arrays cover the whole set, and `rows` lists the part that belongs to this split.

    Attributes:
        x: uint8 pixels or float latents, `[N, C, H, W]`.
        text: Each distinct caption as word ids, `[captions, L]`, or embeddings, `[captions, L, D]`.
        mask: bool `[captions, L]`, which is true at real tokens.
        caption_ids: For each row of `x`, its row in `text`.
        rows: The rows of `x` that are in this split.
        captions: The distinct captions as text. It is empty for precomputed embeddings.
        digest: A hash of the whole set's content.
        scale: Latents are divided by this.
    """

    x: np.ndarray
    text: np.ndarray
    mask: np.ndarray
    caption_ids: np.ndarray
    rows: np.ndarray
    captions: Sequence[str]
    digest: str
    scale: float

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: np.ndarray) -> dict[str, Any]:
        """The flow-matching batch of the examples at `indices`, which are below `len(self)`."""
        rows = self.rows[indices]
        x, ids = torch.from_numpy(self.x[rows]), self.caption_ids[rows]
        condition = {"text": torch.tensor(self.text[ids]), "mask": torch.tensor(self.mask[ids])}
        x = Codec().encode(x) if x.dtype == torch.uint8 else x / self.scale
        return {"x": x, "condition": condition}

    def some_captions(self, count: int) -> list[str]:
        """Up to `count` distinct captions, spaced evenly in alphabetical order."""
        ids = np.unique(self.caption_ids[self.rows]).tolist() if self.captions else []
        count = min(count, len(ids))
        return [self.captions[ids[(2 * i + 1) * len(ids) // (2 * count)]] for i in range(count)]


@dataclass(frozen=True, kw_only=True)
class Encoders:
    """The settings by which a run's pictures and captions become tensors. A run saves them as JSON.

    `load_captioned` fills in whatever is left as None from the training data.

    Attributes:
        vae: `"pixels"`, or the name or folder of an autoencoder, as for `load_codec`.
        text_encoder: The name or folder of a pretrained text encoder, as for `embed_captions`. With
            None, captions become word ids for an encoder that the model learns.
        image_size: The side that images are resized to.
        channels: 1 for grey, or 3 for colour.
        words: The vocabulary, if there is no pretrained text encoder.
        text_length: The number of tokens in a caption, with its padding.
        scale: Precomputed latents are divided by this.
        version: None in a run of release 0.1.0, which goes on encoding as that release did.

    Example:
        >>> ids, mask = Encoders(words=["red", "fox"], text_length=3).text(["a red fox"])
        >>> ids.tolist(), mask.tolist()
        ([[1, 2, 0]], [[True, True, False]])
    """

    vae: str = "pixels"
    text_encoder: str | None = None
    image_size: int | None = None
    channels: int | None = None
    words: Sequence[str] = ()
    text_length: int | None = None
    scale: float = 1.0
    version: int | None = 2

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **changes: Any) -> Self:
        """The encoders that a run's `config.json` records, with any fields changed."""
        return cls(**{"version": None, **config["encoders"], **changes})

    @property
    def is_legacy(self) -> bool:
        return self.version is None

    @cached_property
    def codec(self) -> Codec:
        return load_codec(self.vae, legacy=self.is_legacy)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.words, self.text_length or 0)

    def text(
        self, captions: Sequence[str], device: torch.device | str = "cpu"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Encode captions as word ids or embeddings, with a mask. An empty one is all masked."""
        if self.text_encoder:
            text, mask = embed_captions(
                self.text_encoder,
                captions,
                length=self.text_length,
                device=device,
                legacy=self.is_legacy,
            )
            return text, mask & np.array([bool(caption.strip()) for caption in captions])[:, None]
        ids = self.vocabulary.encode(captions)
        return ids, ids > 0

    def check_prompt(self, prompt: str) -> None:
        """Refuse a prompt that has no known word, and warn about words that will be ignored."""
        if self.text_encoder or not prompt.strip():
            return
        if not self.words:
            raise ValueError(
                "this run learned from precomputed embeddings, so it cannot read words: give "
                "--embeddings, or the --text_encoder that made them"
            )
        if self.vocabulary.words == NO_WORDS:
            raise ValueError("this run learned from images without captions: leave out the prompt")
        if not self.vocabulary.encode([prompt]).any():
            known = ", ".join(self.words[:20])
            raise ValueError(f"no word of {prompt!r} was in the captions, which have: {known}")
        if unknown := self.vocabulary.unknown(prompt):
            logging.getLogger(__name__).warning("not in the captions: %s", ", ".join(unknown))

    def pictures(self, x: Tensor) -> np.ndarray:
        """Decode samples to uint8 `[B, 1 or 3, H, W]`.

        Latents that have no autoencoder are shown by their first channels.
        """
        pixels = self.codec.decode(x.cpu() * self.scale).numpy()
        return pixels[:, : 3 if pixels.shape[1] >= 3 else 1]

    def save(self, batches: Iterable[Tensor], folder: Path) -> None:
        """Write each sample as a numbered PNG, without replacing any file that is there.

        Latents that have no autoencoder are also written as `.npy` files.
        """
        folder.mkdir(parents=True, exist_ok=True)
        paths = (folder / f"sample_{i:04}.png" for i in itertools.count())
        free = (p for p in paths if not any(map(os.path.lexists, (p, p.with_suffix(".npy")))))
        header = PngInfo()
        header.add_text("Software", SAMPLE_MARK)
        for batch in batches:
            for x, pixels, path in zip(batch.cpu(), self.pictures(batch), free, strict=False):
                with path.open("xb") as file:  # Another command may have taken the name since.
                    to_image(pixels).save(file, "PNG", pnginfo=header)
                if self.vae == "pixels" and not self.image_size:
                    with path.with_suffix(".npy").open("xb") as file:
                        np.save(file, x.numpy() * self.scale)

    def read(
        self,
        data: ImageSource | str,
        num_workers: int | None = None,
        like: ImageSet | LatentSet | None = None,
        legacy: bool = False,
    ) -> ImageSet | LatentSet:
        """Load images or latents. Images get the size and channels of `like`, if it is given."""
        if not isinstance(data, list) and is_latents(data):
            return load_latents(data)
        factor = self.codec.factor
        size = self.image_size or (VAE_IMAGE_SIZE if factor > 1 else None)
        channels = self.channels
        if isinstance(like, ImageSet):
            channels, size = like.pixels.shape[1:3]
        return load_images(
            data,
            size=size,
            channels=channels,
            multiple=factor,
            num_workers=num_workers,
            legacy=legacy,
        )

    def fitted(
        self, source: ImageSet | LatentSet, rows: np.ndarray, device: torch.device | str = "cpu"
    ) -> Self:
        """Return a copy whose open settings are filled in from the training `rows` of `source`."""
        encoder = self.text_encoder and full_name(self.text_encoder)
        found: dict[str, Any] = {"vae": self.codec.name, "text_encoder": encoder}
        if isinstance(source, LatentSet):
            rms = np.sqrt(np.square(source.latents[rows[:SCALE_SAMPLE]], dtype=float).mean())
            found |= {"text_length": source.mask.shape[1], "scale": float(f"{rms or 1:.2g}")}
            return dataclasses.replace(self, **found)
        found |= {"image_size": source.pixels.shape[-1], "channels": source.pixels.shape[1]}
        if encoder and not any(source.captions):
            raise ValueError("the images have no captions to encode: leave out --text_encoder")
        if encoder:
            found["text_length"] = self.text(source.captions, device)[1].shape[1]
        else:
            seen = Vocabulary.build(source.captions[i] for i in np.unique(source.caption_ids[rows]))
            found |= {"words": seen.words, "text_length": seen.length}
        return dataclasses.replace(self, **found)

    def examples(
        self, source: ImageSet | LatentSet, rows: np.ndarray, device: torch.device | str = "cpu"
    ) -> Examples:
        """Encode the pictures and captions of `source`, as a split that holds its `rows`."""
        if isinstance(source, LatentSet):
            arrays = source.latents, source.embeddings, source.mask, np.arange(len(source))
            return Examples(*arrays, rows, (), source.digest, self.scale)
        codec = self.codec if str(device) == "cpu" else load_codec(self.vae, device, self.is_legacy)
        x, (text, mask) = encode_images(source, codec), self.text(source.captions, device)
        return Examples(
            x, text, mask, source.caption_ids, rows, source.captions, source.digest, self.scale
        )


def load_captioned(
    data: str | None,
    val_data: str | None,
    encoders: Encoders,
    *,
    num_samples: int = 50_000,
    num_workers: int | None = None,
    device: torch.device | str = "cpu",
    by_content: bool = True,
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
        by_content: False gives the split of release 0.1.0, which the runs of that release keep.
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
        source = encoders.read(part, num_workers, legacy=legacy)
    if val_data:
        held_out = Path(val_data) if legacy else scored_part(Path(val_data))
    val = encoders.read(held_out, num_workers, source, legacy) if held_out else None
    if not val_data and _has_captions(source) and not _has_captions(val):
        val = None  # A competition's test images have no labels, so they cannot validate.
    if by_content:
        # Generated examples were never compressed: two that look alike are separate draws.
        rows, held = split_rows(source, val, lossy=data not in (None, "synthetic"))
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
