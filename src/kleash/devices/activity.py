"""Whether a process is working or stuck, as seen from another of its threads."""

import sys
import sysconfig
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from kleash.world import WORKER_THREAD

# CUDA waits by spinning, so a thread that is this busy without leaving one call is waiting, not working.
_CPU_SHARE_OF_SPINNING = 0.1

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


@dataclass(frozen=True)
class Activity:
    idle_seconds: float
    """Since the process last did anything."""
    place: str
    """The function that it is in, with its file and line."""


@dataclass(frozen=True)
class _ThreadState:
    instructions: tuple[tuple[int, int], ...]
    """The position of each frame of its stack."""
    cpu_seconds: float


class ActivityMonitor:
    """Watches the thread that created it, and any that work for that one."""

    def __init__(self) -> None:
        self._main = threading.get_ident()
        self._states: dict[int, _ThreadState] = {}
        self._sampled_at = self._active_at = time.monotonic()

    def sample(self) -> Activity:
        now = time.monotonic()
        workers = (thread.ident for thread in threading.enumerate() if thread.name == WORKER_THREAD)
        states = {ident: state for ident in (self._main, *workers) if ident and (state := _state(ident))}
        if any(
            _has_worked(self._states.get(ident), state, now - self._sampled_at)
            for ident, state in states.items()
        ):
            self._active_at = now
        self._states, self._sampled_at = states, now
        return Activity(now - self._active_at, _place(self._main))


def _has_worked(before: _ThreadState | None, after: _ThreadState, seconds: float) -> bool:
    if before is None or before.instructions != after.instructions:
        return True
    # A loop over slow requests is nearly always found in the same call. It shows by having woken briefly.
    return 0 < after.cpu_seconds - before.cpu_seconds < _CPU_SHARE_OF_SPINNING * seconds


def _state(ident: int) -> _ThreadState | None:
    # While a thread has a frame it is alive, and only then may its clock be asked for.
    if (top := sys._current_frames().get(ident)) is None:
        return None
    try:
        cpu_seconds = time.clock_gettime(time.pthread_getcpuclockid(ident))
    except (AttributeError, OSError):
        cpu_seconds = time.process_time()  # It always advances, so a working process is never ended.
    return _ThreadState(
        tuple((id(one.f_code), one.f_lasti) for one, _ in traceback.walk_stack(top)), cpu_seconds
    )


def _place(ident: int) -> str:
    """The innermost frame of kleash's or the user's own code, which says more than a library's would."""
    for frame, line in traceback.walk_stack(sys._current_frames()[ident]):
        path = frame.f_code.co_filename
        if frame.f_globals.get("__name__", "").startswith("kleash.") or not path.startswith(_LIBRARIES):
            return f"{frame.f_code.co_name} ({Path(path).name}, line {line})"
    return "a library"
