"""ARB: a byte language model whose every parameter is a matrix, so that all can be ternary."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.core.remat import remat
from fnlab.core.tree import Tree
from fnlab.methods.ternary import pack
from fnlab.models.language_model import Hidden, LanguageModel
from fnlab.nn.layers import MLP, embedding, linear, one_hot, rms_norm, shapes_only
from fnlab.nn.transformer import Transformer, TransformerConfig

PARTS = ("vq", "graph", "moe", "attention")
CODEBOOK_SIZE, CODE_SIZE = 128, 32
NUM_EXPERTS, EXPERTS_PER_TOKEN, NUM_PASSES = 4, 2, 4


@dataclass(frozen=True, kw_only=True)
class ArbConfig:
    """The size and the optional parts of an `Arb`.

    Attributes:
        vocab_size: The number of token ids.
        separator: The token between documents, or None.
        width: The size of a hidden state.
        layers: The number of MLPs, or of transformer blocks.
        context: The number of tokens that attention sees.
        parts: Any of `"vq"` (a vector-quantised codebook), `"graph"` (a learned graph over its
            codes), `"moe"` (a mixture of experts) and `"attention"`.
        arch: `"llama"` gives the network a Llama's shape, in which attention is the only part.
        remat: Whether each block is recomputed in the backward pass, to save memory.
    """

    vocab_size: int = 256
    separator: int | None = None
    width: int = 128
    layers: int = 2
    context: int = 128
    parts: tuple[str, ...] = ("attention",)
    arch: str | None = None
    remat: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", tuple(self.parts))  # JSON gives a list.
        if unknown := set(self.parts) - set(PARTS):
            raise ValueError(f"there is no part {min(unknown)}: there are {', '.join(PARTS)}")
        if "graph" in self.parts and "vq" not in self.parts:
            raise ValueError("the part graph is a graph over vq's codes, so it needs vq")
        if self.arch and self.parts != ("attention",):
            raise ValueError("attention is a Llama's only part: leave out parts")

    @property
    def body(self) -> TransformerConfig:
        """The shape of the transformer, if attention is among the parts."""
        heads = max(1, self.width // 64)
        return TransformerConfig(
            width=self.width,
            layers=self.layers,
            heads=heads,
            kv_heads=heads,
            context=self.context,
            swa_window=self.context,
            arch=self.arch,
            remat=bool(self.remat),
        )


class Arb(LanguageModel):
    """A language model whose every parameter is a matrix, so that all of them can be ternary.

    A position's input is the sum of the embeddings of its last three tokens, or in a Llama that
    of its own token. With no optional part, a stack of residual MLPs follows. `loss`, `losses` and
    `decode` come from `LanguageModel`.

    Args:
        config: The model's size and parts.

    Example:
        >>> Arb(ArbConfig(width=64, layers=1))(torch.zeros(1, 5, dtype=torch.int64)).shape
        torch.Size([1, 5, 256])

    References:
        Ma et al., "The Era of 1-bit LLMs: All Large Language Models are in 1.58 Bits", 2024,
        arXiv:2402.17764, for ternary weights.

        van den Oord et al., "Neural Discrete Representation Learning", 2017, arXiv:1711.00937, for
        the codebook.

        Fedus et al., "Switch Transformers", 2021, arXiv:2101.03961, for the experts' balancing
        loss.
    """

    PARTS = PARTS

    def __init__(self, config: ArbConfig) -> None:
        super().__init__(config.width, config.vocab_size, config.separator, config.arch)
        self.config, width, parts = config, config.width, config.parts
        rows = config.vocab_size if config.arch else 3 * (config.vocab_size + 1)
        self.embed = embedding(rows, width)
        self.codes = VectorQuantizer(width, "graph" in parts) if "vq" in parts else None
        self.experts = MixtureOfExperts(width) if "moe" in parts else None
        if "attention" in parts:
            self.body = Transformer(config.body)
        else:
            self.stack = nn.ModuleList(MLP(width, 4 * width) for _ in range(config.layers))

    def hidden(self, grams: Tensor, starts: Tensor, cache: Tree) -> Hidden:
        """Compute the hidden states from the two results of `read`, and from a cache or None."""
        if self.config.arch:
            rows = (grams[..., :1] - 1).clamp_min(0)
        else:
            rows = grams + (self.config.vocab_size + 1) * torch.arange(3, device=grams.device)
        h, kv_cache, metrics = rms_norm(self.embed(rows).sum(-2)), (), {}
        if self.codes:
            h, metrics = self.codes(h, starts)
        if "attention" in self.config.parts:
            h, kv_cache = self.body(h, starts, cache=cache)
        else:
            for mlp in self.stack:
                h = h + (remat(mlp) if self.config.remat else mlp)(rms_norm(h))
            h = rms_norm(h)
        if self.experts:
            h, routing = self.experts(h)
            metrics |= routing
        return h, kv_cache, metrics

    @classmethod
    def without_weights(cls, config: ArbConfig) -> Self:
        """Build the module on the `meta` device, to run on parameters that are stored elsewhere."""
        with shapes_only():
            return cls(config).eval()

    def ternary_params(self) -> Tree:
        """Draw random ternary parameters, packed one at a time. The module may be on `meta`."""
        unit = self.config.width**-0.5
        scales = {"head.weight": 1.35 * unit, "embed.weight": 0.1}
        params: dict[str, Any] = {}
        for name, leaf in self.named_parameters():
            gain = getattr(self.get_submodule(name.rpartition(".")[0]), "gain", 1)
            weight = torch.rand(leaf.shape).mul_(2).sub_(1).mul_(gain * (2 / leaf.shape[1]) ** 0.5)
            if not gain:  # Its trits start at zero, and this is the size that they will have.
                scales.setdefault(name, 0.45 * unit)
            cutoff = 1.7 if self.is_embedding(name) else 1.3
            params |= pack({name: weight}, cutoff=cutoff, scales=scales)
        return params

    @staticmethod
    def is_table(name: str) -> bool:
        """Whether a parameter is the embedding or the head."""
        return name in ("embed.weight", "head.weight")

    @staticmethod
    def is_embedding(name: str) -> bool:
        """Whether a parameter is the embedding."""
        return name == "embed.weight"


class VectorQuantizer(nn.Module):
    """Adds the projection of the nearest codebook entry to each hidden state.

    With `graph`, a matrix of edges learns which code comes next, and its prediction is added too.
    """

    def __init__(self, width: int, graph: bool) -> None:
        super().__init__()
        self.query, self.value = linear(width, CODE_SIZE), linear(CODE_SIZE, width, gain=0)
        self.book = nn.Parameter(torch.randn(CODEBOOK_SIZE, CODE_SIZE) / CODE_SIZE**0.5)
        self.edges = linear(CODEBOOK_SIZE, CODEBOOK_SIZE) if graph else None
        self.message = linear(CODEBOOK_SIZE, width, gain=0) if graph else None

    def forward(self, h: Tensor, starts: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        query, book = rms_norm(self.query(h)), rms_norm(self.book)
        chosen = one_hot(F.linear(query, book).argmax(-1), CODEBOOK_SIZE).float()
        entry, usage = chosen @ book, chosen.mean((0, 1))
        vq_losses = (entry - query.detach()).square() + 0.25 * (query - entry.detach()).square()
        metrics = {
            "vq_loss": 0.1 * vq_losses.mean(),
            "codes_used": (-usage.xlogy(usage).sum()).exp(),
        }
        h = h + self.value(query + (entry - query).detach())
        if self.edges and self.message:
            next_code_log_probs = (4 * self.edges(chosen)).log_softmax(-1)
            h = h + self.message(next_code_log_probs.exp())
            same_document = starts[:, 1:] == starts[:, :-1]
            edge_losses = -(next_code_log_probs[:, :-1] * chosen[:, 1:]).sum(-1) * same_document
            metrics["graph_loss"] = 0.1 * edge_losses.sum() / max(1, edge_losses.numel())
        return h, metrics


class MixtureOfExperts(nn.Module):
    """Several passes of top-2 routing. The router also sets a token's weight in later passes.

    Shapes must be fixed, so every expert is computed, and those that were not chosen are masked.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = linear(width, NUM_EXPERTS + 1)
        self.up, self.down = (
            linear(width, NUM_EXPERTS * width),
            linear(NUM_EXPERTS * width, width, gain=0),
        )

    def forward(self, h: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        remaining, passes, balance = torch.ones_like(h[..., :1]), h.new_zeros(()), h.new_zeros(())
        for _ in range(NUM_PASSES):
            x = rms_norm(h)
            scores, continue_logit = self.router(x).split(NUM_EXPERTS, -1)
            probs = scores.softmax(-1)
            chosen = (
                (scores[..., None] < scores[..., None, :]).sum(-1) < EXPERTS_PER_TOKEN
            ).float()
            features = self.up(x).relu().square().unflatten(-1, (NUM_EXPERTS, -1))
            h = h + self.down((features * (remaining * probs * chosen)[..., None]).flatten(-2))
            balance = (
                balance
                + NUM_EXPERTS / EXPERTS_PER_TOKEN * (probs.mean((0, 1)) * chosen.mean((0, 1))).sum()
            )
            passes = passes + (remaining > 0).float().mean()
            remaining = remaining * (continue_logit + 1).sigmoid()
            remaining = remaining * (remaining > 0.1)
        return rms_norm(h), {"moe_loss": 0.01 * balance / NUM_PASSES, "moe_passes": passes}
