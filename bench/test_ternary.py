"""Ternary against float training of one ARB: width 128, 2 layers, 700 steps of 12x64 bytes."""

import statistics
import time
from functools import partial

import pytest
import torch

import fnlab
from bench import commands
from bench.memory import peak_mib
from fnlab import optim, random, tree
from fnlab.data import load_text, random_windows, scoring_windows
from fnlab.methods import nats_per_byte, ternary
from fnlab.models import Arb, ArbConfig

STEPS, BATCH, CONTEXT, SEEDS = 700, 12, 64, (0, 1, 2)


def model_for(seed, **config):
    torch.manual_seed(seed)
    return Arb(ArbConfig(**{"context": CONTEXT} | config)).eval()


def eager_adamw(model, lr, batches, steps=STEPS):
    optimizer, rates = torch.optim.AdamW(model.parameters(), 1, (0.9, 0.99)), float_rates(lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: rates(i).item())
    for i in range(steps):
        optimizer.zero_grad()
        model.loss(batches(i))[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return {name: p.detach() for name, p in model.named_parameters()}


def float_rates(lr):
    return optim.warmup_constant_decay(lr, 50, STEPS, round(0.7 * STEPS))


def bitnet(masters):
    """Absmean ternary weights, with the gradient passed straight through."""

    def quantised(w):
        scale = w.abs().mean().clamp_min(1e-8)
        return w + ((w / scale).round().clamp(-1, 1) * scale - w).detach()

    return tree.map(quantised, masters)


def recipe(kind, model, lr, seed):
    """The first parameters, `init`, `step`, and the way from parameters to float weights."""
    params, apply = fnlab.functional(model)
    view = bitnet if kind == "bitnet" else lambda weights: weights

    def loss_fn(params, rows, key):
        return apply(view(params), rows, method="loss")

    if kind in ("orthogonal", "sign"):
        rates = optim.warmup_constant_decay(lr, 3, STEPS, round(0.85 * STEPS), lr / 10)
        updater = ternary.updater(
            rates, rule=kind, is_table=model.is_table, scale_gain=0.0125, seed=seed
        )
        return model.ternary_params(), *ternary.make_step(loss_fn, updater), ternary.unpack
    rule = optim.adamw(float_rates(lr), 0.9, 0.99)
    if kind == "muon":
        rules = {"table": rule, "hidden": optim.muon(float_rates(2 * lr), 0.9)}
        rule = optim.partition(rules, lambda name, p: "table" if model.is_table(name) else "hidden")
    return (
        params,
        *fnlab.make_step(loss_fn, optim.chain(optim.clip_by_global_norm(1.0), rule)),
        view,
    )


def train(corpus, kind, lr, seed=0, **config):
    """The validation loss, and the seconds of training."""
    model, (tokens, val) = model_for(seed, **config), corpus.split(CONTEXT)
    batches, apply = random_windows(tokens, CONTEXT, BATCH, seed), fnlab.functional(model)[1]
    start = time.perf_counter()
    if kind == "adamw":
        weights = eager_adamw(model, lr, batches)
        seconds = time.perf_counter() - start
    else:
        params, init, step, view = recipe(kind, model, lr, seed)
        result = fnlab.fit(init, step, params, batches, num_steps=STEPS, log_every=STEPS)
        weights, seconds = view(result.params), result.summary["train_seconds"]
    losses = partial(apply, weights, method="losses")
    return nats_per_byte(
        losses, scoring_windows(val, CONTEXT, 32), corpus.tokenizer.token_bytes
    ), seconds


@pytest.mark.long
def test_ternary_against_adamw(once, report, real_data):
    corpus = load_text(real_data("tinyshakespeare.txt"))
    tuned = {lr: train(corpus, "adamw", lr) for lr in (0.003, 0.005, 0.008)}
    best = min(tuned, key=tuned.get)
    theirs = [tuned[best], *(train(corpus, "adamw", best, seed) for seed in SEEDS[1:])]
    ours = once(lambda: [train(corpus, "orthogonal", 0.22, seed) for seed in SEEDS])
    report(f"AdamW at {best}, by seed", " ".join(f"{loss:.4f}" for loss, _ in theirs))
    report("ternary, by seed", " ".join(f"{loss:.4f}" for loss, _ in ours))
    (loss, seconds), (float_loss, float_seconds) = (
        map(statistics.fmean, zip(*x, strict=True)) for x in (ours, theirs)
    )
    report("mean loss above AdamW's", loss - float_loss, "<= 0")
    report("time over eager AdamW's", seconds / float_seconds, "<= 1")


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "rates"),
    [("bitnet", (0.003, 0.008)), ("muon", (0.005, 0.01)), ("sign", (0.22,))],
    ids=["bitnet", "muon", "classic"],
)
def test_ternary_peers(once, report, real_data, kind, rates):
    corpus = load_text(real_data("tinyshakespeare.txt"))
    report("val_loss", once(lambda: min(train(corpus, kind, lr)[0] for lr in rates)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("parts", "steps"),
    [
        *((x, STEPS) for x in ("", "vq", "vq graph", "moe", "vq graph moe attention")),
        ("attention", STEPS),
        ("attention", 1000),
    ],
)
def test_ternary_parts(once, report, real_data, monkeypatch, parts, steps):
    monkeypatch.setitem(globals(), "STEPS", steps)
    corpus = load_text(real_data("tinyshakespeare.txt"))
    loss, seconds = once(partial(train, corpus, "orthogonal", 0.22, parts=tuple(parts.split())))
    report(f"val_loss after {seconds:.0f} s", loss)


@pytest.mark.long
def test_ternary_by_default(once, report, real_data, tmp_path):
    run, _ = once(commands.train, "ternary", tmp_path, "--data", real_data("tinyshakespeare.txt"))
    summary = run.summary()
    report("val_loss", summary["val_loss"], "<= 1.80")
    report("training, s", summary["train_seconds"], "<= 120")
    report("compiling, s", summary["compile_seconds"])
    stored = (tmp_path / summary["checkpoint"]).stat().st_size
    report("checkpoint bytes a weight", stored / summary["ternary_weights"], "<= 1.35")


def large_steps(kind):
    shape, rows = {"width": 1024, "layers": 8}, torch.randint(256, (2, CONTEXT + 1))
    if kind == "adamw":
        return eager_adamw(model_for(0, **shape), 1e-3, lambda i: rows, 2)
    model = Arb.without_weights(ArbConfig(context=CONTEXT, **shape))
    params, apply = model.ternary_params(), fnlab.functional(model)[1]
    updater = ternary.updater(is_table=model.is_table)
    init, step = ternary.make_step(lambda w, rows, key: apply(w, rows, method="loss"), updater)
    state, fast = (params, init(params, random.key(0))), fnlab.jit(step, donate=(0, 1))
    for _ in range(2):
        state = fast(*state, rows)[:2]


@pytest.mark.long
def test_ternary_memory(once, report):
    ours, theirs = once(peak_mib, large_steps, "ternary"), peak_mib(large_steps, "adamw")
    report("AdamW on 100M weights, MiB", theirs)
    report("ternary over AdamW", ours / theirs, "<= 0.333")
