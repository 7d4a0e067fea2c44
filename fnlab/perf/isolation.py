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
    """The bytes that a new process can have on the device."""
    if device.type not in ("cpu", "mps"):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().available]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is none, or it reads "max".
            limits.append(int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return int(0.9 * min(limits))


def isolated(fn: Callable[..., dict[str, Any]], *args: Any, limit: int | None = None) -> Any:
    """The result of `fn(*args)` in a new process, or `{"error": "out of memory"}`.

    The process is killed once it holds `limit` bytes of the host's memory. By default that is a
    little less than would make the machine swap.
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
