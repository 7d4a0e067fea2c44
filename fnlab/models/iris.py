"""IRIS: a text-conditioned velocity model whose core is one block stack, applied several times."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from fnlab.core.remat import remat
from fnlab.nn.attention import attention
from fnlab.nn.convolutions import Conv3x3, ConvBlock
from fnlab.nn.layers import MLP, embedding, linear, rms_norm, rope_tables, rotate, sinusoids

TIME_FEATURES, PROGRESS_FEATURES, SKETCH_FEATURES = 32, 8, 16
BLOCKS_AFTER = 2  # The number of convolution blocks after the stack. One comes before it.


@dataclass(frozen=True, kw_only=True)
class IrisConfig:
    """The size of an `Iris`, and the shapes of its inputs. Give `vocab_size` or `text_dim`.

    Attributes:
        shape: The channels, height and width of what is generated. Pictures with other sides
            work too, and then the learned positions are stretched to cover them.
        text_length: The number of tokens in a caption, with its padding.
        vocab_size: The number of word ids, if the model learns its own text encoder.
        text_dim: The size of a token's embedding, if the embeddings come from elsewhere.
        patch_size: The side of the square patches that a picture is cut into.
        width: The size of a hidden state, which is a multiple of `4 * heads`.
        depth: The number of blocks in the shared stack.
        heads: The number of attention heads.
        num_iterations: How many times the stack is applied.
        remat: Whether to recompute each block in the backward pass, to save memory.
        span_features: The number of features of the span, if the model takes one, for MeanFlow.
        conv_width: The number of features in the convolutions around the stack, if there are any.
        time_frequency: The highest frequency in the features of the time, by default 100. MeanFlow
            feeds the model's derivative in time back into its target, and needs about 10 for that
            to be stable.
        memory_size: The number of hidden features in a `CaptionMemory`, if there is one.
    """

    shape: tuple[int, int, int]
    text_length: int
    vocab_size: int = 0
    text_dim: int = 0
    patch_size: int = 4
    width: int = 96
    depth: int = 1
    heads: int = 3
    num_iterations: int = 4
    remat: bool = False
    span_features: int | None = None
    conv_width: int | None = None
    time_frequency: int | None = None
    memory_size: int | None = None

    def __post_init__(self) -> None:
        if self.width % (4 * self.heads):
            raise ValueError(f"the width, {self.width}, must be a multiple of 4 times the heads")
        if bool(self.vocab_size) == bool(self.text_dim):
            raise ValueError("give either vocab_size or text_dim")

    @property
    def cell_size(self) -> int:
        """The side of the squares that are read and written. Convolutions halve an even patch's."""
        is_split = self.conv_width and self.patch_size % 2 == 0
        return self.patch_size // 2 if is_split else self.patch_size

    @property
    def text_shape(self) -> tuple[int, ...]:
        """The shape of one caption, as word ids or as embeddings."""
        return (self.text_length, self.text_dim) if self.text_dim else (self.text_length,)


