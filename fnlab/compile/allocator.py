"""Two adjustments to glibc's memory allocator. With any other C library they do nothing."""

import ctypes
import functools
import os
import platform

# The numbers of `mallopt`'s parameters, from <malloc.h>.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


@functools.cache
def keep_freed_memory() -> None:
    """Make the whole process keep up to 1 GiB of freed memory for reuse.

    By default glibc returns a step's temporaries to the system as the step ends, and the next step
    spends a third of its time on page faults. Nothing is changed if the user has tuned the
    allocator through the environment.
    """
    tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if (glibc := _glibc()) and not tuned_by_user:
        glibc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # The largest value that glibc allows.
        glibc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def release_freed_memory() -> None:
    """Return freed memory to the system, including the gaps between tensors that are in use."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
