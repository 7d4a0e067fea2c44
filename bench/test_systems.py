"""Every system's start-up, step, inference, loading and saving, small and large."""

import importlib
import os
import subprocess
import sys
import time
from functools import partial

import pytest

import fnlab
from fnlab import perf
from fnlab.perf.timing import seconds_a_call
from fnlab.train import cli
from fnlab.train.console import quiet
from fnlab.train.lanes import Alone
from fnlab.train.loop import run

DEVICE = fnlab.find_device()
SMALL = {
    **{name: name for name in ("iris", "agent", "ternary", "nova", "forecast")},
    "sudoku": "nova --task sudoku",
}
LARGE = {
    "iris": "iris --config iris-small",
    "agent": "agent --config mini",
    "ternary": "ternary --config arb-small",
    "nova": "nova --config nova-small",
    "forecast": "forecast --config base",
}
FIRST_STEP = """
import importlib, os, sys, time
import torch
start = time.perf_counter()
from fnlab.core import jit, stepper
def first(self, batch, step=stepper.Stepper.__call__):
    step(self, batch)
    print(time.perf_counter() - start, jit.Jitted.compile_seconds, flush=True)
    os._exit(0)
stepper.Stepper.__call__ = first
importlib.import_module("experiments." + sys.argv[1]).main(sys.argv[2:])
"""


def job_of(words):
    name, *args = words.split()
    system = importlib.import_module(f"experiments.{name}")
    with quiet():
        return system.train(cli.training_options(name, system.Options, system.defaults, args))


def side_by_side(job, report, monkeypatch):
    """The rest of a system's figures. The eager step is the same function, not compiled."""
    row = perf.profile(**vars(job), steps=10, workers=[0])
    compiled = perf.time_training(job, 3, 1.0)["steps_per_second"]
    monkeypatch.setenv("FNLAB_JIT", "off")
    eager = perf.time_training(job, 3, 1.0)["steps_per_second"]
    monkeypatch.delenv("FNLAB_JIT")
    report(f"step of {row['num_params']:,} parameters, ms", 1e3 / compiled)
    report("speed over the eager step", compiled / eager, ">= 2")
    report("inference alone, ms", row["latency_one_ms"])
    report("inference in a batch, ms", row["latency_batched_ms"])
    loading = row["batch_size"] / row["loader_examples_per_second"]
    report("loading a batch, share of a step", loading * compiled)


def saving(job, path, report):
    state = job.initial_state()
    report("saving, ms", 1e3 * seconds_a_call(partial(fnlab.save, path, state), DEVICE, 3))


@pytest.mark.parametrize("name", SMALL)
def test_small(name, once, report, tmp_path, monkeypatch):
    monkeypatch.setenv("FNLAB_CACHE", str(tmp_path / "cache"))

    def first_step(folder):
        words = [*SMALL[name].split(), "--output_dir", tmp_path / folder]
        cold = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
        printed = subprocess.check_output(
            [sys.executable, "-c", FIRST_STEP, *words], env=os.environ | cold
        )
        return [float(x) for x in printed.splitlines()[-1].split()]

    report("cold compile, s", once(first_step, "cold")[1], "< 45")
    report("warm, from torch's import to the first step, s", first_step("warm")[0], "< 2")
    start = time.perf_counter()
    command = [sys.executable, "-m", f"experiments.{SMALL[name].split()[0]}", "--help"]
    subprocess.check_output(command)
    report("--help, s", time.perf_counter() - start, "< 1")
    job = job_of(SMALL[name])
    side_by_side(job, report, monkeypatch)
    saving(job, tmp_path / "state", report)


@pytest.mark.parametrize("name", LARGE)
def test_large(name, once, report, tmp_path, monkeypatch):
    once(side_by_side, job := job_of(LARGE[name]), report, monkeypatch)
    saving(job, tmp_path / "state", report)


def test_the_loop_around_the_step(once, report, tmp_path):
    job, steps = job_of("agent"), 100
    lanes, batch = Alone(job, job.initial_state()), job.data(0).to(DEVICE)
    lanes([batch])

    def overhead(i):
        bare = seconds_a_call(lambda: lanes([batch]), DEVICE, steps)
        changes = {"evaluate": None, "finish": None, "log_every": 25, "num_steps": steps + 25}
        with quiet():
            run(fnlab.Job(**vars(job) | changes | {"output_dir": tmp_path / str(i)}))
        first, *_, last = fnlab.Run(tmp_path / str(i)).metrics()
        return (last["seconds"] - first["seconds"]) / steps / bare - 1

    report("the loop adds", sorted(once(lambda: [overhead(i) for i in range(3)]))[1], "< 0.05")
