"""What users run: each system's really compiled steps equal its eager ones."""

from dataclasses import replace

import pytest

import fnlab
from fnlab.cli.parsing import parse_given
from fnlab.loop.fitting import run
from fnlab.train.lookup import find_system
from fnlab.train.resolving import resolve_options
from fnlab.train.running import make_job
from tests.loop.compiled_steps import STEPS, compared, libraries
from tests.train import trainers

pytestmark = pytest.mark.compiled


@pytest.fixture(autouse=True)
def really_compiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = libraries()
    yield
    assert libraries() > before


def job_of(system, *more):
    """The command's job, without the validation and samples that would need compiles too."""
    name, *args = trainers.arguments(system)
    args += map(str, ["--num_steps", STEPS, "--warmup_steps", 1, "--device", "cpu", *more])
    found = find_system(name)
    options = resolve_options(found, parse_given(found.options, name, args))
    job = replace(make_job(found, options), evaluate=None, finish=None, output_dir=None)
    return job, options.precision


@pytest.mark.parametrize("system", trainers.OPTIONS)
def test_a_system_in_its_default_precision(system):
    job, precision = job_of(system)
    with compared(precision):
        run(job)


def test_iris_with_a_caption_memory():
    job, precision = job_of("iris", "--caption_memory", 4, "--convolutions", "off")
    with compared(precision):
        run(job)


def test_a_vmapped_sweep_in_fp32():
    def member(lr, seed):
        return job_of("agent", "--lr", lr, "--seed", seed, "--precision", "fp32", "--no_engram")[0]

    with compared("fp32"):
        fnlab.sweep(member, {"lr": [0.003, 0.01], "seed": [0, 1]}, chunk=4)
