"""Nova on hard Sudoku, the work that halting saves, and text against the reference recipe."""

import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fnlab
from bench import commands
from bench.memory import peak_mib
from experiments import nova
from fnlab import optim, random
from fnlab.data import load_text, random_windows, scoring_windows, sudoku
from fnlab.methods import deep_supervision as ds, nats_per_byte
from fnlab.models import NovaConfig, TextNova
from fnlab.train.reasoning import TextReasoner

REFERENCE = NovaConfig(width=128, layers=1, rule="hrm", h_cycles=2, l_cycles=2, halting="none")
STEPS, BATCH, CONTEXT, SEGMENTS = 1000, 12, 64, 4
LR = 6e-3  # The best of 1.5e-3, 3e-3, 6e-3 and 1e-2 under `--config reference`.


@pytest.mark.long
def test_nova_on_sudoku(once, report, real_data, tmp_path):
    path = real_data("sudoku_hard.txt")
    run, seconds = once(commands.train, "nova", tmp_path, "--task", "sudoku", "--data", path)
    report("whole process, s", seconds, "<= 600")
    report("training, s", run.summary()["train_seconds"])
    report("solved as given", run.summary()["solved"], ">= 0.4")
    report("solved at 36 clues", run.summary()["solved_at_36_clues"], ">= 0.99")

    _, reasoner, params = nova.restore(nova.RunOptions(run=tmp_path, device="cpu"), "sudoku", None)
    val = sudoku.split(sudoku.load_puzzles(path))[1]

    def attempt(grids, depth, halting):
        start = time.perf_counter()
        answers = reasoner.answer(params, grids, depth, halting).output.argmax(-1).numpy() + 1
        return (answers == val.solutions).all(1).mean(), time.perf_counter() - start

    report("solved as given in 16 segments", attempt(val.grids, 16, True)[0])
    attempt = partial(attempt, sudoku.reveal(val.grids, val.solutions, 36))
    for limit in (16, reasoner.max_segments):
        share, halting = attempt(limit, True)
        short, enough = 0, limit  # A deeper run is seldom less accurate, so bisect.
        while enough - short > 1:
            middle = min((short + enough) // 2, 2 * short + 8)
            short, enough = (
                (short, middle) if attempt(middle, False)[0] >= share else (middle, enough)
            )
        report(
            f"up to {limit} segments: solved, and puzzles a second", f"{share} {1000 / halting:.0f}"
        )
        report(f"speed over a fixed depth of {enough}", attempt(enough, False)[1] / halting, ">= 3")


def eager_reference(corpus):
    """Its training seconds and validation loss."""
    torch.manual_seed(0)
    model, (tokens, val) = TextNova(REFERENCE, 256, CONTEXT), corpus.split(CONTEXT)
    rates, rows = (
        optim.warmup_cosine(LR, 100, STEPS, 1e-4),
        random_windows(tokens, CONTEXT, BATCH, 0),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1, (0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: rates(i).item())
    start = time.perf_counter()
    for i in range(STEPS):
        batch = TextReasoner.batch(rows(i))
        carry = model.start(batch)
        optimizer.zero_grad()
        for _ in range(SEGMENTS):
            logits, carry, _ = model(fnlab.tree.map(torch.detach, carry), batch)
            F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    seconds, reasoner = (
        time.perf_counter() - start,
        TextReasoner(model.eval(), SEGMENTS, 0.5, False),
    )
    losses = partial(reasoner.losses, reasoner.initial_params)
    windows = scoring_windows(val, CONTEXT, 32)
    return seconds, nats_per_byte(losses, windows, corpus.tokenizer.token_bytes)


@pytest.mark.long
def test_nova_on_text(once, report, real_data, tmp_path):
    path = real_data("tinyshakespeare.txt")
    seconds, loss = eager_reference(load_text(path))
    report(f"the reference's val_loss after {seconds:.0f} s", loss)
    ours = once(commands.train, "nova", tmp_path / "nova", "--data", path)[0].summary()
    report("val_loss", ours["val_loss"], f"<= {loss:.3f}")
    report("share of the reference's time", ours["train_seconds"] / seconds, "<= 0.25")
    report(f"by segment, at a mean depth of {ours['mean_segments']:.2f}", ours["loss_by_segment"])

    def plain(steps):
        shape = "--width 128 --layers 2 --heads 2 --kv_heads 2 --context 64 --num_steps"
        args = (tmp_path / str(steps), "--data", path, *shape.split(), steps)
        return commands.train("agent", *args)[0].summary()

    theirs = plain(round(300 * ours["train_seconds"] / plain(300)["train_seconds"]))
    report(f"a plain transformer after {theirs['train_seconds']:.0f} s", theirs["val_loss"])


def steps_of(segments):
    reasoner = TextReasoner(TextNova(NovaConfig(width=128, layers=1), 256, 128), 1, 0.5, False)
    init, step = ds.make_step(
        reasoner.recurrence, reasoner.score, optim.adamw(1e-3), max_segments=segments
    )
    state = (params := reasoner.initial_params), init(params, random.key(0))
    fast, batch = fnlab.jit(step, donate=(0, 1)), reasoner.batch(torch.randint(256, (128, 129)))
    for _ in range(32 // segments):  # As many segments in all, for the allocator to settle.
        state = fast(*state, batch)[:2]


@pytest.mark.long
def test_nova_memory(once, report):
    shallow, deep = peak_mib(steps_of, 2), once(peak_mib, steps_of, 16)
    report("2 segments, MiB", shallow)
    report("16 segments over 2", deep / shallow, "<= 1.1")
