"""Ternary against float training of one ARB: width 128, 2 layers, 700 steps of 12x64 bytes."""

import statistics

import pytest
import torch

import fnlab
from bench import commands
from bench.baselines import arb
from bench.baselines.arb import BATCH, CONTEXT, STEPS
from bench.memory import peak_mib
from fnlab import random
from fnlab.methods import ternary
from fnlab.models import Arb, ArbConfig

SEEDS = (0, 1, 2)
ADAMW_RATES = (0.003, 0.005, 0.008)
LARGE = {"width": 1024, "layers": 8}  # 100 million weights.


def short_run(path, steps=STEPS):
    """The command's options for the same model, batches and steps as the baseline's."""
    return "--data", path, "--context", CONTEXT, "--batch_size", BATCH, "--num_steps", steps


@pytest.mark.long
def test_ternary_against_adamw(first_run, report, real_data, tmp_path):
    path = real_data("tinyshakespeare.txt")
    first, seconds = first_run("ternary", *short_run(path))
    later = [
        commands.train("ternary", tmp_path / str(seed), *short_run(path), "--seed", seed)
        for seed in SEEDS[1:]
    ]
    ours = [run.summary()["val_loss"] for run in (first, *(run for run, _ in later))]
    report("whole process with warm caches, s", later[-1][1])
    report("ternary, by seed", " ".join(f"{loss:.4f}" for loss in ours))

    def adamw(lr, seed):
        precision = commands.precision_of(first.config())
        return commands.baseline(arb.train, path, precision, lr, seed)

    tuned = {lr: adamw(lr, SEEDS[0]) for lr in ADAMW_RATES}
    best = min(tuned, key=tuned.get)
    theirs, times = zip(tuned[best], *(adamw(best, seed) for seed in SEEDS[1:]), strict=True)
    report(f"AdamW at {best}, by seed", " ".join(f"{loss:.4f}" for loss in theirs))
    report("mean loss above AdamW's", statistics.fmean(ours) - statistics.fmean(theirs), "<= 0")
    report("AdamW's whole process, s", statistics.median(times))
    report("whole process over AdamW's", seconds / statistics.median(times), "<= 1")


VARIANTS = {
    "sign-rule": (STEPS, "--rule", "sign"),
    **{parts: (STEPS, "--parts", parts) for parts in ("none", "vq", "vq,graph", "moe", "all")},
    "attention-for-longer": (1000,),  # About the time that all the parts take.
}


@pytest.mark.long
@pytest.mark.parametrize("name", VARIANTS)
def test_ternary_variants(once, report, real_data, tmp_path, name):
    steps, *options = VARIANTS[name]
    args = short_run(real_data("tinyshakespeare.txt"), steps)
    summary = once(commands.train, "ternary", tmp_path, *args, *options)[0].summary()
    report(f"val_loss after {summary['train_seconds']:.0f} s", summary["val_loss"])


@pytest.mark.long
def test_ternary_by_default(first_run, report, real_data):
    run, _ = first_run("ternary", "--data", real_data("tinyshakespeare.txt"), target="<= 120")
    summary = run.summary()
    report("val_loss", summary["val_loss"], "<= 1.80")
    stored = (run.folder / summary["checkpoint"]).stat().st_size
    report("checkpoint bytes a weight", stored / summary["ternary_weights"], "<= 1.35")


def large_float_steps():
    step = arb.step_of(arb.new_model(0, **LARGE), "fp32", 1e-3)
    for _ in range(2):
        step(torch.randint(256, (2, CONTEXT + 1)))


def large_ternary_steps():
    model = Arb.without_weights(ArbConfig(context=CONTEXT, **LARGE))
    params, apply = model.ternary_params(), fnlab.functional(model)[1]
    init, step = ternary.make_step(
        lambda weights, rows, key: apply(weights, rows, method="loss"),
        ternary.updater(is_table=model.is_table, is_embedding=model.is_embedding),
        precision="fp32",
    )
    state, fast = (params, init(params, random.key(0))), fnlab.jit(step, donate=(0, 1))
    for _ in range(2):
        state = fast(*state, torch.randint(256, (2, CONTEXT + 1)))[:2]


@pytest.mark.long
def test_ternary_memory(once, report):
    """Both sides compute in float32."""
    theirs = peak_mib(large_float_steps)
    report("AdamW on 100M weights, MiB", theirs)
    ours = once(lambda: peak_mib(large_ternary_steps, compiles=True))
    report("ternary over AdamW", ours / theirs, "<= 0.333")
