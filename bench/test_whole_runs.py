"""What a user waits for, from pressing Enter: whole processes, with empty caches."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from bench import commands, padded_text, user_models

LONG = pytest.mark.long


@pytest.mark.parametrize(
    "seconds", [10, pytest.param(60, marks=LONG), pytest.param(300, marks=LONG)]
)
@pytest.mark.parametrize("name", user_models.MODELS)
def test_fit_against_a_plain_loop(name, seconds, once, report):
    steps, theirs = commands.baseline(user_models.plain, name, seconds)
    summary, ours = once(commands.baseline, user_models.with_fit, name, steps)
    report(f"the plain loop's {steps:,} steps, s", theirs)
    report(f"fit, which compiles {summary['compiled']}, s", ours)
    report("fit over the plain loop", ours / theirs, "<= 0.5" if seconds == 300 else "<= 1.1")


def first_step(layers, smoothing=0.0, momentum=None, **env):
    args = "transformer", 1, True, layers, smoothing, momentum
    return commands.call(user_models.with_fit, *args, **env)[1]


def cold_first_step(layers):
    with commands.empty_caches() as env:
        return first_step(layers, **env)


def test_compiling_a_deep_model(once, report):
    shallow, deep = cold_first_step(2), once(cold_first_step, 24)
    report("2 layers, s", shallow)
    report("24 layers, s", deep)
    report("24 layers over 2", deep / shallow, "<= 1.5")


@LONG
def test_a_deep_model_against_torch_compile(once, report):
    ours = once(cold_first_step, 24)
    theirs = commands.baseline(user_models.with_torch_compile, 24)[1]
    report("torch.compile, s", theirs)
    report("fnlab over torch.compile", ours / theirs, "<= 0.5")


def test_compiling_after_an_edit(once, report):
    with commands.empty_caches() as env:
        cold = once(lambda: first_step(4, **env))
        times = {
            "no edit": first_step(4, **env),
            "an edit to the loss": first_step(4, smoothing=0.1, **env),
            "an edit to the optimizer": first_step(4, momentum=0.9, **env),
        }
    report("with empty caches, s", cold)
    for name, seconds in times.items():
        report(f"after {name}, s", seconds)
        report(
            f"after {name}, over the first time",
            seconds / cold,
            "" if name == "no edit" else "<= 0.333",
        )


@pytest.mark.parametrize("steps", [31, pytest.param(1000, marks=LONG)])
def test_batches_of_21_shapes(steps, once, report):
    theirs = commands.baseline(padded_text.plain, steps)[1]
    extents, ours = once(commands.baseline, padded_text.with_fit, steps)
    report("compiles", sum(extent != "nothing" for extent in extents), "<= 3")
    report("shapes that are traced", len(extents))
    report("fit, s", ours)
    report("fit over the plain loop", ours / theirs, "<= 1.1")


@contextmanager
def a_busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("compile", ["off", "on"])
def test_beside_a_busy_process(compile, once, report, tmp_path):
    def train(name):
        options = "--num_steps", 150, "--compile", compile
        return commands.train("iris", tmp_path / name, *options)

    train("first")  # This fills the cache.
    alone, alone_seconds = train("alone")
    with a_busy_core():
        beside, seconds = once(train, "beside")
    assert beside.path(150).read_bytes() == alone.path(150).read_bytes()
    training = beside.summary()["train_seconds"] / alone.summary()["train_seconds"]
    report("slowdown of training", training, "<= 2.5")
    report("slowdown of the whole process", seconds / alone_seconds, "<= 2.5")
