"""Every system's start-up, step, inference, loading and saving, small and large."""

import importlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import fnlab
from bench.loops import plain_step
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
    "iris-small": "iris --config iris-small",
    "agent-mini": "agent --config mini",
    "arb-small": "ternary --config arb-small",
    "nova-small": "nova --config nova-small --batch_size 4",
    "forecast-base": "forecast --config base --batch_size 64",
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
system = importlib.import_module("experiments." + sys.argv[1])
system.main([*sys.argv[2:], f"--output_dir={os.getpid()}"])
"""


def job_of(words):
    name, *args = words.split()
    system = importlib.import_module(f"experiments.{name}")
    with quiet():
        return system.train(cli.training_options(name, system.Options, system.defaults, args))


@pytest.fixture(scope="module", autouse=True)
def empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FNLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def first_step(words, folder):
    """Seconds from torch's import to it, and those of compiling. torch's caches are in `folder`."""
    folder.mkdir(exist_ok=True)
    own = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TMPDIR": str(folder)}
    command = [sys.executable, "-c", FIRST_STEP, *words.split()]
    printed = subprocess.check_output(command, env=os.environ | own, cwd=folder)
    return [float(x) for x in printed.splitlines()[-1].split()]


@pytest.mark.parametrize("name", SMALL)
def test_start_up(name, once, report, tmp_path):
    report("cold compile, s", once(first_step, SMALL[name], tmp_path)[1], "< 45")
    warm = first_step(SMALL[name], tmp_path)[0]
    report("warm, from torch's import to the first step, s", warm, "< 2")
    start = time.perf_counter()
    subprocess.check_output([sys.executable, "-m", "experiments", SMALL[name].split()[0], "--help"])
    report("--help, s", time.perf_counter() - start, "< 1")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Nothing is timed here, so each core compiles a step."""
    start = partial(first_step, folder=tmp_path_factory.mktemp("starts"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(start, [*LARGE.values(), *SMALL.values()]))


@pytest.mark.parametrize("name", SMALL | LARGE)
def test_system(name, compiled, race, report, tmp_path):
    job = job_of((SMALL | LARGE)[name])
    row, state = perf.profile(**vars(job), steps=2, workers=[]), job.initial_state()
    report(
        "saving, ms", 1e3 * seconds_a_call(partial(fnlab.save, tmp_path / "a", state), DEVICE, 3)
    )
    lanes, batch = Alone(job, state), fnlab.tree.to(job.data(0), DEVICE)
    times = race({"step": partial(lanes, [batch]), "eager loop": plain_step(job)}, seconds=1.5)
    report(
        f"speed over it, {row['num_params']:,} parameters",
        times["eager loop"] / times["step"],
        ">= 2",
    )
    report("inference alone, ms", row["latency_one_ms"])
    report("inference in a batch, ms", row["latency_batched_ms"])
    loading = row["batch_size"] / row["loader_examples_per_second"]
    report("loading a batch, share of a step", loading / times["step"])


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
