"""ARB: a byte language model whose every parameter is a matrix, so that all can be ternary."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fnlab.core.tree import Tree
from fnlab.methods.ternary import pack
from fnlab.models.language_model import LanguageModel
from fnlab.nn.layers import MLP, embedding, linear, one_hot, rms_norm
from fnlab.nn.transformer import Transformer, TransformerConfig

PARTS = ("vq", "graph", "moe", "attention")
CODES, CODE_SIZE = 128, 32
EXPERTS, CHOSEN, PASSES = 4, 2, 4


@dataclass(frozen=True, kw_only=True)
class ArbConfig:
    vocab_size: int = 256
    separator: int | None = None
    width: int = 128
    layers: int = 2
    context: int = 128
    parts: tuple[str, ...] = ("attention",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", tuple(self.parts))  # JSON gives a list.
        if unknown := set(self.parts) - set(PARTS):
            raise ValueError(f"there is no part {min(unknown)}: there are {', '.join(PARTS)}")
        if "graph" in self.parts and "vq" not in self.parts:
            raise ValueError("the part graph is a graph over vq's codes, so it needs vq")


class Arb(LanguageModel):
    """The plain stack is MLPs on the sum of the last three bytes' embeddings."""

    PARTS = PARTS

    def __init__(self, config: ArbConfig) -> None:
        super().__init__(config.width, config.vocab_size, config.separator)
        self.config, width, parts = config, config.width, config.parts
        self.embed = embedding(3 * (config.vocab_size + 1), width)
        self.codes = Codes(width, "graph" in parts) if "vq" in parts else None
        self.experts = Experts(width) if "moe" in parts else None
        if "attention" in parts:
            heads = max(1, width // 64)
            shape = {"width": width, "layers": config.layers, "heads": heads, "kv_heads": heads}
            lengths = {"context": config.context, "swa_window": config.context}
            self.body = Transformer(TransformerConfig(**shape, **lengths))  # type: ignore[arg-type]
        else:
            self.stack = nn.ModuleList(MLP(width, 4 * width) for _ in range(config.layers))

    def hidden(self, grams: Tensor, starts: Tensor, cache: Any) -> tuple[Tensor, Any, Any]:
        tables = (self.config.vocab_size + 1) * torch.arange(3, device=grams.device)
        h, rings, metrics = rms_norm(self.embed(grams + tables).sum(-2)), (), {}
        if self.codes:
            h, metrics = self.codes(h, starts)
        if "attention" in self.config.parts:
            h, rings = self.body(h, starts, cache=cache)
        else:
            for mlp in self.stack:
                h = h + mlp(rms_norm(h))
            h = rms_norm(h)
        if self.experts:
            h, routing = self.experts(h)
            metrics |= routing
        return h, rings, metrics

    @classmethod
    def without_weights(cls, config: ArbConfig) -> Self:
        """A module that takes no memory, to run on parameters from elsewhere."""
        with torch.device("meta"):
            return cls(config).eval()

    def ternary_params(self) -> Tree:
        """Fresh packed parameters. Each is drawn by itself, so the module may be on `meta`."""
        scales = {"head.weight": 1.35 / self.config.width**0.5, "embed.weight": 0.1}
        params: dict[str, Any] = {}
        for name, leaf in self.named_parameters():
            gain = getattr(self.get_submodule(name.rpartition(".")[0]), "gain", 1)
            drawn = torch.rand(leaf.shape).mul_(2).sub_(1).mul_(gain * (2 / leaf.shape[1]) ** 0.5)
            params |= pack({name: drawn}, cutoff=1.3, scales=scales)
        return params

    @staticmethod
    def is_table(name: str) -> bool:
        return name in ("embed.weight", "head.weight")


class Codes(nn.Module):
    """Adds the nearest entry of a codebook, and with a graph what that code's neighbours hold.

    The graph's edges learn which code comes next.
    """

    def __init__(self, width: int, graph: bool) -> None:
        super().__init__()
        self.query, self.value = linear(width, CODE_SIZE), linear(CODE_SIZE, width, gain=0)
        self.book = nn.Parameter(torch.randn(CODES, CODE_SIZE) / CODE_SIZE**0.5)
        self.edges = linear(CODES, CODES) if graph else None
        self.message = linear(CODES, width, gain=0) if graph else None

    def forward(self, h: Tensor, starts: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        query, book = rms_norm(self.query(h)), rms_norm(self.book)
        chosen = one_hot(F.linear(query, book).argmax(-1), CODES).float()
        entry, used = chosen @ book, chosen.mean((0, 1))
        pull = (entry - query.detach()).square() + 0.25 * (query - entry.detach()).square()
        metrics = {"vq_loss": 0.1 * pull.mean(), "codes_used": (-used.xlogy(used).sum()).exp()}
        h = h + self.value(query + (entry - query).detach())
        if self.edges and self.message:
            following = (4 * self.edges(chosen)).log_softmax(-1)
            h = h + self.message(following.exp())
            misses = -(following[:, :-1] * chosen[:, 1:]).sum(-1) * (
                starts[:, 1:] == starts[:, :-1]
            )
            metrics["graph_loss"] = 0.1 * misses.sum() / max(1, misses.numel())
        return h, metrics


class Experts(nn.Module):
    """In each pass a router picks two experts for a token, and says how much of it goes on.

    Shapes are fixed, so all experts are computed and the others masked.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = linear(width, EXPERTS + 1)
        self.up, self.down = linear(width, EXPERTS * width), linear(EXPERTS * width, width, gain=0)

    def forward(self, h: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        going, passes, balance = torch.ones_like(h[..., :1]), h.new_zeros(()), h.new_zeros(())
        for _ in range(PASSES):
            x = rms_norm(h)
            scores, more = self.router(x).split(EXPERTS, -1)
            shares = scores.softmax(-1)
            chosen = ((scores[..., None] < scores[..., None, :]).sum(-1) < CHOSEN).float()
            features = self.up(x).relu().square().unflatten(-1, (EXPERTS, -1))
            h = h + self.down((features * (going * shares * chosen)[..., None]).flatten(-2))
            balance = balance + EXPERTS / CHOSEN * (shares.mean((0, 1)) * chosen.mean((0, 1))).sum()
            passes = passes + (going > 0).float().mean()
            going = going * (more + 1).sigmoid()
            going = going * (going > 0.1)
        return rms_norm(h), {"moe_loss": 0.01 * balance / PASSES, "moe_passes": passes}
