"""Converting between 8-bit pixels and the space in which a model generates."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnlab.core.extras import require
from fnlab.data.cache import prepared, save_rows
from fnlab.data.images.buckets import Buckets
from fnlab.data.images.image_set import ImageSet
from fnlab.data.images.pretrained import full_name, loading, model_files, require_weights
from fnlab.loop.console import duration, progress

# An autoencoder's activations take a few kilobytes a pixel. A CPU is fastest on small batches.
PIXELS_PER_BATCH, PIXELS_PER_CPU_BATCH = 2**17, 2**14
LONG_WAIT_SECONDS = 20


@dataclass(frozen=True)
class Codec:
    """Scales pixels to [-1, 1], and then passes them through an autoencoder if there is one.

    Attributes:
        name: `"pixels"`, or the autoencoder's name or folder.
        factor: An image's side divided by its latent's.
        vae: A diffusers `AutoencoderKL`, or None.
        legacy: Whether to ignore `latents_mean` and `latents_std`, as release 0.1.0 did.
    """

    name: str = "pixels"
    factor: int = 1
    vae: Any = None
    legacy: bool = False

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode uint8 `[B, C, H, W]` as float32, on the autoencoder's device if there is one."""
        x = pixels.float() / 127.5 - 1
        if self.vae is None:
            return x
        if x.shape[-2] % self.factor or x.shape[-1] % self.factor:
            sides = f"{x.shape[-1]}x{x.shape[-2]}"
            raise ValueError(f"{self.name} needs sides divisible by {self.factor}, got {sides}")
        config = self.vae.config
        if x.shape[1] not in (1, config.in_channels):
            raise ValueError(f"{self.name} takes {config.in_channels} channels, got {x.shape[1]}")
        x = x.to(self.vae.device).expand(-1, config.in_channels, -1, -1)
        mean = torch.cat([self.vae.encode(part).latent_dist.mean for part in _batches(x, 1)])
        shift, scale = self._shift_and_scale()
        return ((mean - shift) * scale).contiguous()

    def decode(self, latents: Tensor) -> Tensor:
        """Undo `encode`, clipping to uint8. An RGB autoencoder gives RGB for a grey image too."""
        x = latents.detach().float()
        if self.vae is not None:
            config = self.vae.config
            if x.shape[1] != config.latent_channels:
                raise ValueError(
                    f"{self.name} decodes {config.latent_channels} channels, got {x.shape[1]}"
                )
            shift, scale = self._shift_and_scale()
            x = x.to(self.vae.device) / scale + shift
            x = torch.cat([self.vae.decode(part).sample for part in _batches(x, self.factor)])
        return ((x.nan_to_num() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)

    def _shift_and_scale(self) -> tuple[Tensor | float, Tensor | float]:
        """A model sees `(latents - shift) * scale`.

        As in diffusers' pipelines, `latents_mean` and `latents_std` count only when both are set,
        and then the mean takes the place of `shift_factor`.
        """
        config = self.vae.config
        if self.legacy or config.latents_mean is None or config.latents_std is None:
            return config.shift_factor or 0, config.scaling_factor
        mean, std = (
            torch.tensor(values, device=self.vae.device).view(-1, 1, 1)
            for values in (config.latents_mean, config.latents_std)
        )
        if {len(mean), len(std)} - {1, config.latent_channels} or not std.all():
            raise ValueError(
                f"{self.name} needs a latents_mean and a nonzero latents_std for each of its "
                f"{config.latent_channels} channels"
            )
        return mean, config.scaling_factor / std


def load_codec(name: Path | str, device: torch.device | str = "cpu", legacy: bool = False) -> Codec:
    """Load a codec, which converts between pixels and what a model generates.

    Args:
        name: `"pixels"` for the lossless codec, or the Hugging Face name or folder of a diffusers
            `AutoencoderKL`, or of a pipeline that has one.
        device: Where the autoencoder runs.
        legacy: Ignore `latents_mean` and `latents_std`, for runs of release 0.1.0.

    Returns:
        A codec with `encode` and `decode`. An autoencoder's latent is its posterior mean, shifted
            and scaled as in diffusers' pipelines.

    Raises:
        ValueError: If the autoencoder cannot be loaded.

    Example:
        >>> load_codec("pixels").encode(torch.tensor([[[[0, 255]]]], dtype=torch.uint8))
        tensor([[[[-1.,  1.]]]])
    """
    if name == "pixels":
        return Codec()
    name, diffusers = full_name(name), require("diffusers")
    with loading(diffusers, "autoencoder", name):
        model, subfolder = diffusers.AutoencoderKL, None
        try:
            config = model.load_config(name)
        except OSError:  # A whole pipeline has no config.json at its top.
            subfolder = "vae"
            config = model.load_config(name, subfolder=subfolder)
        if config.get("_class_name") != "AutoencoderKL":
            raise ValueError("it is not a diffusers AutoencoderKL")
        vae, info = model.from_pretrained(name, subfolder=subfolder, output_loading_info=True)
        require_weights(info["missing_keys"])
    factor = 2 ** (len(vae.config.block_out_channels) - 1)
    vae.to(device, memory_format=torch.channels_last)  # Its convolutions are faster in that layout.
    return Codec(name, factor, vae.eval().requires_grad_(False), legacy)


def encode_images(images: ImageSet, codec: Codec) -> np.ndarray | Buckets:
    """Cached, memory-mapped float32 latents, which are in buckets if the images are.

    The pixel codec gives the images themselves, still uint8, for `codec.encode` to scale a batch
    at a time.
    """
    if codec.vae is None:
        return images.buckets or images.pixels
    if images.buckets is None:
        return _encode([images.pixels], images.digest, codec)
    arrays = images.buckets.arrays
    encoded = [
        _encode(arrays[i:], f"{images.digest} {x.shape}", codec) for i, x in enumerate(arrays)
    ]
    return Buckets(encoded, images.buckets.ids)


def _encode(waiting: Sequence[np.ndarray], digest: str, codec: Codec) -> np.ndarray:
    """Encode the first of the arrays. The others count in the estimate of the wait."""

    def build(entry: Path) -> None:
        save_rows(entry / "latents.npy", len(waiting[0]), _encode_with_progress(waiting, codec))

    settings = {"name": codec.name, "images": digest, "legacy": codec.legacy, "format": 2}
    entry = prepared("encoded", model_files(codec.name), build, **settings)
    return np.load(entry / "latents.npy", mmap_mode="r")


def _encode_with_progress(waiting: Sequence[np.ndarray], codec: Codec) -> Iterator[np.ndarray]:
    """Batches of latents. A long wait is announced after the second, since the first is slower."""
    pixels, count = waiting[0], sum(map(len, waiting))
    rows = max(1, PIXELS_PER_BATCH // pixels[0, 0].size)
    with progress(len(pixels)) as show:
        for first in range(0, len(pixels), rows):
            show(first, None)
            start, part = time.perf_counter(), pixels[first : first + rows]
            yield codec.encode(torch.tensor(part)).cpu().numpy()
            seconds = (time.perf_counter() - start) * sum(x.size for x in waiting) / part.size
            if first == rows and seconds > LONG_WAIT_SECONDS:
                message = "%s images are left to encode, which takes about %s and is cached"
                logging.getLogger(__name__).warning(message, f"{count:,}", duration(seconds))


def _batches(x: Tensor, factor: int) -> tuple[Tensor, ...]:
    pixels = PIXELS_PER_CPU_BATCH if x.is_cpu else PIXELS_PER_BATCH
    return x.split(max(1, pixels // (x.shape[-2] * x.shape[-1] * factor**2)))
