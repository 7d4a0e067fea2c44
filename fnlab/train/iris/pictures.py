"""The grid of samples that an IRIS run draws at each validation."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fnlab.data.images.files import to_image
from fnlab.loop.plots import figure


def plot_samples(path: Path, pixels: np.ndarray, captions: Sequence[str]) -> None:
    """uint8 [captions, samples, channels, height, width], as a strip under each caption."""
    columns = min(4, len(captions))
    rows = -(-len(captions) // columns)
    with figure(path, 2.6 * columns, rows * (2.6 / pixels.shape[1] + 0.4)) as drawn:
        for i, (samples, caption) in enumerate(zip(pixels, captions, strict=True), 1):
            axes = drawn.add_subplot(rows, columns, i)
            strip = to_image(np.concatenate(list(samples), axis=-1)).convert("RGB")
            axes.imshow(strip, interpolation="nearest")
            axes.set_title(textwrap.fill(caption, 38, max_lines=2), fontsize=8)
            axes.set_axis_off()
