"""Ternary training against float training, BitNet and 4 bits: 700 steps of 12x64 bytes.

Each method's settings are chosen on Python's manual at width 128, and its loss is the mean of three
seeds on Shakespeare. The tests share their runs.
"""

import statistics
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from bench.baselines.arb_peers import best_settings, scores

pytestmark = pytest.mark.long

SEEDS = (0, 1, 2)
WIDTH = 128
EQUAL_STATE_WIDTH = 380  # A ternary model whose state is no larger than Muon's at `WIDTH`.
# The method, the loss to read, and widths at which the three curves store about as many bytes.
CURVES = {
    "Ternary training": ("ternary", "loss", (64, 128, 256)),
    "BitNet-style training": ("bitnet", "loss", (64, 128, 256)),
    "Float Muon, rounded to 4 bits": ("muon", "loss_in_4_bits", (32, 72, 148)),
}
PLOT = Path(__file__).parent.parent / ".benchmarks" / "ternary.png"


@pytest.fixture
def tuned(real_data, report):
    """Gives a method's mean scores at a width."""
    path = real_data("tinyshakespeare.txt")

    def measure(method, width):
        settings = best_settings(method, WIDTH)
        runs = [scores(path, method, width, seed, **settings) for seed in SEEDS]
        report(f"{method}, width {width}, {settings}", " ".join(f"{x['loss']:.4f}" for x in runs))
        return {name: statistics.fmean(x[name] for x in runs) for name in runs[0]}

    return measure


def test_at_equal_shape(once, report, tuned):
    ours, theirs = once(lambda: [tuned(method, WIDTH) for method in ("ternary", "adamw")])
    report("loss below AdamW's", theirs["loss"] - ours["loss"], ">= 0.03")


def test_at_equal_bytes_of_state(once, report, tuned):
    ours, theirs = once(lambda: [tuned("ternary", EQUAL_STATE_WIDTH), tuned("muon", WIDTH)])
    report("state over Muon's", ours["state_bytes"] / theirs["state_bytes"], "<= 1")
    report("loss below Muon's", theirs["loss"] - ours["loss"], "> 0")


def test_loss_against_stored_bytes(once, report, tuned):
    def points(method, loss, widths):
        return [(x["stored_bytes"], x[loss]) for x in (tuned(method, w) for w in widths)]

    curves = once(lambda: {label: points(*curve) for label, curve in CURVES.items()})
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Stored bytes", ylabel="Nats a byte")
    for label, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), marker="o", label=label)
        report(label, ", ".join(f"{loss:.4f} in {size:,.0f} bytes" for size, loss in curve))
    axes.set_xticks([30_000, 100_000, 300_000], ["30 kB", "100 kB", "300 kB"])
    axes.tick_params(which="minor", labelbottom=False)
    axes.legend()
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=120)
    report("plot", str(PLOT))
    for ours, *peers in zip(*curves.values(), strict=True):
        margin = min(loss for _, loss in peers) - ours[1]
        report(f"loss below the best peer's, at {ours[0]:,.0f} bytes", margin, "> 0")
