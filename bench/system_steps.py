"""A system's job and its compiled step, on its built-in data."""

from functools import partial

import fnlab
from fnlab.cli.parsing import parse_given
from fnlab.loop.console import quiet
from fnlab.loop.runners import SingleRunner
from fnlab.train.lookup import find_system
from fnlab.train.resolving import resolve_options
from fnlab.train.running import make_job


def job_of(words):
    """The job of a command line, such as `"nova --task sudoku"`."""
    name, *args = words.split()
    system = find_system(name)
    with quiet():
        return make_job(system, resolve_options(system, parse_given(system.options, name, args)))


def compiled_step(job):
    """A function that takes one step as the training loop does, on a batch that is ready."""
    return partial(SingleRunner(job, job.initial_state()), [fnlab.tree.to(job.data(0), job.device)])
