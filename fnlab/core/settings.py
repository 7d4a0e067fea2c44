"""torch's global settings: those that a trace depends on, and those that `jit` changes for a while.

Most are shared by all threads. Code that changes one holds `lock` until it is restored, so compiled
programs run one at a time.
"""

import os
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

lock = threading.RLock()  # Held while a setting is changed or read.
compiler_lock = threading.RLock()  # torch's tracer and compiler patch global state as they work.

_backends: Any = torch.backends
_accelerator = torch.accelerator.current_accelerator()
_DEVICE_TYPES = ("cpu", *([_accelerator.type] if _accelerator else []))
# The object that has the `fp32_precision` attribute, for each type of device and kind of operator.
PRECISIONS = {
    ("cpu", "matmul"): _backends.mkldnn.matmul,
    ("cpu", "conv"): _backends.mkldnn.conv,
    ("cpu", "rnn"): _backends.mkldnn.rnn,
    ("cuda", "matmul"): _backends.cuda.matmul,
    ("cuda", "conv"): _backends.cudnn.conv,
    ("cuda", "rnn"): _backends.cudnn.rnn,
}

type Precisions = Mapping[tuple[str, str], str]


def _reset_locks() -> None:
    """Make new locks in a forked process, which lacks the threads that may hold the old ones."""
    global lock, compiler_lock
    lock, compiler_lock = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)


def for_tracing(on_cuda: bool) -> Hashable:
    """Return the settings that change which operators a function calls, or how they round.

    They are read on every call, so CUDA's are left out where they cannot matter.
    """
    cuda, cudnn = _backends.cuda, _backends.cudnn
    on_any_device = (
        for_compiling(on_cuda),
        autocasts(),
        torch.get_default_device(),
        torch.is_inference_mode_enabled(),
        cuda.flash_sdp_enabled(),  # These two also choose the CPU's attention.
        cuda.math_sdp_enabled(),
    )
    if not on_cuda:
        return on_any_device
    return on_any_device, cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cudnn.enabled


def for_compiling(on_cuda: bool) -> Hashable:
    """Return the settings that are fixed in a kernel or a CUDA graph when it is made.

    A CPU's precisions are not among them, because its matrix products read them as they run.
    """
    if not on_cuda:
        return torch.get_default_dtype()
    matmul = _backends.cuda.matmul
    return (
        torch.get_default_dtype(),
        *(fp32_precision(kind) for kind in PRECISIONS if kind[0] == "cuda"),
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
    )


def autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """Return each type of device for which autocast is on in this thread, with its dtype."""
    enabled = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
    return tuple([(device, torch.get_autocast_dtype(device)) for device in enabled])


@contextmanager
def without_autocast() -> Iterator[None]:
    """Turn autocast off, for running a trace that already holds the casts that autocast made."""
    with ExitStack() as stack:
        for device, _ in autocasts():
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def fp32_precision(kind: tuple[str, str]) -> str | None:
    """Return the float32 precision of a kind of operator, such as "tf32", if torch has one."""
    with lock:
        return PRECISIONS[kind].fp32_precision if kind in PRECISIONS else None


@contextmanager
def fp32_precisions(precisions: Precisions) -> Iterator[None]:
    """Set the float32 precision of some kinds of operator, such as `("cuda", "conv")`."""
    with lock:
        before = {kind: fp32_precision(kind) for kind in precisions}
        try:
            for kind, value in precisions.items():
                PRECISIONS[kind].fp32_precision = value
            yield
        finally:
            for kind, old in before.items():
                # Reading gives an inherited value as if it were set, so try inheriting first.
                PRECISIONS[kind].fp32_precision = "none"
                if fp32_precision(kind) != old:
                    PRECISIONS[kind].fp32_precision = old
