"""Commands in real processes."""

import importlib
import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fnlab import Run
from tests.train import trainers


def test_help_needs_no_torch():
    for args in ([], ["iris", "--help"], ["agent", "sample", "--help"], ["size", "--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "fnlab", *args]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "usage" in result.stdout
        assert " torch\n" not in result.stderr and " experiments\n" not in result.stderr


def train(args, jit):
    os.environ["FNLAB_JIT"] = jit
    importlib.import_module(f"experiments.{args[0]}").main(args[1:])


def kill_and_resume(system, jit, kills, steps):
    """Each kill comes at a random moment: of the start, the steps or a save."""
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["torch._dynamo", "matplotlib.figure", "pandas", "pytest"])
    often = f"--num_steps {steps} --log_every 2 --save_every 3 --eval_every 12 --resume"
    args, whole, cut = [*trainers.arguments(system), *often.split()], Run("whole"), Run("cut")

    def start(run):
        job = [*args, "--output_dir", str(run.folder)], jit
        process = context.Process(target=in_environment, args=(dict(os.environ), train, *job))
        process.start()
        return process

    def kill(process, when):
        while process.is_alive() and not when():
            time.sleep(0.0005)
        process.kill()
        process.join()

    if jit == "on":
        kill(start(cut), lambda: any(Path(os.environ["FNLAB_CACHE"]).glob("kernels/*.partial")))
    for target in sorted(rng.sample(range(steps - 6), kills)):
        process, saving = start(cut), rng.random() < 0.5
        began = time.time()

        def due(target=target, saving=saving, began=began):
            log = cut.folder / "metrics.jsonl"
            reached = cut.metrics() and cut.metrics()[-1]["step"] > target
            partial = any(cut.folder.glob("checkpoints/.*.partial"))
            return reached and log.stat().st_mtime > began and (partial or not saving)

        kill(process, due)
        assert process.exitcode in (0, -9)
    for run in (cut, whole):
        process = start(run)
        process.join()
        assert process.exitcode == 0
    for path in (Run.path, lambda run, steps: run.best):
        assert path(cut, steps).read_bytes() == path(whole, steps).read_bytes()
    assert [r | {"seconds": 0} for r in cut.metrics()] == [
        r | {"seconds": 0} for r in whole.metrics()
    ]


def in_environment(environment, fn, *args):
    os.environ.update(environment)
    fn(*args)


@pytest.mark.parametrize("system", trainers.OPTIONS)
def test_killed_and_resumed_a_run_ends_bit_identical(system, tmp_path, monkeypatch):
    """`KILLS=17` makes it over 100 kills in all, and `KILLS_JIT=on` compiles."""
    monkeypatch.chdir(tmp_path)
    kills = int(os.environ.get("KILLS", 2))
    kill_and_resume(system, os.environ.get("KILLS_JIT", "off"), kills, 6 * kills + 6)


@pytest.mark.compiled
def test_so_does_a_compiled_run_that_is_also_killed_as_it_builds_its_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kill_and_resume("agent", "on", 3, 60)
