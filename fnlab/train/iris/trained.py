"""A trained IRIS."""

import os
from collections.abc import Iterator, Sequence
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
from fnlab.data.images.captioned import load_examples
from fnlab.data.images.encoders import Encoders
from fnlab.data.images.files import to_image
from fnlab.loop.run import Run
from fnlab.train.configs import require_same_data, stored_options
from fnlab.train.in_memory import as_path
from fnlab.train.iris.in_memory import write_images
from fnlab.train.iris.inputs import Edit, list_prompts, parse_size
from fnlab.train.iris.options import IrisOptions
from fnlab.train.iris.pipeline import IrisPipeline
from fnlab.train.iris.scores import compare_samples
from fnlab.train.iris.task import ImageTask
from fnlab.train.trained import TrainedModel

# These get more rows when `--init_from` brings new words or longer captions.
GROWING_TABLES = ("text.embed.weight", "text.positions")
SPAN_WEIGHT = "span.weight"  # Only a run with `--mean_flow` has it.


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
            num: The number of pictures for each prompt.
            **options: Those of `draw`, such as `prompts`, `negative_prompt`, `image` and `seed`.

        Returns:
            `num` PIL images for each prompt in turn. `fnlab iris sample` writes the same ones.
        """
        encoders, batches = self.draw(prompt, num, **options)
        return [to_image(pixels) for batch in batches for pixels in encoders.pictures(batch)]

    def draw(
        self,
        prompt: str = "",
        num: int = 4,
        *,
        prompts: Sequence[str] | str | os.PathLike[str] | None = None,
        negative_prompt: str = "",
        image: Any = None,
        strength: float | None = None,
        mask: Any = None,
        size: str | tuple[int, int] | None = None,
        seed: int = 0,
        guidance: float | None = None,
        guide_below: float | None = None,
        steps: int | None = None,
        sampler: str | None = None,
        num_iterations: int | None = None,
        vae: str | None = None,
        text_encoder: str | None = None,
        embeddings: str | os.PathLike[str] | None = None,
    ) -> tuple[Encoders, Iterator[Tensor]]:
        """Draw samples without decoding them to pictures.

        Args:
            prompt: What to draw. An empty prompt asks for anything.
            num: The number of samples for each prompt.
            prompts: In place of `prompt`, a list of them, or a text file with one on each line.
            negative_prompt: What the pictures should not show.
            image: A picture to start from: a path, a PIL image or an array.
            strength: How much of `image` is replaced by noise, from 0 to 1. By default it is 0.6,
                or 1 with a mask.
            mask: A picture that is white where `image` is to be redrawn, and black elsewhere.
            size: `(width, height)` or `"WIDTHxHEIGHT"`, which is one of the sizes in training. By
                default it is the commonest one, or the nearest to that of `image`.
            seed: The seed of the noise.
            guidance: Classifier-free guidance. 1 is none, and more follows the prompt more closely.
                By default it is the run's, as `guide_below` is.
            guide_below: Guidance acts at times up to this. Pure noise is at time 1.
            steps: The number of the sampler's steps. By default 12, or 4 for `sampler="mean"`.
            sampler: `"euler"`, `"midpoint"`, `"heun"` or `"mean"`. By default it is `"midpoint"`,
                or `"mean"` for fewer than 12 steps of a run with `mean_flow`.
            num_iterations: How often the shared stack is applied. By default, as in training.
            vae: The autoencoder, if it has moved or the run learned from precomputed latents.
            text_encoder: The text encoder, in the same cases.
            embeddings: Precomputed data whose embeddings are used in turn, in place of the prompt.

        Returns:
            The encoders, whose `pictures(batch)` decodes, and the samples in batches of
            `[batch, channels, height, width]`.
        """
        prompts = list_prompts(prompt, prompts)
        if not isinstance(negative_prompt, str):
            raise ValueError("the negative prompt must be one string")
        if embeddings and any(prompts):
            raise ValueError("embeddings take the place of a prompt: give only one of them")
        if image is None and (strength is not None or mask is not None):
            raise ValueError("a strength or a mask needs an image to start from")
        require_at_least(1, num=num, steps=steps, num_iterations=num_iterations)
        require_at_least(0, guidance=guidance, guide_below=guide_below, seed=seed)
        moved = {name: x for name, x in {"vae": vae, "text_encoder": text_encoder}.items() if x}
        pipeline = IrisPipeline.from_config(self.config, **moved) if moved else self.pipeline
        if embeddings:
            condition = pipeline.embedded(Path(embeddings).expanduser(), num)
        else:
            condition = pipeline.condition([x for x in prompts for _ in range(num)])
        encoders, shape = pipeline.encoders, parse_size(size, pipeline.encoders)
        options: dict[str, Any] = {"shape": pipeline.sample_shape(shape)}
        if image is not None:
            edit = Edit.read(image, mask, strength, encoders, shape)
            encoders, options = edit.encoders, edit.options
        if negative_prompt.strip():
            options["negative"] = pipeline.condition([negative_prompt])
        batches = pipeline.latents(
            self.params,
            condition,
            seed=seed,
            num_iterations=num_iterations,
            guidance=guidance,
            guide_below=guide_below,
            steps=steps,
            sampler=sampler,
            **options,
        )
        return encoders, batches

    def evaluate(
        self,
        data: Any = None,
        *,
        num: int | None = None,
        judge: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """Measure the flow-matching loss with fixed noise, and compare samples with the data.

        Args:
            data: A path, or images in memory as for `train_model`. By default, the run's
                validation set.
            num: How many examples get a sample with their caption. By default it is up to 256, or
                32 with an autoencoder. 0 draws none.
            judge: The name or folder of a transformers image model, such as `microsoft/resnet-50`.

        Returns:
            `val_loss`, the number of `examples`, the number of `samples`, and their
            `sliced_wasserstein` distance from the data. A judge adds `kernel_distance`, and for
            captions that are classes `prompt_accuracy` and `real_accuracy`. A run on the built-in
            shapes also gets the fraction of its samples that show what was asked for.
        """
        require_at_least(0, num=num)
        if data is None:
            val = ImageTask(stored_options(IrisOptions, self.config), "cpu", self.config).val
            require_same_data(self.config, {"val_digest": val.digest})
        else:
            with as_path(data, write_images) as path:
                val = load_examples(path or "", self.pipeline.encoders)
        self.pipeline.require_fit(val, "the data to score")
        distances = compare_samples(
            self.pipeline, self.params, val, num, os.fspath(judge) if judge else None
        )
        on_shapes = data is None and not self.config["data"]
        accuracies = self.pipeline.score_shapes(self.params) if on_shapes else {}
        scores = self.pipeline.score(self.params, val) | accuracies
        return scores | {"examples": len(val)} | distances

    def initial_params(self, fresh: Tree) -> Tree:
        """The trained weights. The rows for new words and positions stay freshly initialised."""
        params = {name: x for name, x in self.params.items() if name != SPAN_WEIGHT}
        if SPAN_WEIGHT in fresh:
            params[SPAN_WEIGHT] = self.params.get(SPAN_WEIGHT, fresh[SPAN_WEIGHT])
        for name in GROWING_TABLES if self.config["encoders"]["words"] else ():
            params[name] = torch.cat([params[name], fresh[name][len(params[name]) :]])
        tree.check_like(params, fresh, f"the model of {self.path}")
        return {name: params[name] for name in fresh}
