"""Whether each system's quality holds in bf16: three seeds of each precision.

The runs have default options, but all except the forecaster's are shortened.
"""

import itertools
import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench import commands

SEEDS = (0, 1, 2)
# The command, its data, its other options, and the scores to compare.
SYSTEMS = {
    "forecast": (
        "forecast",
        "ETTh1.csv",
        ("--horizon", 96, "--split", "8640,2880,2880"),
        ("val_loss",),
    ),
    "agent": ("agent", "tinyshakespeare.txt", ("--num_steps", 500), ("val_loss",)),
    "nova": ("nova", "tinyshakespeare.txt", ("--num_steps", 500), ("val_loss",)),
    "ternary": ("ternary", "tinyshakespeare.txt", ("--num_steps", 500), ("val_loss",)),
    "iris": ("iris", "fashion", ("--num_steps", 600), ("val_loss",)),
    "sudoku": (
        "nova",
        "sudoku_hard.txt",
        ("--task", "sudoku", "--num_steps", 1500),
        ("val_loss", "solved"),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("system", SYSTEMS)
def test_quality_in_bf16(system, once, report, real_data, tmp_path):
    name, data, options, scores = SYSTEMS[system]

    def train(case):
        seed, precision = case
        args = ("--data", real_data(data), *options, "--precision", precision, "--seed", seed)
        folder = tmp_path / f"{precision}-{seed}"
        return commands.train(name, folder, *args, OMP_NUM_THREADS="1")[0].summary()

    # Nothing is timed here, so each core trains a run.
    cases = list(itertools.product(SEEDS, ("fp32", "bf16")))
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        summaries = dict(zip(cases, once(lambda: list(pool.map(train, cases))), strict=True))
    for score, precision in itertools.product(scores, ("fp32", "bf16")):
        values = [summaries[seed, precision][score] for seed in SEEDS]
        report(f"{score} in {precision}, by seed", ", ".join(f"{x:.4f}" for x in values))
        report(f"{score} in {precision}, mean", statistics.fmean(values))
