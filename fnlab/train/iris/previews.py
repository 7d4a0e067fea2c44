"""The grid of samples that an IRIS run draws at each validation."""

import io
import math
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
lazy import matplotlib

from fnlab.core import tree
from fnlab.core.devices import find_device
from fnlab.core.functional import Params
from fnlab.data.images.examples import Examples
from fnlab.data.images.files import to_image
from fnlab.loop.outputs import write_output
from fnlab.train.iris.options import IrisOptions
from fnlab.train.iris.pipeline import IrisPipeline

# The default numbers of prompts, and of pictures for each. An autoencoder decodes slowly.
PIXEL_GRID, VAE_GRID = (12, 4), (4, 1)
# The sampler's steps, and how many calls of the model they come to.
SOLVER_COST, MEAN_FLOW_COST = (6, 11), (4, 4)
# The layout, in pixels.
PAGE_WIDTH, MIN_CELL_WIDTH, GAP, FONT_SIZE, CAPTION_HEIGHT = 800, 150, 8, 11, 30


class Previews:
    """The prompts that a run's options choose for its grid. A prompt it cannot read is refused."""

    def __init__(self, options: IrisOptions, pipeline: IrisPipeline, train: Examples) -> None:
        num_prompts, count = PIXEL_GRID if options.vae == "pixels" else VAE_GRID
        self.steps, self.calls = MEAN_FLOW_COST if options.mean_flow else SOLVER_COST
        self.options, self.pipeline = options, pipeline
        self.count = count if options.preview_count is None else options.preview_count
        self.prompts = options.preview_prompts or train.some_captions(num_prompts)
        repeated = [prompt for prompt in self.prompts for _ in range(self.count)]
        self.condition = pipeline.condition(repeated) if repeated else None

    def write(self, params: Params, step: int) -> None:
        """Draw the grid, as `samples_STEP.png` in the run's folder."""
        if not (self.condition and self.options.output_dir):
            return
        batches = self.pipeline.latents(params, self.condition, steps=self.steps)
        pixels = np.concatenate([self.pipeline.encoders.pictures(x) for x in batches])
        grid, file = draw_grid(np.split(pixels, len(self.prompts)), self.prompts), io.BytesIO()
        grid.save(file, "PNG")
        write_output(self.options.output_dir / f"samples_{step:06}.png", file.getvalue())

    def estimate_seconds(self) -> float:
        """How long one grid will take, from one call of the model and one decoded picture."""
        if not self.condition:
            return 0.0
        params = tree.to(self.pipeline.initial_params, find_device(self.options.device))
        start = time.perf_counter()
        batches = self.pipeline.latents(
            params, self.condition, steps=1, sampler="euler", guidance=1
        )
        samples = torch.cat(list(batches)).cpu()
        sampled = time.perf_counter()
        self.pipeline.encoders.pictures(samples[:1])
        calls = self.calls * (1 + min(1, self.options.guide_below))  # Guidance doubles a call.
        return calls * (sampled - start) + len(samples) * (time.perf_counter() - sampled)


def draw_grid(groups: Sequence[np.ndarray], captions: Sequence[str]) -> Image.Image:
    """Lay out each group of uint8 pictures `[n, C, H, W]` under its caption, pixel for pixel."""
    count, _, height, width = groups[0].shape
    across = max(1, min(count, PAGE_WIDTH // (width + 1)))
    cell_width = max(MIN_CELL_WIDTH, across * (width + 1)) + GAP
    cell_height = CAPTION_HEIGHT + math.ceil(count / across) * (height + 1) + GAP
    columns = max(1, min(len(groups), 4, PAGE_WIDTH // cell_width))
    rows = math.ceil(len(groups) / columns)
    page = Image.new("RGB", (GAP + columns * cell_width, GAP + rows * cell_height), "whitesmoke")
    font_file = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    font, letters = ImageFont.truetype(font_file, FONT_SIZE), int(cell_width / (0.6 * FONT_SIZE))
    for i, (pictures, caption) in enumerate(zip(groups, captions, strict=True)):
        left, top = GAP + i % columns * cell_width, GAP + i // columns * cell_height
        text = textwrap.fill(caption, letters, max_lines=2, placeholder="…")
        ImageDraw.Draw(page).multiline_text((left, top), text, "black", font, spacing=2)
        for j, pixels in enumerate(pictures):
            x, y = j % across * (width + 1), j // across * (height + 1)
            page.paste(to_image(pixels), (left + x, top + CAPTION_HEIGHT + y))
    return page
