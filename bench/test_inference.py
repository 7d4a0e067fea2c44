"""`sample`, `solve`, `predict` and `evaluate` as whole processes with empty caches.

The runs have the default sizes and built-in data, and train for a few steps. That suffices, since
the weights affect the time only through halting: an untrained Nova runs every segment it may.
"""

import itertools
from functools import cache

import numpy as np
import pandas as pd
import pytest

from bench import commands
from fnlab.data import sudoku

# The command of each run, with any options.
RUNS = {
    "agent": ["agent"],
    "ternary": ["ternary"],
    "nova_text": ["nova", "--task", "text"],
    "nova_sudoku": ["nova", "--task", "sudoku", "--eval_segments", 1],
    "iris": ["iris"],
    "forecast": ["forecast"],
}
# Without --top_k, an untrained model would soon draw the separator, and stop.
TEXT_SAMPLES = (
    ["--top_k", 5, "--max_tokens", 100],
    ["--top_k", 5, "--max_tokens", 2000, "--num", 4],
)
# For each run and verb, the options of a small and a large input. A number in a list of its own
# stands for a file of that many bytes, puzzles or rows.
CASES = {
    ("agent", "sample"): TEXT_SAMPLES,
    ("ternary", "sample"): TEXT_SAMPLES,
    ("nova_text", "sample"): TEXT_SAMPLES,
    ("iris", "sample"): (["--num", 1], ["--num", 64]),
    ("nova_sudoku", "solve"): (
        ["--max_segments", 16, "--data", [1]],
        ["--max_segments", 16, "--data", [300]],
    ),
    ("forecast", "predict"): (["--data", [2000]], ["--data", [200_000]]),
    ("agent", "evaluate"): (["--data", [2000]], ["--data", [500_000]]),
    ("ternary", "evaluate"): (["--data", [2000]], ["--data", [500_000]]),
    ("nova_text", "evaluate"): (["--data", [2000]], ["--data", [500_000]]),
    ("nova_sudoku", "evaluate"): (
        ["--max_segments", 16, "--data", [2]],
        ["--max_segments", 16, "--data", [150]],
    ),
    ("forecast", "evaluate"): (["--data", [2000]], ["--data", [20_000]]),
    ("iris", "evaluate"): ([],),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a run's folder by its name in `RUNS`, and trains it on first use."""

    @cache
    def train(run):
        (name, *options), folder = RUNS[run], tmp_path_factory.mktemp(run) / "run"
        commands.train(name, folder, *options, "--num_steps", 2, FNLAB_JIT="off")
        return folder

    return train


def write_input(run, size, folder):
    path = folder / ("input.csv" if run == "forecast" else "input.txt")
    if run == "forecast":
        times = pd.date_range("2000-01-01", periods=size, freq="h", name="time")
        wave = np.sin(np.arange(size) * 2 * np.pi / 24) + np.random.default_rng(0).random(size)
        pd.Series(wave, times, name="depot").to_csv(path)
    elif run == "nova_sudoku":
        path.write_text(sudoku.to_lines(sudoku.load_puzzles().grids[:size]))
    else:
        lines = (f"Line {i} has {i * i} words.\n" for i in itertools.count())
        path.write_text("".join(itertools.islice(itertools.chain.from_iterable(lines), size)))
    return path


@pytest.mark.parametrize(
    ("run", "verb", "options"),
    [
        pytest.param(run, verb, options, id=f"{run}-{verb}-{size}")
        for (run, verb), sizes in CASES.items()
        for size, options in zip(("small", "large"), sizes, strict=False)
    ],
)
def test_command(once, report, trained, tmp_path, run, verb, options):
    folder = trained(run)
    args = [write_input(run, *x, tmp_path) if isinstance(x, list) else x for x in options]
    if verb != "evaluate":
        args += ["--out", tmp_path / ("out.csv" if verb == "predict" else "out")]
    with commands.empty_caches() as env:
        seconds = once(lambda: commands.use(RUNS[run][0], verb, folder, *args, **env))
    if "--max_tokens" in options:
        assert (tmp_path / "out").stat().st_size >= options[options.index("--max_tokens") + 1]
    report("whole process with empty caches, s", seconds)
