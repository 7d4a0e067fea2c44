"""Worker processes for preparing data, and an ordered parallel map over them.

`multiprocessing` has no way to start a process that suits a library. `fork` can deadlock in a
process that has threads, as one that uses torch does. `spawn` and `forkserver` run the user's
script again, which breaks one that has no `__main__` guard. So a worker here is a new interpreter
that imports only the function it is asked to call.
"""

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from operator import length_hint
from queue import SimpleQueue
from typing import Any

MAX_DEFAULT_WORKERS = 16
PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from fnlab.data.workers import serve; serve()"


class WorkerError(RuntimeError):
    """A call raised an exception in a worker, or the worker ended before it answered."""


def parallel_map[Job, Result](
    fn: Callable[[Job], Result], jobs: Iterable[Job], num_workers: int | None = None
) -> Iterator[Result]:
    """Like `map`, but in worker processes: by default one for each core.

    At most two results for each worker wait in memory. A job that fails in a worker is run again in
    this process. That raises its own exception, or succeeds if the job needs something that only
    this process has, such as a Pillow plugin.
    """
    if num_workers is None:
        num_workers = min(MAX_DEFAULT_WORKERS, os.process_cpu_count() or 1)
    count = min(length_hint(jobs, num_workers), num_workers)
    if count <= 1:
        yield from map(fn, jobs)
        return
    idle: SimpleQueue[Callable[..., Result]] = SimpleQueue()

    def run(job: Job) -> Result:
        call = idle.get()
        try:
            with suppress(WorkerError):
                return call(fn, job)
            return fn(job)
        finally:
            idle.put(call)

    with ExitStack() as workers:
        for _ in range(count):
            idle.put(workers.enter_context(worker()))
        with ThreadPoolExecutor(count) as threads:  # Each thread only waits for a worker.
            yield from threads.map(run, jobs, buffersize=2 * count)


@contextmanager
def worker() -> Iterator[Callable[..., Any]]:
    """Start a process, and give a function `call(fn, *args)` that runs `fn(*args)` in it."""
    # In a session of its own, the worker leaves Ctrl-C to this process.
    process = subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )

    def call(fn: Callable[..., Any], *args: Any) -> Any:
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((fn, args)))
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            process.kill()
            raise WorkerError(f"a worker process ended with code {process.wait()}") from error
        if failure:
            raise WorkerError(f"a worker process failed:\n{failure}")
        return result

    try:
        yield call
    except BaseException:
        process.kill()
        raise
    finally:
        with suppress(BrokenPipeError):
            process.communicate()  # Closes the worker's input, which ends it.


def serve() -> None:
    """Answer calls until the input ends, as it also does when the parent is killed."""
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A stray print must not reach the answers.
    with suppress(EOFError, BrokenPipeError), os.fdopen(answers, "wb") as pipe:
        while True:
            answer: tuple[str | None, Any]
            fn, args = pickle.load(sys.stdin.buffer)
            try:
                answer = None, fn(*args)
            except Exception:
                answer = traceback.format_exc(), None
            pipe.write(pickle.dumps(answer))
            pipe.flush()
