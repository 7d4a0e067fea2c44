"""An ordered parallel map for preparing data."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor


def parallel_map[Job, Result](
    fn: Callable[[Job], Result], jobs: Sequence[Job], num_workers: int | None = None
) -> Iterator[Result]:
    """Like `map`, with at most two results a worker in memory. By default, a worker a core."""
    workers = min(len(jobs), min(16, _cores()) if num_workers is None else num_workers)
    if workers <= 1:
        yield from map(fn, jobs)
        return
    with _pool(workers) as pool:
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(pool.submit(fn, job))
            if len(pending) == 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _pool(workers: int) -> Executor:
    # Small files keep threads waiting on the GIL. Of the ways to start a process, only fork does
    # not run the user's script again, and it is only safe on Linux.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(workers)
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it: an orphan would hold its locks for ever."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
