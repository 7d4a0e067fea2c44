import json
import shutil

import numpy as np
import pytest

import fnlab

SMALL = ("--width", 32, "--layers", 2, "--heads", 2, "--context", 16, "--swa_window", 8)
LINE = "el niño come 🍎, ¡zas! "


def test_it_learns_a_text_and_a_moved_run_continues_it(command, tmp_path):
    (tmp_path / "a b.txt").write_text(LINE * 200)
    command(
        "agent", "--data", "a b.txt", "--output_dir", "run", "--num_steps", 150, "--engram", *SMALL
    )
    summary = fnlab.Run("run").summary()
    assert command("agent", "evaluate", "run")["val_loss"] == summary["val_loss"] < 0.3
    assert (
        command("agent", "evaluate", "run", "--data", "a b.txt")["tokens"]
        == len(LINE.encode()) * 200 - 1
    )
    (tmp_path / "a b.txt").unlink()
    shutil.move("run", "moved")
    greedy = (
        "sample",
        "moved",
        "--prompt",
        LINE * 2,
        "--temperature",
        0,
        "--max_tokens",
        len(LINE.encode()),
    )
    assert command("agent", *greedy) == LINE * 3 + "\n"
    command("agent", *greedy, "--num", 2, "--out", "out.txt")
    assert (tmp_path / "out.txt").read_text() == f"{LINE * 3}\n---\n{LINE * 3}\n"
    with pytest.raises(SystemExit, match="exists"):
        command("agent", *greedy, "--out", "out.txt")


def test_the_best_weights_are_kept_when_a_small_corpus_overfits(command, tmp_path):
    letters = np.random.default_rng(0).choice(list("abcdefgh"), 400)
    (tmp_path / "noise.txt").write_text("".join(letters))
    command(
        "agent",
        "--data",
        "noise.txt",
        "--output_dir",
        "run",
        "--eval_every",
        20,
        "--num_steps",
        200,
        *SMALL,
    )
    run = fnlab.Run("run")
    assert run.summary()["val_loss"] == pytest.approx(run.summary()["best_val_loss"])
    assert run.summary()["val_loss"] < run.metrics()[-1]["val_loss"] - 0.1


@pytest.mark.parametrize(
    "more",
    [
        ("--tokenizer", "bpe", "--vocab_size", 300, "--accum", 2),
        ("--table_optimizer", "sinkhorn", "--engram"),
        ("--optimizer", "adamw", "--remat"),
    ],
)
def test_documents_train_and_resume_with_each_option(command, tmp_path, more):
    (tmp_path / "d.jsonl").write_text(
        "".join(json.dumps({"text": LINE * n}) + "\n" for n in range(1, 20))
    )
    options = ("--data", "d.jsonl", "--output_dir", "run", "--log_every", 5)
    command("agent", *options, "--num_steps", 10, *SMALL, *more)
    command("agent", "--output_dir", "run", "--resume", "--num_steps", 20)
    rows = fnlab.Run("run").metrics()
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.5
    assert command("agent", "sample", "run", "--prompt", "el", "--max_tokens", 5).startswith("el")


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("short", r"needs about [\d,]+")])
def test_too_little_text_says_how_much_is_needed(command, tmp_path, text, message):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(SystemExit, match=message):
        command("agent", "--data", "t.txt")


def test_a_run_keeps_its_tokenizer_and_notices_other_data(command, tmp_path):
    (tmp_path / "t.txt").write_text(LINE * 200)
    bpe = fnlab.data.load_text("t.txt", tokenizer="bpe", vocab_size=260).tokenizer
    (tmp_path / "tokenizer.json").write_text(json.dumps(json.loads(bpe.to_json())["spec"]))
    command(
        "agent",
        "--data",
        "t.txt",
        "--tokenizer",
        "tokenizer.json",
        "--output_dir",
        "run",
        "--num_steps",
        2,
        *SMALL,
    )
    (tmp_path / "tokenizer.json").unlink()
    assert "stretches" in command("agent", "--output_dir", "run", "--resume", "--num_steps", 3)
    (tmp_path / "t.txt").write_text(LINE * 300)
    with pytest.raises(SystemExit, match="the data has changed"):
        command("agent", "evaluate", "run")


def test_ids_that_are_not_text_are_all_scored(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(256))
    assert fnlab.data.load_text(tmp_path / "ids.npy").tokenizer.token_bytes.min() == 1


def test_options_that_cannot_apply_are_refused(command):
    with pytest.raises(SystemExit, match=r"--token_dtype is for a \.bin file"):
        command("agent", "--token_dtype", "uint8")
    with pytest.raises(
        SystemExit, match="agent has no verb smaple: its verbs are evaluate, sample"
    ):
        command("agent", "smaple", "run")
