import shutil

import pytest
import torch

import fnlab

SMALL = ("--width", 32, "--layers", 1, "--ctx", 16)


def test_train_export_and_finetune(command, tmp_path):
    torch.save(torch.tensor(list(b"the quick brown fox. " * 200)), "a.pt")
    (tmp_path / "b.txt").write_text("jumps over a lazy dog! " * 200)
    printed = command(
        "ternary", "--data", "a.pt", "--output_dir", "run", "--num_steps", 120, *SMALL
    )
    summary = fnlab.Run("run").summary()
    assert all(word in printed for word in ("ternary weights in", "flip_rate"))
    assert summary["val_loss"] < 0.3
    command("ternary", "export", "run", "--out", "w.msgpack")
    for read in (["evaluate"], ["evaluate", "--data", "b.txt"], ["sample", "--prompt", "the"]):
        assert command("ternary", *read, "run") == command("ternary", *read, "w.msgpack")
    assert command("ternary", "evaluate", "run")["val_loss"] == summary["val_loss"]
    with pytest.raises(SystemExit, match="exists"):
        command("ternary", "export", "run", "--out", "w.msgpack")

    command(
        "ternary",
        "finetune",
        "w.msgpack",
        "--data",
        "b.txt",
        "--output_dir",
        "tuned",
        "--num_steps",
        60,
        "--lr",
        0.02,
    )
    with pytest.raises(SystemExit, match="takes no --width"):
        command("ternary", "finetune", "w.msgpack", "--data", "b.txt", "--width", 64)
    (tmp_path / "w.msgpack").unlink()
    command("ternary", "finetune", "--output_dir", "tuned", "--resume", "--num_steps", 70)
    base = fnlab.Run("run").load(best=True)["params"]
    torch.testing.assert_close(fnlab.Run("tuned").load()["opt_state"]["model"], base)
    shutil.rmtree("run")
    command("ternary", "export", "tuned")
    assert command("ternary", "evaluate", "tuned/export.msgpack")["val_loss"] < 0.5


def test_the_default_model_meets_its_sizes_on_disk(command, tmp_path):
    (tmp_path / "t.txt").write_text("abc " * 1000)
    command("ternary", "--data", "t.txt", "--output_dir", "run", "--num_steps", 1)
    command("ternary", "export", "run")
    summary = fnlab.Run("run").summary()
    weights, stored = (
        summary["ternary_weights"],
        (tmp_path / "run" / summary["checkpoint"]).stat().st_size,
    )
    assert summary["state_bytes"] < stored <= 1.35 * weights
    assert 8 * (tmp_path / "run/export.msgpack").stat().st_size <= 1.8 * weights


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--parts", "graph"], "needs vq"),
        (["--parts", "vq,magic"], "there is no part magic"),
        (["--accum_threshold", 500], "from 1 to 126"),
    ],
)
def test_bad_options(command, args, message):
    with pytest.raises(SystemExit, match=message):
        command("ternary", *args)
