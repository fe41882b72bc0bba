"""How much memory a process has, in bytes. Processes on one machine split the host's."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from kleash.team import team

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return min(psutil.virtual_memory().available, _container_limit()) // team().local_size


def total_memory(device: torch.device) -> int:
    """What no job can exceed, however much else is closed."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    memory = min(psutil.virtual_memory().total, _container_limit()) + psutil.swap_memory().total
    return memory // team().local_size


def _container_limit() -> int:
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            return int(Path(path).read_text(encoding="ascii"))
    return 2**63
