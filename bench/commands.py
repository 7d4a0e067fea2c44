"""Run a command or a baseline as a user does, in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import fnlab
from fnlab.core.files import cache_dir, to_json
from fnlab.core.precision import DTYPES

ROOT = Path(__file__).parent.parent
CALL = """
import json, pkgutil, sys
result = pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))
print("\\n" + json.dumps(result))
"""


def train(name, folder, *args, **env):
    """The run, and the seconds that the whole process took."""
    command = [sys.executable, "-m", f"experiments.{name}", "--output_dir", folder, *map(str, args)]
    start = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | env)
    return fnlab.Run(folder), time.perf_counter() - start


def use(name, verb, folder, *args, **env):
    """The seconds that a whole process takes to run a verb, such as `sample`, on a finished run."""
    command = [sys.executable, "-m", "fnlab", name, verb, folder, *map(str, args)]
    start = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | env, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def call(fn, *args, python=sys.executable, **env):
    """`fn(*args)` in a new process, and that process's seconds. Values travel as JSON."""
    command = [python, "-c", CALL, f"{fn.__module__}:{fn.__name__}", to_json(args)]
    start = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | env, cwd=ROOT)
    return json.loads(printed.splitlines()[-1]), time.perf_counter() - start


def baseline(fn, *args, python=sys.executable):
    """As `call`, with the empty caches that fnlab's own first run has."""
    with empty_caches() as env:
        return call(fn, *args, python=python, **env)


@contextmanager
def empty_caches():
    """Environment variables under which fnlab, Inductor and Triton find nothing cached.

    Inductor keeps its precompiled headers under `TMPDIR`, wherever its other files go. Afterwards
    what fnlab cached joins its usual cache, so that no later benchmark compiles the same step.
    """
    with tempfile.TemporaryDirectory() as folder:
        names = ("FNLAB_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        yield {"TMPDIR": folder} | {name: str(Path(folder, name)) for name in names}
        for entry in list(Path(folder, "FNLAB_CACHE").glob("*/*/")):
            usual = cache_dir(entry.parent.name) / entry.name
            if not usual.exists():
                shutil.move(entry, usual)


def precision_of(config):
    """The precision that a job or run with this config computes in: "bf16", "fp16" or "fp32"."""
    dtype = fnlab.compute_dtype(config["precision"], fnlab.find_device(config["device"]))
    return next(name for name in DTYPES if DTYPES[name] == dtype)
