"""Keep the memory that tensors free, instead of handing it back to the system and faulting it in again."""

import ctypes
import functools
import os
import platform

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BLOCK = 32 * 2**20
_MOST_KEPT = 2**31 - 1


@functools.cache
def keep_freed_memory() -> None:
    """torch has no caching allocator for the CPU, and glibc gives up each micro-batch's activations.

    A process whose allocator has been set up through the environment is left alone.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
    libc.mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