class Iris(nn.Module):
    """A transformer on image patches that predicts the velocity for flow matching, given a caption.

    One stack of blocks is applied several times with the same weights. Each iteration is told how
    far along it is, and its update is scaled by its share of the whole, like a step of an ODE
    solver. So a trained model can also run with more or fewer iterations.

    With a `conv_width`, convolutions on a finer grid come before and after the stack, as in one
    level of a U-Net. They draw edges and texture, and leave no seams between the patches.

    Args:
        config: The model's size.

    Example:
        >>> model = Iris(IrisConfig(shape=(3, 8, 8), text_length=2, vocab_size=5))
        >>> caption = {"text": torch.tensor([[1, 0]]), "mask": torch.tensor([[True, False]])}
        >>> model(torch.randn(1, 3, 8, 8), torch.tensor([0.5]), caption).shape
        torch.Size([1, 3, 8, 8])

    References:
        Peebles and Xie, "Scalable Diffusion Models with Transformers", 2022, arXiv:2212.09748.

        Dehghani et al., "Universal Transformers", 2018, arXiv:1807.03819, for sharing weights in
        depth.

        Hoogeboom et al., "Simple Diffusion", 2023, arXiv:2301.11093, for convolutions around a
        transformer.
    """

    def __init__(self, config: IrisConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        channels, *sides = config.shape
        self.rows, self.columns = (-(-side // config.patch_size) for side in sides)
        cell = channels * config.cell_size**2
        features = config.conv_width or cell
        patch = features * (config.patch_size // config.cell_size) ** 2
        self.text = TextEncoder(config)
        self.time = linear(TIME_FEATURES, width, bias=True)
        self.mix = linear(width, width, bias=True)
        self.progress = linear(PROGRESS_FEATURES, width)
        self.patches = linear(patch + SKETCH_FEATURES, width)
        self.sketch = linear(width, self.rows * self.columns * SKETCH_FEATURES, gain=0.1)
        self.positions = nn.Parameter(0.3 * torch.randn(self.rows * self.columns, width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.final = linear(width, 2 * (config.conv_width or width) + 1, gain=0, bias=True)
        self.output: nn.Module
        if config.conv_width:
            self.stem, self.before = Conv3x3(cell, features), ConvBlock(features, width)
            self.unpatch = linear(width, patch)
            self.after = nn.ModuleList(ConvBlock(features, width) for _ in range(BLOCKS_AFTER))
            self.output = Conv3x3(features, cell, gain=0)
        else:
            self.output = linear(width, cell, gain=0, bias=True)
        if config.span_features:
            self.span = linear(config.span_features, width, gain=0)
        if config.memory_size:
            sizes = config.text_dim or width, config.memory_size, width + self.sketch.out_features
            self.memory = CaptionMemory(*sizes)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        condition: dict[str, Tensor],
        num_iterations: int | None = None,
        span: Tensor | None = None,
    ) -> Tensor:
        """Predict the velocity.

        Args:
            x: Noisy pictures or latents, `[batch, channels, height, width]`.
            t: Their times, `[batch]`, from 0 for data to 1 for noise.
            condition: `"text"` is `[batch, *config.text_shape]`. `"mask"` is bool `[batch,
                text_length]`, and true at real tokens.
            num_iterations: How many times to apply the stack, if not as in the config.
            span: `[batch]`. The result is then the average velocity back to the time `t - span`.

        Returns:
            The velocity, with the shape of `x`.
        """
        config, p, c = self.config, self.config.patch_size, self.config.cell_size
        count = num_iterations or config.num_iterations
        text, pooled, sketch = self._read_caption(condition["text"], condition["mask"])
        time = self.time(sinusoids(t, TIME_FEATURES, config.time_frequency or 100))
        if span is not None:
            time = time + self._embed_span(span)
        summary = self.mix(F.silu(time + pooled))
        whole_embedding = F.silu(summary)
        progress = (torch.arange(count, device=x.device) + 0.5) / count
        iteration_embeddings = F.silu(
            summary + self.progress(sinusoids(progress, PROGRESS_FEATURES, 4))[:, None]
        )

        padded = F.pad(x, (0, -x.shape[-1] % p, 0, -x.shape[-2] % p))
        cells = rearrange(padded, "b c (h p) (w q) -> b h w (c p q)", p=c, q=c)
        grid = self.before(self.stem(cells), whole_embedding) if config.conv_width else cells
        patches = rearrange(grid, "b (h p) (w q) c -> b (h w) (p q c)", p=p // c, q=p // c)
        rows, columns = padded.shape[-2] // p, padded.shape[-1] // p
        index = torch.arange(patches.shape[1], device=x.device)
        coordinates = torch.stack([index // columns, index % columns], -1)
        rope = rope_tables(coordinates[:, None], config.width // config.heads, 2 * self.rows)
        mask = F.pad(condition["mask"], (len(index), 0), value=True)[:, None, None]
        # What does not depend on the picture is computed once for all iterations.
        prepared = [block.prepare(iteration_embeddings, text) for block in self.blocks]  # type: ignore[operator]
        sketch, positions = (self._stretch(y, rows, columns) for y in (sketch, self.positions))
        h = self.patches(torch.cat([patches, sketch], -1)) + positions
        for i in range(count):
            for block, (modulations, text_kv) in zip(self.blocks, prepared, strict=True):
                run = remat(block) if config.remat else block
                h = run(h, modulations[i], text_kv, mask, rope, config.num_iterations / count)

        h = h.unflatten(1, (rows, columns))
        if config.conv_width:
            parts = self.unpatch(rms_norm(h))
            h = grid + rearrange(parts, "b h w (p q c) -> b (h p) (w q) c", p=p // c, q=p // c)
            for block in self.after:
                h = block(h, whole_embedding)
        # A cell may have more values than features, so a gated skip passes its noise through.
        scale, shift, skip = self.final(whole_embedding)[:, None, None].split(h.shape[-1], -1)
        v = self.output(rms_norm(h) * (1 + scale) + shift) + skip * cells
        v = rearrange(v, "b h w (c p q) -> b c (h p) (w q)", p=c, q=c)
        return v[..., : x.shape[-2], : x.shape[-1]]

    def _read_caption(self, text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features of each token and of the whole caption, and a sketch: a few for each patch."""
        tokens, pooled = self.text(text, mask)
        sketch = self.sketch(pooled)
        if self.config.memory_size:
            recalled = self.memory(text if self.config.text_dim else self.text.embed(text), mask)
            width = self.config.width
            pooled, sketch = pooled + recalled[:, :width], sketch + recalled[:, width:]
        return tokens, pooled, sketch.unflatten(1, (-1, SKETCH_FEATURES))

    def _embed_span(self, span: Tensor) -> Tensor:
        """It is zero for a span of 0, which therefore means the same as no span."""
        if not (size := self.config.span_features):
            raise ValueError("this model takes no span: build it with span_features")
        return self.span(sinusoids(span, size, 10) - sinusoids(span.new_zeros(()), size, 10))

    def _stretch(self, features: Tensor, rows: int, columns: int) -> Tensor:
        """Interpolate `[..., patches, size]` from the config's grid of patches to another."""
        if (rows, columns) == (self.rows, self.columns):
            return features
        # As a matmul, it has a deterministic gradient on every device.
        basis = torch.eye(self.rows * self.columns, dtype=features.dtype, device=features.device)
        grids = basis.view(1, -1, self.rows, self.columns)
        return F.interpolate(grids, (rows, columns), mode="bilinear")[0].flatten(1).T @ features

    @staticmethod
    def is_hidden(name: str, leaf: Tensor) -> bool:
        """Whether a parameter is a hidden matrix, which the Muon optimizer suits."""
        hidden = ("blocks.", "sketch.", "text.mlp.", "before.", "unpatch.", "after.")
        return name.startswith(hidden) and ".modulation." not in name


class TextEncoder(nn.Module):
    """Maps word ids or embeddings to features of each token, and of the whole caption."""

    def __init__(self, config: IrisConfig) -> None:
        super().__init__()
        width, words = config.width, config.vocab_size
        self.embed = embedding(words, width, 0.05) if words else linear(config.text_dim, width)
        self.positions = nn.Parameter(0.3 * torch.randn(config.text_length, width))
        self.mlp = MLP(width, 2 * width)

    def forward(self, text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        h = rms_norm(self.embed(text)) + self.positions
        h = (h + self.mlp(h)) * mask[..., None]
        return h, h.sum(1) * mask.sum(1, keepdim=True).clamp_min(1).rsqrt()


class CaptionMemory(nn.Module):
    """A wide MLP on a caption's mean embedding, which learns what many captions each look like.

    It runs once for a picture and not once for each patch, so its many weights cost little time.
    Pretrained embeddings share a large offset, so `centre` should start as the captions' mean.
    """

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(inputs))
        self.keys, self.values = linear(inputs, hidden), linear(hidden, outputs, gain=0)

    def forward(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        """The result is zero for an empty caption."""
        caption = rms_norm(((embeddings - self.centre) * mask[..., None]).sum(1))
        return self.values(rms_norm(F.relu(self.keys(caption)).square()))


class Block(nn.Module):
    """Patches attend to each other and to the text in one softmax, then go through an MLP."""

    def __init__(self, config: IrisConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.modulation = linear(width, 4 * width, gain=0, bias=True)
        self.text = linear(width, 2 * width)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width, gain=0)
        self.mlp = MLP(width, 8 * width // 3)

    def prepare(
        self, iteration_embeddings: Tensor, text: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        """Each iteration's scales and shifts, and the text's keys and values."""
        return self.modulation(iteration_embeddings).unbind(), self.text(rms_norm(text))

    def forward(
        self,
        h: Tensor,
        modulation: Tensor,
        text_kv: Tensor,
        mask: Tensor,
        rope: tuple[Tensor, Tensor],
        step_size: float,
    ) -> Tensor:
        scale1, shift1, scale2, shift2 = modulation[:, None].chunk(4, -1)
        projected = self.qkv(rms_norm(h) * (1 + scale1) + shift1)
        q, k, v = projected.unflatten(-1, (3, self.heads, -1)).unbind(2)  # [batch, n, heads, size]
        text_k, text_v = text_kv.unflatten(-1, (2, self.heads, -1)).unbind(2)
        q, k = rotate(q, rope), rotate(k, rope)
        q, k, v, text_k, text_v = (part.transpose(1, 2) for part in (q, k, v, text_k, text_v))
        mixed = attention(q, [k, text_k], [v, text_v], mask)
        h = h + step_size * self.out(mixed.transpose(1, 2).flatten(2))
        return h + step_size * self.mlp(rms_norm(h) * (1 + scale2) + shift2)
