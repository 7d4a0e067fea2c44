"""IRIS with its encoders: from prompts to pictures, and from examples to a score."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fnlab.compile.costs import is_worth_compiling
from fnlab.compile.jit import jit
from fnlab.core import random, tree
from fnlab.core.devices import device_of
from fnlab.core.functional import Params, functional
from fnlab.data import shapes
from fnlab.data.batching import in_order
from fnlab.data.images.buckets import Shape
from fnlab.data.images.encoders import Encoders
from fnlab.data.images.examples import Examples
from fnlab.data.images.latents import load_latents
from fnlab.loop.metrics import average
from fnlab.methods.flow import flow_matching_loss, flow_sample
from fnlab.models.iris import Iris, IrisConfig
from fnlab.train.iris.options import GUIDANCE

TOKENS_PER_BATCH = 2048  # About what fits in a CPU's cache. An accelerator takes 16 times more.
SOLVER_STEPS, MEAN_FLOW_STEPS = 12, 4


class IrisPipeline:
    """The network and its encoders. Each method takes the parameters to use.

    `sampling` holds the run's defaults for the options of `flow_sample`.
    """

    def __init__(self, config: IrisConfig, encoders: Encoders, **sampling: float) -> None:
        self.config, self.encoders, self.sampling = config, encoders, sampling
        self.model = Iris(config).eval()
        self.initial_params, self.apply = functional(self.model)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **encoders: str) -> Self:
        """From a run's `config.json`. `encoders` replaces its `vae` or `text_encoder`."""
        model = IrisConfig(**config["model"] | {"shape": tuple(config["model"]["shape"])})
        guidance = {name: config.get(name, default) for name, default in GUIDANCE.items()}
        shift = config["time_shift"]
        return cls(model, Encoders.from_config(config, **encoders), shift=shift, **guidance)

    def require_fit(self, examples: Examples, name: object) -> None:
        """Refuse examples whose pictures or text are not of the model's shapes."""
        _require_shape(f"a picture of {name}", examples.x, self.config.shape)
        _require_shape(f"the text of {name}", examples.text, self.config.text_shape)

    def score(
        self, params: Params, examples: Examples, limit: int | None = None
    ) -> dict[str, float]:
        """The `val_loss` of the first `limit` examples, with fixed noise and every caption kept."""
        loss_fn, device = flow_matching_loss(self.apply, condition_dropout=0), device_of(params)
        rows = []
        parts = (x[part] for x in examples.groups(limit) for part in in_order(len(x), 32))
        for i, places in enumerate(parts):
            batch = tree.to(examples.batch(places), device)
            loss, _ = loss_fn(params, batch, random.key(i, device))
            rows.append({"val_loss": loss, "weight": len(places)})
        return average(rows)

    def condition(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        """Prompts as the model's input. An empty one asks for anything."""
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(prompts))}
        for prompt in distinct:
            self.encoders.check_prompt(prompt)
        text, mask = self.encoders.text(list(distinct))
        if self.config.text_dim and not self.encoders.text_encoder:
            text = np.zeros((*mask.shape, self.config.text_dim), np.float32)
        return self._rows(text, mask, [distinct[prompt] for prompt in prompts])

    def embedded(self, path: Path, count: int) -> dict[str, Tensor]:
        """The first embeddings of precomputed data as the model's input, repeated if too few."""
        data = load_latents(path)
        return self._rows(data.embeddings, data.mask, np.arange(count) % len(data))

    def _rows(self, text: np.ndarray, mask: np.ndarray, rows: Any) -> dict[str, Tensor]:
        _require_shape("the text", text, self.config.text_shape)
        return {"text": torch.tensor(text[rows]), "mask": torch.tensor(mask[rows])}

    def sample_shape(self, size: Shape | None = None) -> tuple[int, ...]:
        """The shape of a sample for a picture of this size, by default the commonest one."""
        if not self.encoders.buckets:
            return self.config.shape
        height, width = size or self.encoders.shapes[0]
        factor = min(height, width) // self.config.shape[1]
        return self.config.shape[0], height // factor, width // factor

    def latents(
        self,
        params: Params,
        condition: dict[str, Tensor],
        *,
        shape: Sequence[int] | None = None,
        negative: dict[str, Tensor] | None = None,
        start: Tensor | None = None,
        mask: Tensor | None = None,
        seed: int = 0,
        num_iterations: int | None = None,
        sampler: str | None = None,
        steps: int | None = None,
        **sampling: Any,
    ) -> Iterator[Tensor]:
        """A sample for each condition, in batches. Its noise depends on `seed` and its place alone.

        `shape` is that of one sample, and by default the commonest in training. `negative`, `start`
        and `mask` have one row, which serves all samples. They and the others are as for
        `flow_sample`.
        """
        steps = steps or (MEAN_FLOW_STEPS if sampler == "mean" else SOLVER_STEPS)
        is_few = self.config.span_features and steps < SOLVER_STEPS
        sampler = sampler or ("mean" if is_few else "midpoint")
        if sampler == "mean" and not self.config.span_features:
            raise ValueError("the sampler mean needs a run that was trained with --mean_flow")
        if sampler == "mean" and steps < MEAN_FLOW_STEPS:
            raise ValueError(f"this run learned to sample in {MEAN_FLOW_STEPS} steps or more")
        given = {name: x for name, x in sampling.items() if x is not None}
        sampling = self.sampling | given | {"sampler": sampler, "steps": steps}
        config, device, count = self.config, device_of(params), len(condition["mask"])
        shape = tuple(shape or self.sample_shape())
        tokens = math.prod(math.ceil(side / config.patch_size) for side in shape[1:])
        size = max(1, TOKENS_PER_BATCH * (1 if device.type == "cpu" else 16) // (2 * tokens))
        velocity: Any = partial(self.apply, num_iterations=num_iterations)
        weights = 11 * config.width**2 * config.depth * config.num_iterations
        weights += 150 * (config.conv_width or 0) ** 2  # A patch's four cells, in all convolutions.
        if is_worth_compiling(6 * weights * tokens * steps * count, device):
            velocity = jit(velocity)
        keys, size = random.split(random.key(seed, device), count), min(size, count)
        edits = {"negative": negative, "start": start, "mask": mask}
        sampling |= tree.map(lambda x: x.to(device).expand(size, *x.shape[1:]), edits)
        for rows in in_order(count, size):
            full = np.resize(rows, size)  # The last batch is padded, so one compile serves all.
            noise = torch.func.vmap(lambda key: random.normal(key, shape))(keys[full])
            part = {name: x[full].to(device) for name, x in condition.items()}
            yield flow_sample(velocity, params, noise, part, **sampling)[: len(rows)]

    def sample(self, params: Params, prompts: Sequence[str], **options: Any) -> np.ndarray:
        """uint8 `[prompts, channels, height, width]`. The options are those of `latents`."""
        parts = self.latents(params, self.condition(prompts), **options)
        return np.concatenate([self.encoders.pictures(x) for x in parts])

    def score_shapes(self, params: Params) -> dict[str, float]:
        """How often a sample shows the colour, shape and place that a built-in caption asks for."""
        scores = {}
        for name, prompts in {"seen": shapes.SEEN, "held_out": shapes.HELD_OUT * 8}.items():
            read = shapes.describe(self.sample(params, prompts))
            scores[f"{name}_accuracy"] = float(np.mean(np.array(read) == np.array(prompts)))
        return scores


def _require_shape(what: str, array: Any, shape: tuple[int, ...]) -> None:
    if array.shape[1:] != shape:
        raise ValueError(f"{what} has the shape {array.shape[1:]}, and the model takes {shape}")
