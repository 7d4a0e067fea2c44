"""While the machine is busy, extra OpenMP threads are held, and results stay the same."""

import itertools
import time
from pathlib import Path

import pytest
import torch

from fnlab.core import contention

TASKS = Path("/proc/self/task")

pytestmark = pytest.mark.skipif(
    not (Path("/proc/self/schedstat").exists() and contention._openmp()), reason="needs GNU OpenMP"
)


def threads():
    return {task.name for task in TASKS.iterdir()}


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_threads_are_held_only_while_the_machine_is_busy(monkeypatch):
    x, clock, is_busy = torch.randn(300, 300), itertools.count(), [True]
    expected = (x @ x).exp().sum(0)
    monkeypatch.setattr(contention, "SECONDS_BETWEEN_CHECKS", 0.01)
    monkeypatch.setattr(contention, "_seconds_waited", lambda: {"1": next(clock) * is_busy[0]})
    before = threads()
    with contention.sharing_the_cores():
        wait_until(lambda: len(threads() - before) >= 3)  # The watcher, the holder and its team.
        assert torch.equal((x @ x).exp().sum(0), expected)
        is_busy[0] = False
        wait_until(lambda: len(threads() - before) == 1)
    wait_until(lambda: not threads() - before)


def test_the_waiting_time_of_every_thread_is_read():
    first, second = contention._seconds_waited(), contention._seconds_waited()
    assert first and all(0 <= first[name] <= second[name] for name in first.keys() & second.keys())
