"""A transformer and an MLP of about 44 thousand parameters, each in torch and in JAX."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, CONTEXT, VOCAB = 32, 2, 32, 256


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 4 * width)
        self.out, self.down = nn.Linear(width, width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width=WIDTH, layers=2, heads=HEADS, context=CONTEXT):
        super().__init__()
        self.embed, self.places = nn.Embedding(VOCAB, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCAB)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.places.weight)))


def mlp():
    return nn.Sequential(
        nn.Linear(128, 160), nn.ReLU(), nn.Linear(160, 128), nn.ReLU(), nn.Linear(128, 10)
    )


MODELS = {"transformer": Transformer, "mlp": mlp}
BATCH = {"transformer": 8, "mlp": 32}


def examples(name, count):
    if name == "mlp":
        return torch.randn(count, 128), torch.randint(10, (count,))
    return tuple(torch.randint(VOCAB, (2, count, CONTEXT)))


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def in_jax(name, heads=HEADS):
    """`forward(params, x)` on the torch model's parameters, with each matrix transposed."""
    import jax
    import jax.numpy as jnp

    def dense(p, at, x):
        return x @ p[f"{at}.weight"] + p[f"{at}.bias"]

    def norm(p, at, x):
        return jax.nn.standardize(x, epsilon=1e-5) * p[f"{at}.weight"] + p[f"{at}.bias"]

    def transformer(p, tokens):
        x = p["embed.weight"][tokens] + p["places.weight"]
        for at in sorted({name.partition(".qkv")[0] for name in p if ".qkv" in name}):
            qkv = dense(p, f"{at}.qkv", norm(p, f"{at}.norm1", x))
            q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], 3, heads, -1), axis=2)
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x = x + dense(p, f"{at}.out", mixed.reshape(x.shape))
            hidden = jax.nn.gelu(dense(p, f"{at}.up", norm(p, f"{at}.norm2", x)), approximate=False)
            x = x + dense(p, f"{at}.down", hidden)
        return dense(p, "head", norm(p, "norm", x))

    def perceptron(p, x):
        return dense(p, "4", jax.nn.relu(dense(p, "2", jax.nn.relu(dense(p, "0", x)))))

    return transformer if name == "transformer" else perceptron
