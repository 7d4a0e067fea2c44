"""Images of several shapes. Those of one shape form a bucket, and a batch comes from one bucket.

This module loads without torch, for the processes that read images.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

type Shape = tuple[int, int]  # Height and width.

MAX_BUCKETS = 8  # Each shape of batch is traced by itself.
MIN_SHARE = 0.02  # A shape that would serve fewer of the images gets no bucket.
TOLERANCE = math.log(1.1)  # A bucket serves the aspect ratios within a tenth of its own.


@dataclass(frozen=True, eq=False)
class Buckets:
    """Pictures whose short sides are equal. Index it like an array, with rows of one bucket.

    Attributes:
        arrays: For each bucket, its pictures `[n, C, H, W]`, in the order of their rows.
        ids: For each row, the number of its bucket.
    """

    arrays: Sequence[np.ndarray]
    ids: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        bucket, *others = np.unique(self.ids[rows]).tolist()
        if others:
            raise ValueError("the pictures of a batch must have one shape")
        return self.arrays[bucket][self._places[rows]]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of an array of the pictures' centre squares."""
        _, channels, *sides = self.arrays[0].shape
        return len(self.ids), channels, min(sides), min(sides)

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    @cached_property
    def _places(self) -> np.ndarray:
        places = np.empty(len(self.ids), np.int64)
        for rows in group_by_bucket(self.ids):
            places[rows] = np.arange(len(rows))
        return places


def choose_shapes(
    sizes: Sequence[Shape], side: int, multiple: int, max_aspect: float
) -> list[Shape]:
    """Choose the buckets for images of these sizes. The commonest shape comes first.

    Args:
        sizes: The heights and widths of a sample of the images.
        side: The short side of every bucket.
        multiple: What the long sides must be divisible by.
        max_aspect: The most that a long side may be, as a multiple of the short one.

    Example:
        >>> choose_shapes([(400, 600), (200, 300), (128, 136)], 32, 4, max_aspect=3)
        [(32, 48), (32, 32)]
    """

    def scaled(size: Shape) -> Shape:
        if _distance(size, (1, 1)) < TOLERANCE:
            return side, side
        steps = min(round(side * max(size) / min(size) / multiple), side * max_aspect // multiple)
        long = int(steps) * multiple
        return (side, long) if size[0] < size[1] else (long, side)

    left, shapes = Counter(map(scaled, sizes)), list[Shape]()

    def served_by(shape: Shape) -> Counter[Shape]:
        return Counter({x: count for x, count in left.items() if _distance(x, shape) < TOLERANCE})

    while left and len(shapes) < MAX_BUCKETS:
        served = {shape: served_by(shape).total() for shape in sorted(left)}
        worthy = [shape for shape in served if served[shape] >= MIN_SHARE * len(sizes)]
        if shapes and not worthy:
            break
        best = max(worthy or served, key=lambda shape: (left[shape], served[shape]))
        shapes.append(best)
        left -= served_by(best)
    return shapes


def nearest_shape(size: Shape, shapes: Sequence[Shape]) -> Shape:
    """The shape whose aspect ratio is closest to that of `size`."""
    return min(shapes, key=lambda shape: _distance(size, shape))


def group_by_bucket(ids: np.ndarray) -> list[np.ndarray]:
    """For each bucket that occurs in `ids`, the positions at which it does."""
    return [np.flatnonzero(ids == bucket) for bucket in np.unique(ids)]


def _distance(first: Shape, second: Shape) -> float:
    return abs(math.log(first[0] * second[1] / (first[1] * second[0])))
