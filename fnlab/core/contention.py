"""Keeping torch's CPU threads from spinning while another program needs the cores.

An OpenMP thread that waits for the others spins for some milliseconds before it sleeps. That is
fastest on an idle machine. On a busy one it holds the core that the awaited thread needs, and each
operator then takes a whole time slice. GNU OpenMP reads its settings only once, but it stops
spinning whenever it has more threads than there are cores. So while the machine is busy, this
module keeps some extra OpenMP threads asleep. No result changes, since the work is split as before.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

SECONDS_BETWEEN_CHECKS = 0.2
# The machine is busy if our threads, taken together, wait for a core for this share of the time.
BUSY_ABOVE, IDLE_BELOW = 0.25, 0.08


@contextmanager
def sharing_the_cores() -> Iterator[None]:
    """Inside the block, torch's threads sleep instead of spinning whenever the machine is busy."""
    with _in_a_thread(_watch) if Path("/proc/self/schedstat").exists() else nullcontext():
        yield


@contextmanager
def _in_a_thread(run: Callable[[threading.Event], None]) -> Iterator[None]:
    """Call `run(stop)` in another thread. After the block, set `stop` and wait for the thread."""
    stop = threading.Event()
    thread = threading.Thread(target=run, args=(stop,), name="fnlab-contention", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _watch(stop: threading.Event) -> None:
    with ExitStack() as sleepers:
        is_busy, then, waited = False, time.monotonic(), _seconds_waited()
        while not stop.wait(SECONDS_BETWEEN_CHECKS):
            now, total = time.monotonic(), _seconds_waited()
            share = sum(x - waited.get(thread, 0) for thread, x in total.items()) / (now - then)
            was_busy, limit = is_busy, IDLE_BELOW if is_busy else BUSY_ABOVE
            is_busy = share > limit and _openmp() is not None
            if is_busy and not was_busy:
                sleepers.enter_context(_in_a_thread(_hold_sleeping_threads))
            elif not is_busy:
                sleepers.close()
            then, waited = now, total


def _seconds_waited() -> dict[str, float]:
    """For each thread of this process, how long it has been ready to run without having a core."""
    waited = {}
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread has ended.
            waited[task.name] = int((task / "schedstat").read_bytes().split()[1]) / 1e9
    return waited


def _hold_sleeping_threads(stop: threading.Event) -> None:
    """Start a team of OpenMP threads with nothing to do. They end when this thread does."""
    openmp = _openmp()
    assert openmp
    do_nothing = ctypes.cast(openmp.omp_get_thread_num, ctypes.c_void_p)
    openmp.GOMP_parallel(do_nothing, None, (os.process_cpu_count() or 1) + 1, 0)
    stop.wait()


def _openmp() -> ctypes.CDLL | None:
    """Return GNU OpenMP, if torch has loaded it."""
    with suppress(OSError):
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    return None
