"""Process-wide tuning of the memory allocator."""

import ctypes
import platform


def reuse_freed_memory() -> None:
    """Make glibc keep the pages of freed arrays, since faulting them in again is slow.

    This changes the whole process, so only commands call it. The library never does.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 30)
