import json

import pytest

import fnlab


def test_profile_keeps_earlier_cases_and_goes_past_one_that_is_too_large(command, tmp_path):
    (tmp_path / "t.txt").write_text("abc " * 500)
    args = ["profile", "--system", "agent", "--data", "t.txt", "--steps", 1, "--batch_sizes", 2]
    small = "--options=--context 8 --layers 1 --width "
    assert "out of memory" in command(*args, f"{small}{2**22}")
    assert "dataloader_8" in command(*args, f"{small}8")
    (path,) = tmp_path.glob("benchmark_*.json")
    saved = json.loads(path.read_text())
    assert {"node", "chip", "torch", "device"} < saved.keys()
    assert [row.get("finite") for row in saved["results"]] == [None, True]


def test_size_appends_and_prints_a_command_that_runs(command, tmp_path):
    (tmp_path / "t.txt").write_text("abc " * 500)
    (tmp_path / "size.jsonl").write_text("{}\n")
    case = "--configs nano --engram 1 --T 8 --micro_B 2 --accum 2 --seconds 0.1 --data t.txt"
    printed = command("size", *case.split(), "--hours", 0.0001, "--tokens_per_param", 1e-6)
    _, row = map(json.loads, (tmp_path / "size.jsonl").read_text().splitlines())
    assert row["tokens_per_second"] == pytest.approx(32 * row["steps_per_second"])
    assert 0 < row["mfu"] == pytest.approx(row["tflops"] / row["matmul_tflops"])
    assert (tmp_path / "size.png").exists()
    assert "Measuring" not in command("size", *case.split(), "--reuse")
    command("agent", *printed.splitlines()[-1].split()[3:], "--output_dir", "run")
    assert fnlab.Run("run").summary()["num_params"] == row["num_params"]
