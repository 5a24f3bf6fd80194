"""Settings of glibc's allocator, from which torch takes memory on a CPU."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """By default a freed tensor goes back to the kernel, and the next faults its pages in."""
    if _LIBC and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        _LIBC.mallopt(_MMAP_THRESHOLD, 2**25)  # The most that glibc takes.


def return_freed_memory() -> None:
    """For memory that will not be needed again, such as other stages' weights."""
    if _LIBC:
        _LIBC.malloc_trim(0)
