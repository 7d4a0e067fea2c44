"""A system's compiled step, on its built-in data.

As a script it is a worker, which takes as many steps as each line of its input says. The Python
of another fnlab runs it too, so it imports nothing from `bench`.
"""

import importlib
import sys
from functools import partial

import torch

import fnlab
from fnlab.loop.console import quiet
from fnlab.loop.runners import SingleRunner
from fnlab.perf.timing import seconds_a_call
from fnlab.train import cli


def job_of(words):
    """The job of a command line, such as `"nova --task sudoku"`."""
    name, *args = words.split()
    system = importlib.import_module(f"experiments.{name}")
    with quiet():
        return system.train(cli.training_options(name, system.Options, system.defaults, args))


def compiled_step(job):
    """A function that takes one step as the training loop does, on a batch that is ready."""
    return partial(SingleRunner(job, job.initial_state()), [fnlab.tree.to(job.data(0), job.device)])


def serve(words):
    job = job_of(words)
    step = compiled_step(job)
    with quiet():
        step()
    dtype = fnlab.compute_dtype(job.config["precision"], job.device)
    print(f"torch {torch.__version__} in {str(dtype).removeprefix('torch.')}", flush=True)
    for line in sys.stdin:
        seconds_a_call(step, job.device, int(line))
        print("done", flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
