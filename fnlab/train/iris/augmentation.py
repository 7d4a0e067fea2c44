"""Random changes to training batches: mirrored pictures, and noise on the text embeddings."""

from functools import cached_property

import numpy as np
import torch

from fnlab.core.tree import Tree
from fnlab.data.images.examples import Examples
from fnlab.train.iris.options import IrisOptions


class Augmentation:
    """The changes that a run's options ask for. They depend on the seed and the step alone."""

    def __init__(self, options: IrisOptions, train: Examples) -> None:
        if options.flip and train.x.dtype != np.uint8:
            raise ValueError(
                "--flip needs pixels, since mirrored latents are not a mirrored image's"
            )
        self.options, self.train = options, train

    @cached_property
    def caption_spread(self) -> float:
        """The standard deviation between captions of an entry of their mean embedding."""
        return float(np.sqrt(self.train.mean_embeddings().var(0).mean()))

    def __call__(self, batch: Tree, step: int) -> Tree:
        generator = np.random.default_rng((self.options.seed, step))
        x, text = batch["x"], batch["condition"]["text"]
        if self.options.flip:
            mirrored = torch.from_numpy(generator.random((len(x), 1, 1, 1)) < 0.5)
            x = torch.where(mirrored, x.flip(-1), x)
        if self.options.caption_noise and text.is_floating_point():
            # A caption's tokens share their noise, which would otherwise average out. Its level is
            # uniform, so that the model also sees captions as clean as a prompt is.
            highest = self.options.caption_noise * self.caption_spread
            noise = generator.standard_normal((len(x), 1, text.shape[-1]), np.float32)
            levels = highest * generator.random((len(x), 1, 1), np.float32)
            text = text + torch.from_numpy(levels * noise)
        return {"x": x, "condition": batch["condition"] | {"text": text}}
