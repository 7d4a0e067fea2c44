import shutil
from dataclasses import asdict

import pytest
import torch

import fnlab
from fnlab.checkpoint.exports import save_export
from fnlab.data.text.tokenizer import ByteTokenizer
from fnlab.methods import ternary
from fnlab.models import Arb, ArbConfig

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


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
def test_a_large_model_samples_from_two_bits_a_weight(tmp_path):
    shape = ArbConfig(width=512, layers=1)
    params = ternary.pack({n: torch.randn(x.shape) / 20 for n, x in Arb(shape).named_parameters()})
    described = {"model": asdict(shape), "saved_tokenizer": ByteTokenizer().to_json()}
    save_export(tmp_path / "a.msgpack", {"system": "ternary"} | described, {"params": params})
    model = fnlab.load_model(tmp_path / "a.msgpack", device="cpu")
    generator, weights = model._generator(4, {})
    assert sum(hasattr(x, "two_bits") for x in weights.values()) == 3
    tokens, exact = torch.randint(255, (2, 5)), model.functions("torch")
    logits = generator.decode(weights, tokens, None)[0]
    expected = exact.decode(exact.weights, tokens, None)[0]
    torch.testing.assert_close(logits, expected, atol=0.03, rtol=0)
    assert model.sample("a", 2, max_tokens=4) == model.sample("a", 2, max_tokens=4, backend="torch")


def test_int8_training_learns_and_resumes(command, tmp_path):
    (tmp_path / "t.txt").write_text("the quick brown fox. " * 200)
    common = "ternary", "--data", "t.txt", "--backend", "int8", *SMALL
    command(*common, "--output_dir", "run", "--num_steps", 30, "--save_every", 20)
    assert fnlab.Run("run").summary()["val_loss"] < 1
    command(*common, "--output_dir", "again", "--resume", fnlab.Run("run").path(20))
    torch.testing.assert_close(*(fnlab.Run(x).load()["params"] for x in ("run", "again")))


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
