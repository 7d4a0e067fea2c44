"""Every system's first run, start-up, step, inference, loading and saving, small and large."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

import fnlab
from bench import commands, loops, step_worker
from bench.system_steps import compiled_step, job_of
from fnlab import perf
from fnlab.loop.console import quiet
from fnlab.perf.timing import seconds_per_call

DEVICE = fnlab.find_device()
SMALL = {
    **{name: name for name in ("iris", "agent", "ternary")},
    "nova": "nova --task text",
    "forecast": "forecast --members 0",  # The plain loop trains MRPT, and has no combiner.
    "sudoku": "nova --task sudoku",
}
LARGE = {
    "iris-small": "iris --config iris-small",
    "agent-mini": "agent --config mini",
    "arb-small": "ternary --config arb-small",
    "nova-small": "nova --task text --config nova-small --batch_size 4",
    "forecast-base": "forecast --config base --batch_size 64 --members 0",
}
SYSTEMS = SMALL | LARGE
ALL_NAMES = [*SMALL, *(pytest.param(name, marks=pytest.mark.long) for name in LARGE)]
STEPS_PER_REQUEST = 10  # So that talking to a worker costs nothing that shows.


@contextmanager
def worker(words, other_python=None, **env):
    """A process with a system's compiled step. Gives its description, and a function that has it
    take `STEPS_PER_REQUEST` steps. Between requests it is blocked on its input."""
    if other_python:  # With -I it imports its own fnlab, whatever PYTHONPATH says.
        command = [other_python.absolute(), "-I", step_worker.__file__, words]
    else:
        command = [sys.executable, "-m", step_worker.__name__, words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=commands.ROOT, env=os.environ | env, text=True, **pipes
    ) as process:

        def answer():
            line = process.stdout.readline()
            assert line, f"the worker for {words} has ended"
            return line.strip()

        def take_steps():
            print(STEPS_PER_REQUEST, file=process.stdin, flush=True)
            answer()

        yield answer(), take_steps


def compile_step(words, other_python=None):
    with worker(words, other_python):
        pass  # A worker compiles as it starts.


@pytest.fixture(scope="module")
def compiled(request):
    """Fills the usual caches with the steps that the selected benchmarks will time.

    Nothing is timed here, so each core compiles a step.
    """
    other_python, tasks = request.config.getoption("--other-python"), {}
    for item in request.session.items:
        if "compiled" not in item.fixturenames or item.get_closest_marker("skip"):
            continue
        words = SYSTEMS[item.callspec.params["name"]]
        tasks[words] = partial(compile_step, words)
        if item.function is test_against_another_checkout:
            tasks[words, "other"] = partial(compile_step, words, other_python)
        if item.function is test_step_against_torch_compile:
            tasks[words, "torch"] = partial(commands.call, loops.fill_torch_compile_cache, words)
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for task in tasks.values():
            pool.submit(task)  # A task that fails here fails again in its own benchmark.


@pytest.mark.long
@pytest.mark.parametrize("name", SMALL)
def test_built_in(name, first_run, report):
    """The command with no options."""
    summary = first_run(*SMALL[name].split(), target="<= 120")[0].summary()
    for score in ("val_loss", "seen_accuracy", "held_out_accuracy", "solved"):
        if score in summary:
            report(score, summary[score])
    if name == "forecast":
        ratio = summary["test_crps"] / summary["linear_crps"]
        report("CRPS over the linear baseline's", ratio, "< 1")


@pytest.mark.parametrize("name", SMALL)
def test_start_up(name, compiled, once, report, tmp_path):
    words = SMALL[name].split()

    def seconds_until(prefix, *args):
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *args], stdout=subprocess.PIPE, text=True
        ) as process:
            assert any(line.startswith(prefix) for line in process.stdout)
            process.kill()
            return time.perf_counter() - start

    def first_step(folder):
        options = "--log_every=1", f"--output_dir={tmp_path / folder}"
        return seconds_until("step 1 ", "-m", "fnlab", *words, *options)

    first_step("first")  # Only the command itself caches its trace.
    seconds = once(first_step, "second")
    importing = seconds_until("done", "-c", "import torch; print('done', flush=True)")
    report("from Enter to the first step, with warm caches, s", seconds)
    report("that less the import of torch, s", seconds - importing, "< 2")
    start = time.perf_counter()
    subprocess.check_output([sys.executable, "-m", "fnlab", words[0], "--help"])
    report("--help, s", time.perf_counter() - start, "< 1")


@pytest.mark.parametrize("name", ALL_NAMES)
def test_step_against_eager(name, compiled, race, report):
    """Autocast can slow a narrow network, so the eager loop counts at its better precision."""
    job = job_of(SYSTEMS[name])
    precision = commands.precision_of(job.config)
    report("parameters", job.num_params)
    report("precision", precision)
    eager = {f"eager in {x}": loops.plain_step(job, x) for x in sorted({precision, "fp32"})}
    times = race({"fnlab": compiled_step(job)} | eager, seconds=1.5)
    best = min(times[rival] for rival in eager)
    report("speed over the faster eager loop", best / times["fnlab"], ">= 2")


@pytest.mark.parametrize("name", ALL_NAMES)
def test_step_against_torch_compile(name, compiled, race, report):
    job = job_of(SYSTEMS[name])
    steps = {"fnlab": compiled_step(job), "torch.compile": loops.plain_step(job, compile=True)}
    times = race(steps, seconds=1.5)
    report("speed over torch.compile", times["torch.compile"] / times["fnlab"], ">= 1")


@pytest.mark.other_python
@pytest.mark.parametrize("name", SMALL)
def test_against_another_checkout(name, compiled, race, report, request):
    """Each side takes its own default step, in its own default precision."""
    other_python = request.config.getoption("--other-python")
    with worker(SMALL[name]) as ours, worker(SMALL[name], other_python) as theirs:
        sides = {"this checkout": ours, "the other": theirs}
        steps = {
            f"{STEPS_PER_REQUEST} steps of {side}, on {description}": take_steps
            for side, (description, take_steps) in sides.items()
        }
        our_seconds, their_seconds = race(steps, seconds=2.5).values()
    report("speed over the other", their_seconds / our_seconds, ">= 1")


@pytest.mark.parametrize("name", ["agent", "iris"])
def test_keeping_freed_memory(name, compiled, race, report):
    """Any `MALLOC_` variable makes fnlab leave the allocator alone. This one changes nothing."""
    with worker(SMALL[name]) as (_, kept), worker(SMALL[name], MALLOC_PERTURB_="0") as (_, freed):
        steps = {f"{STEPS_PER_REQUEST} steps with the tuning": kept, "without it": freed}
        tuned, untuned = race(steps, seconds=2.5).values()
    report("speed-up", untuned / tuned, ">= 1.05")


@pytest.mark.parametrize("name", ALL_NAMES)
def test_saving_inference_and_loading(name, compiled, once, report, tmp_path):
    job = job_of(SYSTEMS[name])
    save = partial(fnlab.save, tmp_path / "state", job.initial_state())
    report("saving, ms", 1e3 * seconds_per_call(save, DEVICE, 3))
    row = once(lambda: perf.profile(**vars(job), steps=10, workers=[]))
    report("inference alone, ms", row["latency_one_ms"])
    report("inference in a batch, ms", row["latency_batched_ms"])
    share = row["examples_per_second"] / row["loader_examples_per_second"]
    report("loading a batch, share of a step", share)


@pytest.mark.parametrize("name", ["agent"])
def test_the_loop_around_the_step(name, compiled, once, report, tmp_path):
    job, steps = job_of(SMALL[name]), 100
    step = compiled_step(job)
    step()

    def overhead(i):
        bare = seconds_per_call(step, DEVICE, steps)
        changes = {
            "evaluate": None,
            "finish": None,
            "log_every": 25,
            "num_steps": steps + 25,
            "compile": True,
        }
        with quiet():
            fnlab.fit(**vars(job) | changes | {"output_dir": tmp_path / str(i)})
        first, *_, last = fnlab.Run(tmp_path / str(i)).metrics()
        return (last["seconds"] - first["seconds"]) / steps / bare - 1

    report("the loop adds", sorted(once(lambda: [overhead(i) for i in range(3)]))[1], "< 0.05")
