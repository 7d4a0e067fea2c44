"""A transformers model as pure functions of the parameters that are trained."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.core import random, tree
from fnlab.core.functional import Apply
from fnlab.core.tree import Tree
from fnlab.data.text.windows import PADDING
from fnlab.train.agent.pretrained.adapters import Lora
from fnlab.train.agent.pretrained.attention import packed_arguments, use_packed_attention
from fnlab.train.agent.pretrained.base import Base
from fnlab.train.agent.pretrained.packing import Batch, pack, scoring_batches

# Beyond any of these lengths in its config, a model's attention is no longer plainly causal.
WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "index_topk")
# The first example has others on both sides in a packed row, and shares a prefix with them.
PROBES = ([5, 6, 9, 7, 8], [5, 3, 4, 7, 9, 4], [5, 6, 10, 3])
PROBE_TOLERANCE = 1e-4  # Of the largest logit.


class BatchReader(nn.Module):
    """Runs a transformers model on a batch of `packing`, with its head only at the sources."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> Tensor:
        """The logits for the batch's targets, `[rows, count, vocab]`."""
        packed = packed_arguments(batch) if "paths" in batch else {}

        def at_sources(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            places = batch["sources"][..., None].expand(-1, -1, inputs[0].shape[-1])
            return inputs[0].gather(1, places)

        # With a hook, the model still scales or caps its logits in its own way.
        with self.model.get_output_embeddings().register_forward_pre_hook(at_sources):
            return self.model(input_ids=batch["tokens"], use_cache=False, **packed).logits

    def decode(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The last position's logits and the cache, which is transformers' own."""
        output = self.model(input_ids=tokens, use_cache=True, cache=cache, logits_to_keep=1)
        return output.logits[:, -1], output.cache


class Network:
    """The functions that train, score and sample a pretrained model.

    `params` is all of the model's parameters, or with a `lora_rank` just its adapters. Then the
    frozen weights are the module's own, so they are in memory once and in no checkpoint.
    """

    def __init__(self, base: Base, lora_rank: int | None, device: torch.device) -> None:
        self.base, self.device = base, device
        self.lora = Lora(base.model, lora_rank) if lora_rank else None
        self.reader = BatchReader(base.model).eval()
        self.max_packed = _enable_packing(self.reader)
        self.apply = Apply(self.reader.to(device))

    def initial_params(self, seed: int) -> Tree:
        """The parameters with which the model is the pretrained one."""
        if self.lora:
            return self.lora.initial(random.key(seed))
        return {name: x.detach() for name, x in self.base.model.named_parameters()}

    def is_hidden(self, name: str, param: Tensor) -> bool:
        """Whether a parameter suits Muon: a matrix that is neither an embedding nor the head."""
        if param.ndim != 2:
            return False
        layer = self.base.model.get_submodule(name.rpartition(".")[0])
        is_head = layer is self.base.model.get_output_embeddings()
        return not is_head and not isinstance(layer, nn.Embedding)

    def losses(self, params: Tree, batch: Batch, key: Tensor | None = None) -> Tensor:
        """The loss of each target in nats, with 0 at padding. A key turns dropout on."""
        logits, targets = self.apply(self._own(params), batch, key=key), batch["targets"]
        flat = F.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="none"
        )
        return flat.view_as(targets)

    def decode(self, params: Tree, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Read a prompt or one more token, as `Generator` asks."""
        logits, cache = self.apply(self._own(params), tokens, cache, method="decode")
        return logits[:, : self.base.tokenizer.vocab_size], cache  # A head may have spare rows.

    @torch.no_grad()
    def scores(self, params: Tree, examples: Sequence[np.ndarray]) -> dict[str, Any]:
        """The loss of the scored tokens, per byte as `val_loss` and per token."""
        nats, tokens, size = 0.0, 0, 0
        for batch in scoring_batches(examples, self.max_packed):
            targets = batch["targets"][batch["targets"] >= 0].numpy()
            nats += self.losses(params, tree.to(batch, self.device)).cpu().double().sum().item()
            tokens += len(targets)
            size += int(self.base.tokenizer.token_bytes[targets].sum())
        return {"val_loss": nats / max(1, size), "val_token_loss": nats / tokens, "tokens": tokens}

    def _own(self, params: Tree) -> dict[str, Tensor]:
        named = self.lora.unstacked(params) if self.lora else params
        return {f"model.{name}": x for name, x in named.items()}


@torch.no_grad()
def _enable_packing(reader: BatchReader) -> int:
    """Let the model read packed rows, and return the longest example that they may hold, or 0.

    The model is tried, since nothing in its config says that only attention mixes its tokens, and
    that it obeys the given positions. Recurrent layers, convolutions and ALiBi fail the trial.
    """

    def agree(a: Tensor, b: Tensor) -> bool:
        return bool((a - b).abs().max() <= PROBE_TOLERANCE * b.abs().max())

    examples, model = [np.array(ids) for ids in PROBES], reader.model
    alone = reader(pack([examples], 0))
    if not agree(alone[0, :2], alone[2, :2]):
        raise ValueError("the model sees later tokens, so it is not a causal language model")
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return 0
    use_packed_attention(model)
    expected = torch.cat([alone[i, : len(PROBES[i]) - 1] for i in (1, 0, 2)])
    # A model that cannot take the arguments fails in a way of its own.
    with suppress(RuntimeError, ValueError, TypeError, IndexError, AssertionError):
        if agree(reader(pack([examples], sys.maxsize))[0], expected):
            config = model.config.get_text_config()
            return min(getattr(config, name, None) or sys.maxsize for name in WINDOWS)
    model.set_attn_implementation("sdpa")
    return 0
