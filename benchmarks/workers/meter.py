"""One stopwatch for both sides: steps, their phases, their optimizer steps, and memory."""

import resource
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from benchmarks.job import SMOOTHING_REPLIES, Job


class Done(BaseException):
    """Ends a run from inside its loop, past any handler of errors."""


def spy(
    owner: Any, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> None:
    """Around each call of `owner.name`, `before` gets its arguments and `after` its result."""
    original = getattr(owner, name)

    def watched(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(*args, **kwargs)
        result = original(*args, **kwargs)
        if after:
            after(result)
        return result

    setattr(owner, name, watched)


class Meter:
    """Time goes to the phase that was last entered, so a step's phases add up to the step."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._on_cuda = job.device.startswith("cuda")
        self._ballast = _ballast(job.card_bytes) if self._on_cuda and job.card_bytes else torch.empty(0)
        self.steps: list[dict[str, Any]] = []
        self.reached = False
        self.begin_step("setup")

    def now(self) -> float:
        if self._on_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def begin_step(self, phase: str) -> None:
        self.counts: Counter[str] = Counter(optimizer_steps=0)
        self._phases: dict[str, float] = defaultdict(float)
        self._phase, self._since = phase, self.now()

    def enter(self, phase: str) -> None:
        now = self.now()
        self._phases[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def mark(self, owner: Any, name: str, phase: str) -> None:
        """Each call of `owner.name` enters this phase."""
        spy(owner, name, before=lambda *_, **__: self.enter(phase))

    def end_step(self, **figures: Any) -> None:
        self.enter("between steps")
        self.add_step(seconds=sum(self._phases.values()), phases=dict(self._phases), **figures)

    def add_step(self, **figures: Any) -> None:
        """Record a step that is already timed."""
        self.steps.append({**self.memory(), **self.counts, **figures})
        self.counts.clear()
        print(f"Step {len(self.steps)}: {self.steps[-1]}", flush=True)
        self.reached = self._has_reached_target()
        if self.reached or (len(self.steps) == self._job.steps and not self._job.whole_run):
            raise Done

    def memory(self) -> dict[str, int]:
        in_use = torch.cuda.memory_allocated() - self._ballast.nbytes if self._on_cuda else _resident()
        return {"memory": in_use, "peak": self.peak()}

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() - self._ballast.nbytes if self._on_cuda else _peak_resident()

    def _has_reached_target(self) -> bool:
        window = max(SMOOTHING_REPLIES // self._job.batch_size, 1)
        if self._job.target is None or len(self.steps) < window:
            return False
        return fmean(step["objective"] for step in self.steps[-window:]) >= self._job.target


def _ballast(card_bytes: int) -> torch.Tensor:
    """Takes up the memory that a smaller card would not have. A mere limit would leave it looking free."""
    spare = torch.cuda.mem_get_info()[1] - card_bytes
    return torch.empty(max(spare, 0), dtype=torch.uint8, device="cuda")


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _peak_resident() -> int:
    # On Linux, getrusage would start from the peak of the parent process.
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text(encoding="utf-8").partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
