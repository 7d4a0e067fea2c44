"""Peak memory of a function, in a process of its own."""

import multiprocessing
import pkgutil
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

STATUS = Path("/proc/self/status")


def peak_mib(fn, *args, compiles=False):
    """The peak above the process's size after imports.

    If `fn` compiles, a first process fills the cache, so that the compiler's memory is not counted.
    """
    if compiles:
        result_and_peak(fn, *args)
    return result_and_peak(fn, *args)[1]


def result_and_peak(fn, *args):
    """`fn(*args)` from a new process, and its peak in MiB."""
    if not STATUS.exists():
        pytest.skip("needs Linux")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, fn, args).result()


def _measure(fn, args):
    import torch._dynamo  # noqa: F401  (Both torch.optim and tracing import it.)

    before = _read("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    result = fn(*args)
    return result, _read("VmHWM") - before


def _read(field):
    return int(re.search(rf"{field}:\s+(\d+)", STATUS.read_text())[1]) / 1024


def with_process_peak(name, *args):
    """The result of the function `module:name`, and the peak of this whole process in MiB."""
    return pkgutil.resolve_name(name)(*args), _read("VmHWM")
