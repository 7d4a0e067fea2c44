"""Commands in real processes."""

import os
import random
import subprocess
import sys
import time

import pytest

import fnlab

IRIS = "iris --data synthetic --num_samples 64 --width 8 --heads 1 --num_iterations 1 --no-remat"
AGENT = "agent --width 16 --layers 1 --heads 2 --context 32 --engram"


def test_help_needs_no_torch():
    for args in ([], ["iris", "--help"], ["agent", "sample", "--help"], ["ternary", "--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "experiments", *args]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "usage" in result.stdout
        assert " torch\n" not in result.stderr


@pytest.mark.parametrize("arguments", [IRIS, AGENT], ids=["iris", "agent"])
def test_killed_at_random_moments_a_compiled_run_ends_bit_identical(tmp_path, arguments):
    def start(name, *more):
        often = "--num_steps 150 --log_every 3 --save_every 7 --eval_every 50"
        command = [
            "-m",
            "experiments",
            *f"{arguments} {often}".split(),
            "--output_dir",
            tmp_path / name,
        ]
        return subprocess.Popen(
            [sys.executable, *command, *more], env=os.environ | {"FNLAB_JIT": "on"}
        )

    assert start("whole").wait() == 0
    whole, cut, rng = fnlab.Run(tmp_path / "whole"), fnlab.Run(tmp_path / "cut"), random.Random(0)
    for target in (1, 40, 90):
        process = start("cut", "--resume")
        while process.poll() is None and not any(row["step"] > target for row in cut.metrics()):
            time.sleep(0.005)
        time.sleep(0.02 * rng.random())
        process.kill()
        process.wait()
    assert start("cut", "--resume").wait() == 0
    assert cut.path(150).read_bytes() == whole.path(150).read_bytes()
    assert [r | {"seconds": 0} for r in cut.metrics()] == [
        r | {"seconds": 0} for r in whole.metrics()
    ]
