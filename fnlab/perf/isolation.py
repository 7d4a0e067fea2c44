"""A measurement in a process of its own, so that running out of memory ends nothing else."""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from fnlab.core.extras import is_out_of_memory
from fnlab.loop.console import quiet

OUT_OF_MEMORY = {"error": "out of memory"}
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit(device: torch.device) -> int:
    """Estimate how much memory a new process can have on a device.

    Args:
        device: A CPU or an accelerator.

    Returns:
        A number of bytes. For a CPU or MPS, that is 90% of what the machine or its container has
        available. For another accelerator, it is all of its memory.

    Example:
        >>> memory_limit(torch.device("cpu")) <= psutil.virtual_memory().total
        True
    """
    if device.type not in ("cpu", "mps"):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().available]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is none, or it reads "max".
            limits.append(int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return int(0.9 * min(limits))


def isolated(fn: Callable[..., dict[str, Any]], *args: Any, limit: int | None = None) -> Any:
    """Call a function in a new process, so that running out of memory does not end this one.

    Args:
        fn: A function that can be pickled, and that returns a dict.
        *args: Its arguments.
        limit: The process is killed once it holds this many bytes of the host's memory. By default
            that is a little less than would make the machine swap.

    Returns:
        The result of `fn(*args)`, or `{"error": "out of memory"}`. If the process dies in another
        way, `"error"` gives its exit code.

    Raises:
        ValueError: If `fn` raises a `ValueError` or an `OSError`. The message is the same.

    Example:
        ```python
        row = fnlab.perf.isolated(fnlab.perf.machine, torch.device("cpu"), limit=2**30)
        ```
    """
    limit = limit or memory_limit(torch.device("cpu"))
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_and_send, args=(sender, fn, args))
    child.start()
    sender.close()
    try:
        watched = psutil.Process(child.pid)
        while not receiver.poll(0.02):
            if watched.memory_info().rss > limit:
                return OUT_OF_MEMORY
        answer = receiver.recv()
        child.join(10)  # Give it time to release its locks and stop its workers.
    except EOFError, psutil.NoSuchProcess:
        child.join()
        killed = child.exitcode == -getattr(signal, "SIGKILL", 0)
        return OUT_OF_MEMORY if killed else {"error": f"ended with code {child.exitcode}"}
    finally:
        child.kill()
        child.join()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _run_and_send(sender: Any, fn: Callable[..., Any], args: Any) -> None:
    try:
        with quiet():
            sender.send(fn(*args))
    except Exception as error:
        if not (is_out_of_memory(error) or isinstance(error, ValueError | OSError)):
            raise
        sender.send(OUT_OF_MEMORY if is_out_of_memory(error) else ValueError(str(error)))
