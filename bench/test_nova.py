"""Nova on hard Sudoku, the work that halting saves, and text against the reference recipe."""

import time
from functools import partial

import pytest
import torch

import fnlab
from bench import commands
from bench.baselines import nova as baseline
from bench.memory import peak_mib
from fnlab import optim, random
from fnlab.data import sudoku
from fnlab.methods import deep_supervision as ds
from fnlab.models import NovaConfig, TextNova
from fnlab.train.nova import NovaOptions
from fnlab.train.nova.sudoku import SudokuData
from fnlab.train.nova.text import TextReasoner

SUDOKU_STEPS = 10_000


@pytest.mark.long
def test_nova_on_sudoku(first_run, report, real_data):
    path = real_data("sudoku_hard.txt")
    run, _ = first_run("nova", "--data", path, "--num_steps", SUDOKU_STEPS, target="<= 600")
    report("solved as given", run.summary()["solved"], ">= 0.95")
    report("solved at 36 clues", run.summary()["solved_at_36_clues"], ">= 0.99")
    report_halting(run, report)


def report_halting(run, report):
    """Halting's speed over the least fixed depth that solves as many of the run's puzzles."""
    model = fnlab.load_model(run.folder, "cpu")
    reasoner, params, val = model.reasoner, model.params, SudokuData(model.options).val

    def attempt(grids, depth, halting):
        start = time.perf_counter()
        answers = reasoner.answer(params, grids, depth, halting).output.argmax(-1).numpy() + 1
        return (answers == val.solutions).all(1).mean(), time.perf_counter() - start

    report("solved as given in 16 segments", attempt(val.grids, 16, True)[0])
    attempt = partial(attempt, sudoku.reveal(val.grids, val.solutions, 36))
    share, halting = attempt(16, True)
    short, enough = 0, 16  # A deeper run is seldom less accurate, so bisect.
    while enough - short > 1:
        middle = (short + enough) // 2
        short, enough = (short, middle) if attempt(middle, False)[0] >= share else (middle, enough)
    report("solved at 36 clues in 16 segments", share)
    report("puzzles per second, with halting", len(val) / halting)
    report(f"speed over a fixed depth of {enough}", attempt(enough, False)[1] / halting, ">= 3")


@pytest.mark.long
def test_nova_on_text(first_run, report, real_data):
    path = real_data("tinyshakespeare.txt")
    run, seconds = first_run("nova", "--data", path)
    ours = run.summary()
    report("val_loss", ours["val_loss"])
    report(f"by segment, at a mean depth of {ours['mean_segments']:.2f}", ours["loss_by_segment"])
    precision = commands.precision_of(run.config())
    theirs, their_seconds = commands.baseline(baseline.train, path, precision)
    report("baseline's val_loss", theirs["val_loss"])
    report("baseline's training, s", theirs["train_seconds"])
    report("baseline's whole process, s", their_seconds)
    report("val_loss above the baseline's", ours["val_loss"] - theirs["val_loss"], "<= 0")
    report("whole process over the baseline's", seconds / their_seconds, "<= 0.25")


@pytest.mark.long
def test_plain_transformer_at_nova_time(once, report, real_data, tmp_path):
    """An agent of Nova's width trains for about as long as Nova's default run, less compiling."""
    path = real_data("tinyshakespeare.txt")

    def summary(name, folder, *args):
        return commands.train(name, tmp_path / folder, "--data", path, *args)[0].summary()

    shape = (
        "--width=128",
        "--layers=2",
        "--heads=2",
        "--kv_heads=2",
        "--context=64",
        "--num_steps",
    )
    ours, trial = summary("nova", "nova"), summary("agent", "trial", *shape, 300)
    steps = round(trial["step"] * ours["train_seconds"] / trial["train_seconds"])
    theirs = once(summary, "agent", "agent", *shape, steps)
    for name, ended in {"Nova": ours, "the transformer": theirs}.items():
        report(f"val_loss of {name} after {ended['train_seconds']:.0f} s", ended["val_loss"])


def steps_of(segments):
    reasoner = TextReasoner(TextNova(NovaConfig(width=128, layers=1), 256, 128), NovaOptions())
    init, step = ds.make_step(
        reasoner.recurrence, reasoner.score, optim.adamw(1e-3), max_segments=segments
    )
    state = (params := reasoner.initial_params), init(params, random.key(0))
    fast, batch = fnlab.jit(step, donate=(0, 1)), reasoner.batch(torch.randint(256, (128, 129)))
    for _ in range(32 // segments):  # As many segments in all, for the allocator to settle.
        state = fast(*state, batch)[:2]


@pytest.mark.long
def test_nova_memory(once, report):
    shallow, deep = once(lambda: [peak_mib(steps_of, n, compiles=True) for n in (2, 16)])
    report("2 segments, MiB", shallow)
    report("16 segments over 2", deep / shallow, "<= 1.1")
