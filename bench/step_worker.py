"""A worker that trains a system on one ready batch, for as many steps as each input line says.

The Python of another checkout runs this file too, so it uses only names that every release has.
"""

import importlib
import sys
from contextlib import redirect_stdout, suppress
from unittest import mock

import torch

import fnlab

NEVER = 10**9  # Steps.


class Enough(BaseException):
    """Ends a call early."""


def job_of(words):
    """The job of a command line, taken from the command just before it would train."""
    name, *args = words.split()
    with mock.patch.object(fnlab.Job, "initial_state", autospec=True, side_effect=Enough) as start:
        with suppress(Enough):
            importlib.import_module(f"experiments.{name}").main(args)
        return start.call_args.args[0]


def serve(words, replies):
    job = job_of(words)
    batch = fnlab.tree.to(job.data(0), job.device)
    dtype = str(fnlab.compute_dtype(job.config["precision"], job.device)).removeprefix("torch.")
    reply, last_step = f"torch {torch.__version__} in {dtype}", 2

    def data(step):
        nonlocal reply, last_step
        if step == last_step:
            print(reply, file=replies, flush=True)
            reply, last_step = "done", step + int(sys.stdin.readline() or sys.exit())
        return batch

    rarely = dict.fromkeys(["num_steps", "log_every", "eval_every", "save_every"], NEVER)
    fnlab.fit(job.init, job.step, job.params, data, device=job.device, **rarely)


if __name__ == "__main__":
    standard_output = sys.stdout
    with redirect_stdout(sys.stderr):
        serve(sys.argv[1], standard_output)
