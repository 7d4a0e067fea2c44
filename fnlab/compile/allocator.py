"""Two adjustments to glibc's allocator. Elsewhere they do nothing."""

import ctypes
import functools
import os
import platform
from typing import Any


@functools.cache
def keep_freed_memory() -> None:
    """glibc gives a step's memory back to the system as it ends, and the next step then spends a
    third of its time on page faults. A user's own settings of the allocator stand."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if _glibc() and not tuned:
        trim_threshold, mmap_threshold = -1, -3
        _glibc().mallopt(mmap_threshold, 32 << 20)  # The most that glibc allows.
        _glibc().mallopt(trim_threshold, 1 << 30)


def release_freed_memory() -> None:
    """Give back the holes that large temporaries leave between small results."""
    if _glibc():
        _glibc().malloc_trim(0)


@functools.cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
