"""How a run's pictures and captions become tensors, and how its samples become pictures."""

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
from fnlab.data.images.buckets import Shape
from fnlab.data.images.caption_embeddings import embed_captions
from fnlab.data.images.codecs import Codec, encode_images, load_codec
from fnlab.data.images.examples import Examples
from fnlab.data.images.files import to_image
from fnlab.data.images.image_set import ImageSet, ImageSource, load_images
from fnlab.data.images.latents import LatentSet, is_latents, load_latents
from fnlab.data.images.pretrained import full_name
from fnlab.data.images.vocabulary import NO_WORDS, Vocabulary

SCALE_SAMPLE = 1024  # The scale of precomputed latents is measured on this many.
VAE_IMAGE_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class Encoders:
    """The settings by which a run's pictures and captions become tensors. A run saves them as JSON.

    `load_captioned` fills in whatever is left as None from the training data.

    Attributes:
        vae: `"pixels"`, or the name or folder of an autoencoder, as for `load_codec`.
        text_encoder: The name or folder of a pretrained text encoder, as for `embed_captions`. With
            None, captions become word ids for an encoder that the model learns.
        image_size: The short side that images are resized to.
        buckets: The heights and widths of the images, commonest first. None means all are square.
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
    buckets: Sequence[Shape] | None = None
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

    @property
    def shapes(self) -> list[Shape]:
        """The heights and widths of the images, square or not. Precomputed latents have none."""
        square = [(self.image_size, self.image_size)] if self.image_size else []
        return [(height, width) for height, width in self.buckets or square]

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

    def save(
        self, batches: Iterable[Tensor], folder: Path, prompts: Iterable[str] = ()
    ) -> list[Path]:
        """Write each sample as a numbered PNG, without replacing any file that is there.

        Each file's header records its entry of `prompts`. Latents that have no autoencoder are also
        written as `.npy` files. Returns the paths of the PNGs.
        """
        folder.mkdir(parents=True, exist_ok=True)
        paths = (folder / f"sample_{i:04}.png" for i in itertools.count())
        free = (p for p in paths if not any(map(os.path.lexists, (p, p.with_suffix(".npy")))))
        written, prompts = [], iter(prompts)
        for batch in batches:
            for x, pixels, path in zip(batch.cpu(), self.pictures(batch), free, strict=False):
                header = PngInfo()
                header.add_text("Software", SAMPLE_MARK)
                if prompt := next(prompts, ""):
                    header.add_itxt("Description", prompt.encode(errors="replace").decode())
                with path.open("xb") as file:  # Another command may have taken the name since.
                    to_image(pixels).save(file, "PNG", pnginfo=header)
                if self.vae == "pixels" and not self.image_size:
                    with path.with_suffix(".npy").open("xb") as file:
                        np.save(file, x.numpy() * self.scale)
                written.append(path)
        return written

    def read(
        self,
        data: ImageSource | str,
        num_workers: int | None = None,
        like: ImageSet | LatentSet | None = None,
        legacy: bool = False,
        max_aspect: float = 1.0,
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
            max_aspect=max_aspect,
            shapes=self.buckets or (),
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
        encoded = x, text, mask, source.caption_ids
        return Examples(*encoded, rows, source.captions, source.digest, self.scale, source.pixels)
