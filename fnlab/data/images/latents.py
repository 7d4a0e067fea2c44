"""Precomputed latents with their text embeddings, from files or from a seed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fnlab.core.ranges import require_at_least
from fnlab.data.arrays import load_arrays
from fnlab.data.cache import digest, prepared, row_chunks, save_rows

FORMAT = 1  # Part of the cache key: raise it when the same source gives other arrays.
DTYPES = {"latents": np.float32, "embeddings": np.float32, "mask": np.bool_}
ARCHIVES = (".npz", ".safetensors", ".pt", ".pth")
NUM_FACTORS = 8


@dataclass(frozen=True, eq=False)
class LatentSet:
    """Latents with the text embeddings of their captions, memory-mapped.

    Attributes:
        latents: float32 `[N, C, H, W]`.
        embeddings: float32 `[N, L, D]`.
        mask: bool `[N, L]`, which is true at real tokens.
        digest: A hash of the values, which does not depend on the file's format.
    """

    latents: np.ndarray
    embeddings: np.ndarray
    mask: np.ndarray
    digest: str

    def __len__(self) -> int:
        return len(self.latents)


def is_latents(path: Path | str) -> bool:
    """Whether `path` is meant for `load_latents`, rather than being a folder of images."""
    path = Path(path)
    if path.is_dir():
        return (path / "latents.npy").is_file()
    return path.suffix.lower() in ARCHIVES


def load_latents(path: Path | str) -> LatentSet:
    """Read precomputed latents and text embeddings.

    The arrays are `latents`, `[N, C, H, W]`, and `embeddings`, `[N, L, D]` or `[N, D]`. An optional
    `mask`, `[N, L]`, is 1 at real tokens and 0 at padding.

    Args:
        path: A folder with a `.npy` file for each array, or a `.npz`, `.safetensors` or `.pt` file
            with those keys.

    Returns:
        The arrays, memory-mapped. Any that is not a float32 `.npy` file is converted into the
            cache.

    Raises:
        ValueError: If an array is missing, has the wrong shape, or holds a value that is not
            finite.

    Example:
        >>> load_latents("pairs.safetensors").latents.shape  # doctest: +SKIP
        (50000, 4, 16, 16)
    """
    path = Path(path)
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if not is_latents(path):
        raise ValueError(f"{path} is not a folder with latents.npy, or a {'/'.join(ARCHIVES)} file")

    def build(entry: Path) -> None:
        arrays = _read(path)
        for name, array in arrays.items():
            chunks = _checked_chunks(array, name, path)
            if isinstance(array, np.memmap) and array.dtype == DTYPES[name]:
                for _ in chunks:  # Only check it, since the file can be mapped as it is.
                    pass
            else:
                save_rows(entry / f"{name}.npy", len(array), chunks)
        (entry / "digest").write_text(digest(*_mapped(entry, path)))

    files = list(_npy_files(path).values()) if path.is_dir() else [path]
    return _open(prepared("latents", files, build, format=FORMAT), path)


def synthetic_latents(
    num_samples: int,
    seed: int,
    *,
    channels: int = 4,
    size: int = 16,
    tokens: int = 32,
    dim: int = 64,
) -> LatentSet:
    """Generate latents and text embeddings in which the text explains 90% of a latent's variance.

    Each sample has a few hidden factors. Its tokens are noisy linear functions of them, and its
    latent is their mix of smooth patterns, plus noise. Both have a variance of about 1. The
    functions and patterns are the same for every seed, so another seed gives validation data.

    Args:
        num_samples: The number of pairs.
        seed: Chooses the factors and the noise.
        channels: The number of channels in a latent.
        size: The side of a latent.
        tokens: The number of tokens in an embedding.
        dim: The size of each token.

    Returns:
        The pairs, cached and memory-mapped.

    Raises:
        ValueError: If a size is below 1.

    Example:
        >>> pairs = synthetic_latents(10, seed=0)
        >>> pairs.latents.shape, pairs.embeddings.shape
        ((10, 4, 16, 16), (10, 32, 64))
    """
    shape = {"channels": channels, "size": size, "tokens": tokens, "dim": dim}
    require_at_least(1, num_samples=num_samples, **shape)

    def build(entry: Path) -> None:
        fixed, rng = np.random.default_rng(0), np.random.default_rng([1, seed % 2**64])
        waves = np.cos(np.pi * np.arange(4)[:, None] * (np.arange(size) + 0.5) / size)
        patterns = waves.T @ fixed.standard_normal((NUM_FACTORS, channels, 4, 4)) @ waves
        shared = fixed.standard_normal((NUM_FACTORS, 1, dim))
        views = shared + fixed.standard_normal((NUM_FACTORS, tokens, dim))
        factors = rng.standard_normal((num_samples, NUM_FACTORS), dtype=np.float32)

        def mixes(basis: np.ndarray) -> Iterator[np.ndarray]:
            basis = (basis * np.sqrt(0.9 / NUM_FACTORS / np.mean(basis**2))).astype(np.float32)
            for start in range(0, num_samples, 1024):
                # Unlike BLAS, einsum gives the same bits on any number of threads.
                signal = np.einsum("nk,k...->n...", factors[start : start + 1024], basis)
                yield signal + 0.1**0.5 * rng.standard_normal(signal.shape, dtype=np.float32)

        save_rows(entry / "latents.npy", num_samples, mixes(patterns))
        save_rows(entry / "embeddings.npy", num_samples, mixes(views))
        (entry / "digest").write_text(digest(*_mapped(entry, entry)))

    entry = prepared(
        "latents", [], build, num_samples=num_samples, seed=seed, format=FORMAT, **shape
    )
    return _open(entry, entry)


def _npy_files(folder: Path) -> dict[str, Path]:
    return {name: file for name in DTYPES if (file := folder / f"{name}.npy").is_file()}


def _mapped(entry: Path, source: Path) -> list[np.ndarray]:
    """The three arrays, from the cache entry if they were converted and else from the source."""
    files = _npy_files(source) | _npy_files(entry)
    latents, embeddings, *mask = (np.load(files[n], mmap_mode="r") for n in DTYPES if n in files)
    embeddings = embeddings[:, None] if embeddings.ndim == 2 else embeddings
    return [latents, embeddings, mask[0] if mask else np.ones(embeddings.shape[:2], dtype=bool)]


def _open(entry: Path, source: Path) -> LatentSet:
    latents, embeddings, mask = _mapped(entry, source)
    return LatentSet(latents, embeddings, mask, (entry / "digest").read_text())


def _read(path: Path) -> dict[str, Any]:
    """The arrays or tensors as stored, with their shapes checked."""
    found = {name: load_arrays(file) for name, file in _npy_files(path).items()}
    found = found or load_arrays(path, DTYPES)
    arrays = {name: found[name] for name in DTYPES if isinstance(found, dict) and name in found}
    for name in ("latents", "embeddings", *arrays):
        if not isinstance(arrays.get(name), np.ndarray | torch.Tensor):
            raise ValueError(f"{path} has no array named {name}")
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    latents, embeddings, mask = shapes["latents"], shapes["embeddings"], shapes.get("mask")
    if len(latents) != 4 or 0 in latents:
        raise ValueError(f"{path}: latents must be [N, C, H, W], got {latents}")
    if len(embeddings) not in (2, 3) or 0 in embeddings:
        raise ValueError(f"{path}: embeddings must be [N, L, D] or [N, D], got {embeddings}")
    if latents[0] != embeddings[0]:
        raise ValueError(f"{path} has {latents[0]} latents but {embeddings[0]} embeddings")
    expected = [embeddings[0], embeddings[1] if len(embeddings) == 3 else 1]
    if mask not in (None, expected):
        raise ValueError(f"{path}: mask must be {expected} like the embeddings, got {mask}")
    return arrays


def _checked_chunks(array: Any, name: str, path: Path) -> Iterator[np.ndarray]:
    start = 0
    for chunk in row_chunks(array):
        if isinstance(chunk, torch.Tensor):  # NumPy has no bfloat16.
            chunk = (chunk.float() if chunk.is_floating_point() else chunk).detach().numpy()
        if chunk.dtype.kind not in ("biuf" if name == "mask" else "f"):
            raise ValueError(f"{path}: {name} must hold floats, got {chunk.dtype}")
        values = chunk.astype(np.float32, copy=False)
        good = (values == 0) | (values == 1) if name == "mask" else np.isfinite(values)
        if not good.all():
            row = start + good.reshape(len(good), -1).all(1).argmin()
            fault = "other than 0 and 1" if name == "mask" else "that is not finite"
            raise ValueError(f"{path}: {name}[{row}] holds a value {fault}")
        start += len(chunk)
        yield values.astype(DTYPES[name], copy=False)
