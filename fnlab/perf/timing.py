"""The time and memory of a call, on any device."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch


def synchronize(device: torch.device) -> None:
    """Wait until the device has done the work that is queued on it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seconds_per_call(
    fn: Callable[[], object], device: torch.device, calls: int = 1, seconds: float = 0.0
) -> float:
    """The mean time of `fn`, over at least `calls` calls and `seconds` seconds on `device`."""
    synchronize(device)
    count, start = 0, time.perf_counter()
    while count < calls or time.perf_counter() - start < seconds:
        fn()
        count += 1
        if count % 16 == 0:  # A GPU's queue must not run far ahead of the clock.
            synchronize(device)
    synchronize(device)
    return (time.perf_counter() - start) / count


def peak_bytes(fn: Callable[[], object], device: torch.device) -> int:
    """The most memory in tensors that a call adds at any moment."""
    if device.type == "mps":  # MPS records no peak, but its allocator never shrinks.
        before = torch.mps.current_allocated_memory()
        fn()
        return torch.mps.driver_allocated_memory() - before
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        fn()
        return torch.accelerator.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as watched:
        fn()
    with tempfile.TemporaryDirectory() as folder:
        watched.export_chrome_trace(trace := str(Path(folder, "trace.json")))
        events = json.loads(Path(trace).read_bytes())["traceEvents"]
    held = peak = 0
    for event in sorted((x for x in events if x["name"] == "[memory]"), key=lambda x: x["ts"]):
        held += event["args"]["Bytes"]
        peak = max(peak, held)
    return peak
