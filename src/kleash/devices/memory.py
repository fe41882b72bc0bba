"""A device's free and total memory in bytes, and how the host's memory is kept or given back."""

import ctypes
import functools
import mmap
import os
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from kleash.world import world

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3

_MMAP_THRESHOLD_BYTES = 32 * 2**20

_TRIM_THRESHOLD_BYTES = 2**31 - 1

_MIN_BYTES_TO_RELEASE = 2**17


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return min(psutil.virtual_memory().available, _container_limit()) // world().local_size


def total_memory(device: torch.device) -> int:
    """The most that one process could use, even with every other program closed."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    memory = min(psutil.virtual_memory().total, _container_limit()) + psutil.swap_memory().total
    return memory // world().local_size


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, instead of returning it to the system after each micro-batch.

    torch has no caching allocator for the CPU.
    """
    _set_thresholds(_MMAP_THRESHOLD_BYTES, _TRIM_THRESHOLD_BYTES)


def return_freed_memory() -> None:
    """The opposite, for a sharded model: whole matrices that come and go would fragment a kept heap."""
    _set_thresholds(_MIN_BYTES_TO_RELEASE, _MIN_BYTES_TO_RELEASE)


def _set_thresholds(mmap_bytes: int, trim_bytes: int) -> None:
    """An allocator that was configured through the environment is left alone."""
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, mmap_bytes)
    libc.mallopt(_TRIM_THRESHOLD, trim_bytes)


def release_file_pages(tensor: torch.Tensor) -> None:
    """If the tensor is an unchanged view of a mapped file, take its pages out of this process's memory.

    They stay in the system's cache, and come back if they are read. It needs Linux to tell which those are.
    """
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.nbytes < _MIN_BYTES_TO_RELEASE:
        return
    first, end = -(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pages:
        pages.seek(8 * first)
        # Bits 63, 62 and 61 of each entry: present, swapped, and backed by a file.
        flags = np.frombuffer(pages.read(8 * (end - first)), np.uint64) >> 61
        if len(flags) == end - first and flags.any() and np.isin(flags, (0b000, 0b101)).all():
            start, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)


def _container_limit() -> int:
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            return int(Path(path).read_text(encoding="ascii"))
    return 2**63
