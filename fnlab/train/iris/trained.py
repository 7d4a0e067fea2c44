"""A trained IRIS."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fnlab import optim
from fnlab.core import tree
from fnlab.core.ranges import require_at_least
from fnlab.core.tree import Tree
from fnlab.data.images.captioned import Encoders, load_examples
from fnlab.data.images.files import to_image
from fnlab.loop.run import Run
from fnlab.train.configs import require_same_data, stored_options
from fnlab.train.in_memory import as_path
from fnlab.train.iris.in_memory import write_images
from fnlab.train.iris.options import IrisOptions
from fnlab.train.iris.pipeline import SAMPLING, IrisPipeline
from fnlab.train.iris.task import ImageTask
from fnlab.train.trained import TrainedModel

# These get more rows when `--init_from` brings new words or longer captions.
GROWING_TABLES = ("text.embed.weight", "text.positions")


class IrisModel(TrainedModel):
    """A trained IRIS, with the averaged weights of its run's last checkpoint.

    Example:
        ```python
        model = fnlab.load_model("runs/iris-1")
        pictures = model.sample("a red circle", num=4)
        pictures[0].save("circle.png")
        ```
    """

    def load_params(self) -> Tree:
        return optim.ema_params(Run(self.path).load_healthy()["opt_state"])

    @cached_property
    def pipeline(self) -> IrisPipeline:
        """The network with the run's encoders."""
        return IrisPipeline.from_config(self.config)

    def sample(self, prompt: str = "", num: int = 4, **options: Any) -> list[Image.Image]:
        """Draw pictures.

        Args:
            prompt: What to draw. An empty prompt asks for anything.
            num: The number of pictures.
            **options: Those of `draw`, such as `seed`, `guidance` and `steps`.

        Returns:
            `num` PIL images. They are the pictures that `fnlab iris sample` writes.
        """
        encoders, batches = self.draw(prompt, num, **options)
        return [to_image(pixels) for batch in batches for pixels in encoders.pictures(batch)]

    def draw(
        self,
        prompt: str = "",
        num: int = 4,
        *,
        seed: int = 0,
        guidance: float = SAMPLING["guidance"],
        guide_below: float = SAMPLING["guide_below"],
        steps: int = SAMPLING["steps"],
        sampler: str = SAMPLING["sampler"],
        num_iterations: int | None = None,
        vae: str | None = None,
        text_encoder: str | None = None,
        embeddings: str | os.PathLike[str] | None = None,
    ) -> tuple[Encoders, Iterator[Tensor]]:
        """Draw samples without decoding them to pictures.

        Args:
            prompt: What to draw. An empty prompt asks for anything.
            num: The number of samples.
            seed: The seed of the noise.
            guidance: Classifier-free guidance. 1 is none, and more follows the prompt more closely.
            guide_below: Guidance acts at times up to this. Pure noise is at time 1.
            steps: The number of the sampler's steps.
            sampler: `"euler"`, `"midpoint"` or `"heun"`.
            num_iterations: How often the shared stack is applied. By default, as in training.
            vae: The autoencoder, if it has moved or the run learned from precomputed latents.
            text_encoder: The text encoder, in the same cases.
            embeddings: Precomputed data whose embeddings are used in turn, in place of the prompt.

        Returns:
            The encoders, whose `pictures(batch)` decodes, and the samples in batches of
            `[batch, channels, height, width]`.
        """
        if not isinstance(prompt, str):
            raise ValueError(f"the prompt must be one string, got a {type(prompt).__name__}")
        require_at_least(1, num=num, steps=steps, num_iterations=num_iterations)
        require_at_least(0, guidance=guidance, guide_below=guide_below, seed=seed)
        moved = {name: x for name, x in {"vae": vae, "text_encoder": text_encoder}.items() if x}
        pipeline = IrisPipeline.from_config(self.config, **moved) if moved else self.pipeline
        if embeddings:
            condition = pipeline.embedded(Path(embeddings).expanduser(), num)
        else:
            condition = pipeline.condition([prompt] * num)
        batches = pipeline.latents(
            self.params,
            condition,
            seed=seed,
            num_iterations=num_iterations,
            guidance=guidance,
            guide_below=guide_below,
            steps=steps,
            sampler=sampler,
        )
        return pipeline.encoders, batches

    def evaluate(self, data: Any = None) -> dict[str, Any]:
        """Measure the flow-matching loss, with fixed noise and times.

        Args:
            data: A path, or images in memory as for `train_model`. By default, the run's
                validation set.

        Returns:
            `val_loss` and the number of `examples`. A run on the built-in shapes also gets the
            fraction of its samples that show what was asked for.
        """
        if data is None:
            val = ImageTask(stored_options(IrisOptions, self.config), "cpu", self.config).val
            require_same_data(self.config, {"val_digest": val.digest})
        else:
            with as_path(data, write_images) as path:
                val = load_examples(path or "", self.pipeline.encoders)
        self.pipeline.require_fit(val, "the data to score")
        on_shapes = data is None and not self.config["data"]
        accuracies = self.pipeline.score_shapes(self.params) if on_shapes else {}
        return self.pipeline.score(self.params, val) | accuracies | {"examples": len(val)}

    def initial_params(self, fresh: Tree) -> Tree:
        """The trained weights. The rows for new words and positions stay freshly initialised."""
        params = dict(self.params)
        for name in GROWING_TABLES if self.config["encoders"]["words"] else ():
            params[name] = torch.cat([params[name], fresh[name][len(params[name]) :]])
        tree.check_like(params, fresh, f"the model of {self.path}")
        return {name: params[name] for name in fresh}
