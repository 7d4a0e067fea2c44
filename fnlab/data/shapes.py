"""Built-in image data: drawn shapes with captions, and a classifier that reads a caption back."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from fnlab.core.ranges import require_at_least
from fnlab.data.images.image_set import ImageSet, image_set

BACKGROUND = np.array([24, 24, 32], dtype=np.float32)
COLOURS = {
    "red": (230, 50, 50),
    "green": (50, 200, 70),
    "blue": (60, 100, 245),
    "yellow": (245, 220, 50),
    "purple": (190, 70, 220),
    "white": (240, 240, 240),
}
SHAPES = ("circle", "square", "triangle", "cross")
# Centres (x, y), the radius and the jitter are fractions of the side.
PLACES = {
    "top left": (0.3, 0.3),
    "top right": (0.7, 0.3),
    "bottom left": (0.3, 0.7),
    "bottom right": (0.7, 0.7),
    "middle": (0.5, 0.5),
}
RADIUS, JITTER = (0.19, 0.24), 0.03

_PARTS = {" ".join(parts): parts for parts in product(COLOURS, SHAPES, PLACES)}
HELD_OUT = tuple(
    f"{list(COLOURS)[i // 2]} {SHAPES[i % 4]} {list(PLACES)[i % 5]}" for i in range(12)
)
"""Captions that are never drawn for training: two for each colour and three for each shape. No two
share a pair of parts, so training shows every pair, and only the whole combination is new."""
SEEN = tuple(caption for caption in _PARTS if caption not in HELD_OUT)


def draw_shapes(count: int, seed: int, size: int = 24) -> ImageSet:
    """Draw coloured shapes with captions such as `red circle top left`.

    The drawings are spread evenly over the captions in `SEEN`. Those in `HELD_OUT` never occur.

    Args:
        count: The number of drawings.
        seed: Chooses their order, exact positions and sizes.
        size: The side of each RGB image, at least 16.

    Returns:
        The images, with `pixels` as uint8 `[count, 3, size, size]`.

    Raises:
        ValueError: If `count` or `size` is too small.

    Example:
        >>> draw_shapes(5, seed=0).pixels.shape
        (5, 3, 24, 24)
    """
    require_at_least(1, count=count)
    require_at_least(16, image_size=size)
    rng = np.random.default_rng(seed % 2**64)
    ids = rng.permutation(np.resize(rng.permutation(len(SEEN)), count))
    pixels = np.empty((count, 3, size, size), dtype=np.uint8)
    for i, caption in enumerate(SEEN):
        rows = np.flatnonzero(ids == i)
        pixels[rows] = draw(caption, len(rows), rng, size)
    return image_set(pixels, [SEEN[i] for i in ids])


def draw(caption: str, count: int, rng: np.random.Generator, size: int = 24) -> np.ndarray:
    """Draw one caption, seen or held out, as uint8 `[count, 3, size, size]`."""
    colour, shape, place = _PARTS[caption]
    centres = PLACES[place] + rng.uniform(-JITTER, JITTER, (count, 2))
    coverage = _coverage(shape, centres, rng.uniform(*RADIUS, count), size)
    ink = (COLOURS[colour] - BACKGROUND)[:, None, None]
    return np.rint(BACKGROUND[:, None, None] + ink * coverage[:, None]).astype(np.uint8)


def describe(pixels: ArrayLike) -> list[str]:
    """Read the caption back from pictures of shapes, to score generated samples.

    It finds the colour, centre and area of what is drawn, draws each shape there, and takes the
    closest match if that is close enough.

    Args:
        pixels: uint8 `[batch, 3, size, size]`.

    Returns:
        Each picture's caption, or `""` for one that does not show a single clear shape.

    Raises:
        ValueError: If the pictures are not square and RGB.

    Example:
        >>> describe(draw("red circle middle", 1, np.random.default_rng(0)))
        ['red circle middle']
    """
    pictures = np.asarray(pixels).astype(np.float32)
    if pictures.ndim != 4 or pictures.shape[1] != 3 or pictures.shape[2] != pictures.shape[3]:
        raise ValueError(f"expected pictures of [B, 3, size, size], got {list(pictures.shape)}")
    areas = np.array(
        [_coverage(s, np.full((1, 2), 0.5), np.array([0.2]), 96).mean() for s in SHAPES]
    )
    return [_describe(picture, areas / 0.2**2) for picture in pictures]


def _describe(picture: np.ndarray, unit_areas: np.ndarray) -> str:
    size = picture.shape[-1]
    strength = np.linalg.norm(picture - BACKGROUND[:, None, None], axis=0)
    # The smallest shape has a solid core of over 3% of the picture.
    ink = picture[:, strength >= 0.85 * np.quantile(strength, 0.97)].mean(1)
    colour, colour_error = _nearest(COLOURS, ink)
    if colour_error > 70:
        return ""
    coverage = _snap(strength / np.linalg.norm(ink - BACKGROUND))
    grid = (np.arange(size) + 0.5) / size
    centre = np.array([coverage.sum(0) @ grid, coverage.sum(1) @ grid]) / coverage.sum()
    place, place_error = _nearest(PLACES, centre)
    radii = np.sqrt(coverage.mean() / unit_areas)
    errors = [
        np.abs(_snap(_coverage(shape, centre[None], radius[None], size)) - coverage).sum()
        / coverage.sum()
        for shape, radius in zip(SHAPES, radii, strict=True)
    ]
    best = int(np.argmin(errors))
    fits = errors[best] < 0.25 and place_error < 0.12 and 0.13 < radii[best] < 0.31
    return f"{colour} {SHAPES[best]} {place}" if fits else ""


def _snap(coverage: np.ndarray) -> np.ndarray:
    """Round coverage near 0 or 1 to exactly that, so that faint noise is ignored."""
    return np.clip(2 * coverage - 0.5, 0, 1)


def _nearest(named: Mapping[str, Sequence[float]], point: np.ndarray) -> tuple[str, float]:
    distances = np.linalg.norm(np.array(list(named.values())) - point, axis=1)
    return list(named)[distances.argmin()], float(distances.min())


def _coverage(shape: str, centres: np.ndarray, radii: np.ndarray, size: int) -> np.ndarray:
    """The fraction of each pixel that the shape covers, `[n, size, size]`."""
    grid = (np.arange(size) + 0.5) / size
    x = np.abs(grid - centres[:, :1])[:, None, :]
    y = (grid - centres[:, 1:])[:, :, None]
    r = radii[:, None, None]
    far, near = np.maximum(x, np.abs(y)), np.minimum(x, np.abs(y))
    if shape == "circle":
        outside = np.hypot(x, y) - r
    elif shape == "square":
        outside = far - 0.9 * r
    elif shape == "triangle":
        outside = np.maximum(y, 0.866 * x - 0.5 * y) - 0.58 * r
    else:
        outside = np.maximum(far - 1.05 * r, near - 0.33 * r)
    return np.clip(0.5 - outside * size, 0, 1)
