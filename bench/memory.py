"""Peak memory of a function, in a process of its own."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

STATUS = Path("/proc/self/status")


def peak_mib(fn, *args):
    """The peak above the process's size after imports. A first process fills the compile cache."""
    if not STATUS.exists():
        pytest.skip("needs Linux")
    context = multiprocessing.get_context("spawn")
    for _ in range(2):
        with ProcessPoolExecutor(1, context) as pool:
            peak = pool.submit(_measure, fn, args).result()
    return peak


def _measure(fn, args):
    import torch._dynamo  # noqa: F401  (Both torch.optim and tracing import it.)

    before = _read("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    fn(*args)
    return _read("VmHWM") - before


def _read(field):
    return int(re.search(rf"{field}:\s+(\d+)", STATUS.read_text())[1]) / 1024
