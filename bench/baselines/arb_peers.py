"""Ternary training and its peers on one ARB, each with the same batches, steps and compiler."""

import functools

import torch
import torch.nn.functional as F

import fnlab
from bench.baselines import arb
from bench.baselines.arb import BATCH, CONTEXT, STEPS
from fnlab import optim, random, tree
from fnlab.data import load_text, random_windows
from fnlab.methods import ternary
from fnlab.train.optimizers import schedule
from fnlab.train.ternary.options import TernaryOptions

# The values that each method tries, one setting after another. The first of each is its default.
# BitNet's float weights train by Muon, its best optimizer.
MUON_CHOICES = {"lr": (0.01, 0.005, 0.02), "momentum": (0.9, 0.8), "embedding_gain": (1, 4)}
CHOICES = {
    "ternary": {"lr": (0.22, 0.14, 0.35)},
    "adamw": {"lr": (0.005, 0.003, 0.008), "momentum": (0.9, 0.8, 0.6), "embedding_gain": (1, 4)},
    "muon": MUON_CHOICES,
    "bitnet": MUON_CHOICES,
}
BLOCK = 32  # Weights that share a float16 scale at 4 bits, as in GGUF's Q4_0.


def absmean_ternary(weight):
    """BitNet's weights, with the gradient passed straight through."""
    scale = weight.abs().mean().clamp_min(1e-8)
    return weight + ((weight / scale).round().clamp(-1, 1) * scale - weight).detach()


def four_bits(weight):
    """The nearest of 16 levels, on which the largest weight of each block lies."""
    blocks = F.pad(weight.flatten(), (0, -weight.numel() % BLOCK)).view(-1, BLOCK)
    unit = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    rounded = (blocks / unit).nan_to_num().round().clamp(-8, 7) * unit
    return rounded.flatten()[: weight.numel()].view_as(weight)


def training(
    method, lr, seed, precision="fp32", backend="auto", momentum=0.9, embedding_gain=1, **shape
):
    """A method's `init`, `step` and parameters, the network, and the way to its float weights."""
    model = arb.new_model(seed, **shape)
    params, apply = fnlab.functional(model)
    if method == "ternary":
        options = TernaryOptions(lr=lr, min_lr=lr / 10, num_steps=STEPS)
        updater = ternary.updater(
            schedule(options),
            is_table=model.is_table,
            is_embedding=model.is_embedding,
            scale_gain=options.scale_gain,
            seed=seed,
        )
        pair = ternary.make_step(
            lambda weights, rows, key: apply(weights, rows, method="loss"),
            updater,
            precision=precision,
            backend=backend,
        )
        return *pair, model.ternary_params(), apply, ternary.unpack
    view = functools.partial(tree.map, absmean_ternary if method == "bitnet" else lambda x: x)
    adamw = functools.partial(optim.adamw, b1=momentum, b2=arb.BETAS[1])
    rules = {
        "embed.weight": adamw(arb.rates(embedding_gain * lr)),
        "head.weight": adamw(arb.rates(lr)),
        "hidden": adamw(arb.rates(lr))
        if method == "adamw"
        else optim.muon(arb.rates(2 * lr), momentum),
    }
    rule = optim.partition(rules, lambda name, p: name if model.is_table(name) else "hidden")
    pair = fnlab.make_step(
        lambda params, rows, key: apply(view(params), rows, method="loss"),
        optim.chain(optim.clip_by_global_norm(1.0), rule),
        precision=precision,
    )
    return *pair, params, apply, view


@functools.cache
def scores(path, method, width, seed, **settings):
    """The validation loss and the sizes of one run. A `path` of None is Python's manual."""
    corpus = load_text(path)
    init, step, params, apply, view = training(method, seed=seed, width=width, **settings)
    state_bytes = ternary.audit(params, init(params, random.key(0))).state_bytes
    batches = random_windows(corpus.split(CONTEXT)[0], CONTEXT, BATCH, seed)
    result = fnlab.fit(init, step, params, batches, num_steps=STEPS, log_every=STEPS)
    weights = view(tree.to(result.params, "cpu"))

    @torch.no_grad()
    def loss(weights):
        return arb.val_loss(lambda rows: apply(weights, rows, method="losses"), corpus)

    found = {"state_bytes": state_bytes}
    if method in ("ternary", "bitnet"):
        stored = ternary.audit(ternary.pack(weights)).state_bytes
        return found | {"loss": loss(weights), "stored_bytes": stored}
    stored = tree.size(weights) * (1 / 2 + 2 / BLOCK)
    rounded = loss(tree.map(four_bits, weights))
    return found | {"loss": loss(weights), "loss_in_4_bits": rounded, "stored_bytes": stored}


def best_settings(method, width):
    """Choose each of a method's settings in turn, by its loss on Python's manual."""
    best = {name: values[0] for name, values in CHOICES[method].items()}
    for name, values in CHOICES[method].items():
        trials = [best | {name: value} for value in values]
        best = min(trials, key=lambda settings: scores(None, method, width, 0, **settings)["loss"])
    return best
